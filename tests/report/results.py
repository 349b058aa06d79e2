"""Results made by hand, sound unless a test changes them."""

import math
from dataclasses import replace

from kvcalib.cache_format import CacheDtype
from kvcalib.findings import Finding
from kvcalib.prediction import Prediction
from kvcalib.results import (
    Advice,
    HeadQuality,
    KindQuality,
    LayerCost,
    LayerQuality,
    Plan,
    PositionQuality,
    Quality,
    Result,
    ServerGap,
    ServerInfo,
    Subject,
    TensorQuality,
)
from kvcalib.scales import LayerScales
from kvcalib.serve_command import Expansion, ServeCommand

PLAN = Plan("fp8", ("layers.0.k_scale",), "8 rows", 8, 4096, "cpu", "float32", 2**20, 2**21, 900)
ADVICE = Advice((0,), 0.0412, 0.5, "vllm serve m --skip 0", (LayerCost(0, 0.3), LayerCost(1, 0.04)))
GAPS = (ServerGap("short", 40, 64, 0.021, 0.02, 0.11), ServerGap("long", 900, 64, 7.25, 0.03, 0.14))
SERVER = ServerInfo("http://127.0.0.1:8000", "served", "0.35.1", "fp8", 123456)
SUBJECT = Subject(
    "org/model", "c0ffee12", "ab12" * 16, 8192, "2026-01-02T03:04:05Z", 8192,
    "chats.jsonl", "org/original", "cuda:0", "bfloat16",
)  # fmt: skip


def prediction(
    layers=range(2), heads=1, serve_command="vllm serve m --kv-cache-dtype fp8", **changes
):
    def scales(base, layer):
        return tuple(base * (1 + layer / 7) * (1 + head / 3) for head in range(heads))

    rows = tuple(
        LayerScales(n, q_scale=scales(0.06, n), k_scale=scales(0.05, n), v_scale=scales(0.0011, n))
        for n in layers
    )
    command = ServeCommand((), Expansion("m", shown=serve_command))
    sound = Prediction(
        "vllm", "0.35.0", True, CacheDtype.FP8_E4M3, command, rows,
        "FLASH_ATTN", "run", "tensors", True, True, True,
    )  # fmt: skip
    guess = changes.pop("guess", None)
    return replace(sound, findings=(doubt(guess),) if guess else (), **changes)


def doubt(message):
    return Finding("unmodelled-version", "doubt", message, "", "vllm")


def quality(layers=range(2), **changes):
    def layer(n):
        q, k, v = (TensorQuality(amax * (1 + n / 7), 0.0, 0.002) for amax in (13.0, 11.0, 0.25))
        return LayerQuality(n, q, k, v, 0.03 + n / 2000, 0.004, 0.005)

    positions = (
        PositionQuality(0, 64, 2560, 0.011, 0.01),
        PositionQuality(64, 200, 5440, 0.013, 0.012),
    )
    sound = Quality(
        8000, 40, 200, 0.012, 0.0119, 0.016, 0.002, (0.011, 0.013), (0.003, 0.005), 0.94, "triton",
        tuple(map(layer, layers)), positions, (), (), (), 8000, None, None, None, 1000.0,
        None, None, 0.05, None, 200, False,
    )  # fmt: skip
    return replace(sound, **changes)


def static(layers=range(2), findings=(), **changes):
    launch = prediction(layers, **changes)
    return Result((*findings, *launch.findings), {"vllm": launch})


def measured(layers=range(2), findings=(), heads=1, **changes):
    result = static(layers, findings, heads=heads)
    return replace(result, qualities={"vllm": quality(layers, **changes)})


def detailed(layers=range(2), findings=(), **changes):
    """With every optional field. In layer 1, head 2 is out of range and head 0 rounds worse."""

    def with_heads(layer):
        sound = HeadQuality(0, layer.q, layer.k, layer.v, 0.04, 0.0, 0.004, 0.001)
        heads = [replace(sound, head=n, output_error=0.04 / (n + 1)) for n in range(4)]
        if layer.layer == 1:
            heads[2] = replace(heads[2], v=TensorQuality(0.2, 0.0, 0.5), range_error=0.012)
        return replace(layer, heads=tuple(heads))

    fields = {
        "layers": tuple(map(with_heads, quality(layers).layers)),
        "kinds": (KindQuality("prose", 6000, 0.011, 0.01), KindQuality("code", 2000, 0.015, 0.014)),
        "distinct_tokens": 7500,
        "perplexity": 17.6,
        "perplexity_16bit": 17.4,
        "reference_perplexity": 16.9,
        "max_perplexity": 1000.0,
        "kl_weights": 0.009,
        "kl_cache": 0.004,
        "max_kl": 0.07,
    }
    qualities = {"vllm": replace(quality(layers), **fields | changes)}
    return replace(static(layers, findings), qualities=qualities, subject=SUBJECT)


def dry_run():
    return replace(static(layers=()), plan=PLAN)


def not_finite():
    """Layer 1's V and its decode path are broken; neither comes first among its kind."""
    sound, broken = quality().layers
    tensor = TensorQuality(math.inf, math.nan, math.nan)
    broken = replace(broken, v=tensor, attention_error=math.inf, decode_error=math.nan)
    unknown = (math.nan, math.nan)
    result = measured(kl=math.nan, kl_decode=math.inf, kl_interval=unknown, gain_interval=unknown)
    positions = (PositionQuality(0, 64, 256, math.nan, math.inf),)
    spoilt = replace(result.quality, layers=(sound, broken), positions=positions)
    return replace(result, qualities={"vllm": spoilt})


def in_layers(layers, code="clipping", severity="error"):
    return [Finding(code, severity, "K is clipped.", "Run `calibrate`.", "vllm", n) for n in layers]
