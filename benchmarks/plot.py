"""Draw the attention benchmark against its peers and the hardware's ceilings.

python -m benchmarks.plot benchmarks/results/attention.csv docs/images/attention.png
"""

import csv
import sys
from pathlib import Path

from matplotlib.figure import Figure

# An H100's measured rates on one large fp8 matrix product, and on one long read of memory.
CEILINGS = {"prefill": 1384, "decode": 3.08}
BARS = {
    "kvcalib": (["kvcalib"], "#1f6feb"),
    "the fastest in vLLM": (["fa3", "fa4", "flashmla"], "#9aa4af"),
}


def label(row: dict[str, str]) -> str:
    heads = "/".join(filter(None, (row["head_dim"], row["v_head_dim"])))
    variants = [f"window {int(row['window']):,}"] if row["window"] else []
    variants += [name for name in ("softcap", "sinks") if row[name] not in ("", "False")]
    variants += [f"{row['heads']} heads"] if row["latent"] == "True" else []
    variants += ["16-bit Q"] if row["fp8_query"] == "False" else []
    return ", ".join([f"{row['batch']} x {int(row['length']):,}", f"head {heads}", *variants])


def main(source: str, target: str) -> None:
    rows = [row for row in csv.DictReader(Path(source).read_text().splitlines()) if row["rate"]]
    figure = Figure(figsize=(9, 11), layout="constrained")
    for axes, phase in zip(figure.subplots(2, 1, height_ratios=[19, 9]), CEILINGS, strict=True):
        own = [row for row in rows if row["phase"] == phase]
        names = list(dict.fromkeys(map(label, own)))
        for offset, (name, (kernels, colour)) in zip((-0.2, 0.2), BARS.items(), strict=True):
            mine = sorted((float(r["rate"]), label(r)) for r in own if r["kernel"] in kernels)
            fastest = {names.index(shape) + offset: rate for rate, shape in mine}
            bars = axes.barh(list(fastest), list(fastest.values()), 0.4, label=name, color=colour)
            axes.bar_label(bars, fmt="{:,.0f}" if phase == "prefill" else "{:.2f}", fontsize=8)
        axes.set_yticks(range(len(names)), names)
        axes.axvline(CEILINGS[phase], color="black", linestyle="--", label="ceiling")
        axes.set(title=f"{phase.title()}, {own[0]['unit']}", xlim=(0, CEILINGS[phase] * 1.06))
        axes.set_ylim(len(names) - 0.4, -0.6)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
