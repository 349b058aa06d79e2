"""What runs in each of SGLang's scheduler processes, where the model lives.

SGLang has no public way to ask a layer for its scales, so this alone reaches into its classes.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from kvcalib_driver import FOLDER, leave_failure
from sglang import __version__
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers import scheduler, tp_worker
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor

# A release without these is one that kvcalib cannot read, and not a launch that fails.
_load_model, _configure_cache = ModelRunner.load_model, ModelRunner.configure_kv_cache_dtype
_length_limits = tp_worker.get_request_length_limits


def run_scheduler(
    args: Any, ports: Any, gpu: int, tp: int, pp: int, dp: int | None, *more: Any, **named: Any
) -> None:
    """In the place of `run_scheduler_process`. Each rank of the first replica leaves a report."""

    class Reporting(scheduler.Scheduler):  # type: ignore[misc]
        def __init__(self, *given: Any) -> None:
            with _saying_why("start"):
                super().__init__(*given)
            if not dp:
                with _saying_why("read"):
                    (FOLDER / f"rank-{pp:04}-{tp:04}.json").write_text(json.dumps(_report(self)))

        def run_event_loop(self) -> None:
            with _saying_why("score"):
                super().run_event_loop()

    # torch's TCP store listens on every interface, whichever address it is given.
    store = FOLDER / f"store-{ports.nccl_port}"
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = store.as_uri()
    scheduler.Scheduler, tp_worker.get_request_length_limits = Reporting, _to_the_last_position
    if json.loads((FOLDER / "job.json").read_text())["clears_scales"]:
        ModelRunner.load_model = _load_without_scales
        ModelRunner.configure_kv_cache_dtype = _configure_cache_by_flag
    scheduler.run_scheduler_process(args, ports, gpu, tp, pp, dp, *more, **named)


@contextmanager
def _saying_why(stage: str) -> Iterator[None]:
    """When a scheduler fails, SGLang kills the process that started it, which could have said."""
    try:
        yield
    except Exception as error:
        leave_failure(stage, __version__, error)
        raise


def _to_the_last_position(*given: Any, **named: Any) -> tuple[int, int]:
    """SGLang generates up to its context's end, but takes no prompt within 6 tokens of that."""
    longest, _ = _length_limits(*given, **named)
    return longest, longest - 1


def _attention_layers(runner: Any) -> dict[str, Any]:
    """An MLA layer has a second module, for prefill. Its cache is written through the first."""
    return {
        name: layer
        for name, layer in runner.model.named_modules()
        if isinstance(layer, RadixAttention)
        and not (layer.is_cross_attention or name.endswith("attn_mha"))
    }


def _report(started: Any) -> dict[str, Any]:
    runner = started.tp_worker.model_runner
    backends = dict.fromkeys(
        (runner.prefill_attention_backend_str, runner.decode_attention_backend_str)
    )
    alike = {"q": [1.0], "backend": " then ".join(backends), "cache": runner.kv_cache_dtype_str}
    layers = {
        name: {"k": _values(layer.k_scale), "v": _values(layer.v_scale), **alike}
        for name, layer in _attention_layers(runner).items()
    }
    return {
        "layers": layers,
        "dtype": str(runner.dtype).removeprefix("torch."),
        "max_length": started.max_req_len,
        "gpu": torch.cuda.get_device_name() if runner.device == "cuda" else runner.device.upper(),
        "fnuz": runner.kv_cache_dtype is torch.float8_e4m3fnuz,
        "cache_tokens": started.max_total_num_tokens,
    }


def _values(scale: Any) -> list[float]:
    return [1.0] if scale is None else torch.as_tensor(scale).flatten().tolist()


def _load_without_scales(runner: Any) -> None:
    """Some backends apply a checkpoint's scales even to a 16-bit cache, and serve noise."""
    _load_model(runner)
    for layer in runner.model.modules():
        if isinstance(layer, RadixAttention):
            layer.k_scale = layer.v_scale = layer.k_scale_float = layer.v_scale_float = None


def _configure_cache_by_flag(runner: Any) -> None:
    """`auto` is fp8 if the checkpoint's config says so, and no flag asks for float16."""
    with mock.patch.object(runner.model, "quant_config", None, create=True):
        _configure_cache(runner)
    if runner.kv_cache_dtype != runner.dtype:
        raise RuntimeError(f"it keeps a cache of {runner.kv_cache_dtype}")


class BiasFirstToken(CustomLogitProcessor):  # type: ignore[misc]
    @staticmethod
    def options(logit_bias: dict[int, float], **others: Any) -> dict[str, Any]:
        ((token, bias),) = logit_bias.items()
        return {"custom_params": {"token": token, "bias": bias}, **others}

    def __call__(self, logits: torch.Tensor, custom_param_list: Any) -> torch.Tensor:
        for row, own in zip(logits, custom_param_list, strict=True):
            if not own["__req__"].output_ids:
                row[own["token"]] += own["bias"]
        return logits
