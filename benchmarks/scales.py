"""What each way of choosing scales costs, on a real model and on text from outside the project.

    python -m benchmarks.scales SCRATCH [--model ID] [--calibrate-on KIND] [--csv FILE]

Each figure is the mean KL, in thousandths of a nat a token, from stock transformers running the
source in float32. The other side is stock transformers running the written checkpoint, in bfloat16
on a GPU, with only its attention replaced; so an edit of the weights pays for its own rounding.
An edit "alone" is the written weights in float32, with no fp8.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import kvcalib
from kvcalib.attention.call import Variant
from kvcalib.evaluation.figures import confidence_interval
from kvcalib.evaluation.simulator.cache import QuantisedCache
from kvcalib.runtime.attention import Attention
from testkit.texts import cut, outside_texts, save_rows

from .table import write_csv

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
METHODS: dict[str, dict[str, Any]] = {
    "amax/448": {"method": "amax", "headroom": 1},
    "search": {},
    "per-head": {"granularity": "head"},
    "align": {"align": True},
    "fit": {"fit": True},
}
EDITS = ("align", "fit")


def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> Any:
    """Causal attention over one whole row, through the cache that the model's config carries."""
    variant = Variant(options.get("scaling") or q.shape[-1] ** -0.5)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    attention = Attention(module.layer_idx, (q.shape[1],) * len(q), q, k, v, variant)
    cache = getattr(module.config, "fp8_cache", None)
    return (cache.run(attention) if cache else attention.unquantised()), None


def load(folder: str | Path, dtype: torch.dtype, cache: QuantisedCache | None = None) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=dtype, attn_implementation="benchmark"
    )
    model.config.fp8_cache = cache
    return model.to(DEVICE)


@torch.no_grad()
def row_kls(truth: Any, models: dict[str, Any], rows: list[list[int]]) -> dict[str, Tensor]:
    kls: dict[str, list[Tensor]] = {name: [] for name in models}
    for ids in torch.tensor(rows, device=DEVICE).split(max(1, 8192 // len(rows[0]))):
        expected = truth(ids, use_cache=False).logits.log_softmax(-1)
        for name, model in models.items():
            actual = model(ids, use_cache=False).logits.float().log_softmax(-1)
            kls[name].append((expected.exp() * (expected - actual)).sum(-1).mean(-1).cpu() * 1000)
    return {name: torch.cat(values) for name, values in kls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--calibrate-on", help="a kind of text; by default the built-in corpus")
    parser.add_argument("--max-length", type=int, help="of the built-in corpus's rows")
    parser.add_argument("--rows", type=int, default=32, help="of 1,024 tokens; a quarter of 8,192")
    parser.add_argument("--csv", type=Path)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.AttentionInterface.register("benchmark", attend)
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(options.model), outside_texts()
    options.scratch.mkdir(parents=True, exist_ok=True)
    data = None
    if options.calibrate_on:
        rows = cut(tokenizer, texts.pop(options.calibrate_on), 32, 1024)
        data = save_rows(options.scratch / "calibration.jsonl", rows)

    truth, models = load(options.model, torch.float32), {"no fp8": load(options.model, DTYPE)}
    for name in options.methods:
        folder = options.scratch / name.replace("/", "-")
        recipe = METHODS[name] | {"data": data, "max_length": options.max_length}
        result = kvcalib.calibrate(options.model, folder, force=True, no_verify=True, **recipe)
        cache = QuantisedCache.of(result.engines["vllm"], "prefill")
        if "1.0" not in models:
            models["1.0"] = load(options.model, DTYPE, cache.unscaled())
        models[name] = load(folder, DTYPE, cache)
        if name in EDITS:
            models[f"{name} alone"] = load(folder, torch.float32)

    table = []
    for length, count in ((1024, options.rows), (8192, options.rows // 4)):
        for kind, text in texts.items() if length <= truth.config.max_position_embeddings else ():
            kls = row_kls(truth, models, cut(tokenizer, text, count, length))
            for name, values in kls.items():
                gain = (kls["1.0"] - values).numpy()
                low, high = confidence_interval(gain, gain * 0 + 1) or (torch.nan, torch.nan)
                figures = {"kl": values.mean().item(), "gain_low": low, "gain_high": high}
                row = {"length": length, "text": kind, "rows": len(values), "scales": name}
                table.append(row | {key: round(value, 2) for key, value in figures.items()})
            print(*(" ".join(map(str, row.values())) for row in table[-len(kls) :]), sep="\n")
    if options.csv:
        write_csv(options.csv, table)


if __name__ == "__main__":
    main()
