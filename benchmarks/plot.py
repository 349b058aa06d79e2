"""Draw the attention benchmark against its peer and the hardware's ceilings.

python -m benchmarks.plot benchmarks/results/attention.csv docs/images/attention.png
"""

import csv
import sys
from pathlib import Path

from matplotlib.figure import Figure

# An H100's measured rates on one large fp8 matrix product, and on one long read of memory.
CEILINGS = {"prefill": 1384, "decode": 3.08}
KERNELS = {"kvcalib": ("kvcalib", "#1f6feb"), "fa3": ("vLLM's FlashAttention-3", "#9aa4af")}


def main(source: str, target: str) -> None:
    rows = [row for row in csv.DictReader(Path(source).read_text().splitlines()) if row["rate"]]
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for axes, phase in zip(figure.subplots(1, 2, width_ratios=[2, 1.1]), CEILINGS, strict=True):
        for offset, (kernel, (label, colour)) in zip((-0.2, 0.2), KERNELS.items(), strict=True):
            mine = [row for row in rows if (row["phase"], row["kernel"]) == (phase, kernel)]
            places = [index + offset for index in range(len(mine))]
            rates = [float(row["rate"]) for row in mine]
            bars = axes.bar(places, rates, 0.4, label=label, color=colour)
            axes.bar_label(bars, fmt="{:,.0f}" if phase == "prefill" else "{:.2f}")
        names = [f"{r['batch']} x {int(r['length']):,}\nhead {r['head_dim']}" for r in mine]
        axes.set_xticks(range(len(names)), names)
        axes.axhline(CEILINGS[phase], color="black", linestyle="--", label="ceiling")
        axes.set(title=f"{phase.title()}, {mine[0]['unit']}", ylim=(0, CEILINGS[phase] * 1.06))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
