"""What runs in each of vLLM's workers, as its --worker-extension-cls.

vLLM has no public way to ask a layer for its scales, so this alone reads its private attributes.
"""

import json
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import torch
from vllm.v1.worker.gpu_worker import Worker

_init_process_group = torch.distributed.init_process_group


def _meeting_in_a_file(*args: Any, **named: Any) -> None:
    """torch's TCP store listens on every interface, whichever address it is given."""
    if str(named.get("init_method")).startswith("tcp://"):
        named["init_method"] = Path(__file__).with_name("store").as_uri()
    _init_process_group(*args, **named)


torch.distributed.init_process_group = _meeting_in_a_file


def _attention_layers(worker: Any) -> dict[str, Any]:
    layers = worker.vllm_config.compilation_config.static_forward_context
    return {
        name: layer
        for name, layer in layers.items()
        if hasattr(layer, "_k_scale") and getattr(layer, "attn_type", "decoder") == "decoder"
    }


def _allocation(worker: Any) -> dict[str, Any]:
    """What the cache holds for a token in each module, and how many tokens at least.

    A release that keeps these elsewhere can still be observed, with its capacity predicted.
    """
    found: dict[str, Any] = {}
    with suppress(AttributeError):
        config, pool = worker.vllm_config, worker.model_runner.kv_cache_config
        modules, groups = config.compilation_config.static_forward_context, pool.kv_cache_groups
        # The runner's own count is only of address space, until the cache has grown to its size.
        blocks = config.cache_config.num_gpu_blocks or pool.num_blocks
        found["cache_tokens"] = blocks * config.cache_config.block_size // len(groups)
        found["caches"] = {
            name: {
                "bytes_per_token": -(-spec.page_size_bytes // spec.block_size),
                "window": getattr(group.manager_config.params, "sliding_window", None),
            }
            for group in groups
            for name, spec in group.kv_cache_specs.items()
            if spec.tokens_per_state > 0  # not a state of fixed size
            and not getattr(modules.get(name), "kv_sharing_target_layer_name", None)
        }
    return found


class Reader:
    def kvcalib_read(self: Any) -> dict[str, Any]:
        from vllm.platforms import current_platform

        layers = {
            name: {kind: getattr(layer, f"_{kind}_scale").flatten().tolist() for kind in "qkv"}
            | {"backend": layer.get_attn_backend().get_name(), "cache": layer.kv_cache_dtype}
            for name, layer in _attention_layers(self).items()
        }
        model = self.vllm_config.model_config
        return {
            "layers": layers,
            "dtype": str(model.dtype).removeprefix("torch."),
            "max_length": model.max_model_len,
            "gpu": current_platform.get_device_name(),
            "fnuz": current_platform.is_fp8_fnuz(),
            **_allocation(self),
        }


def _set_to_one(layer: Any, *names: str) -> None:
    with torch.inference_mode():
        for scale in (getattr(layer, name, None) for name in names):
            if isinstance(scale, torch.Tensor):
                scale.data.fill_(1.0)


def _process_without_scales(model: Any, *args: Any, **named: Any) -> None:
    """Some models keep figures that they derive from the scales as they load, such as Kimi K3."""
    for layer in model.modules():
        if hasattr(layer, "_k_scale"):
            _set_to_one(layer, "q_scale", "k_scale", "v_scale", "prob_scale")
    _process(model, *args, **named)


def _load_without_scales(worker: Any, *args: Any, **named: Any) -> None:
    """For any loader, and before the warm-up: FlashInfer keeps the scales of its first call."""
    _load(worker, *args, **named)
    for layer, kind in product(_attention_layers(worker).values(), ("q", "k", "v", "prob")):
        _set_to_one(layer, f"_{kind}_scale", f"_{kind}_scale_cpu")
        setattr(layer, f"_{kind}_scale_float", 1.0)


if json.loads(Path(__file__).with_name("job.json").read_text()).get("clears_scales"):
    _load, Worker.load_model = Worker.load_model, _load_without_scales
    with suppress(ImportError, AttributeError):
        from vllm.model_executor.model_loader import base_loader

        _process = base_loader.process_weights_after_loading
        base_loader.process_weights_after_loading = _process_without_scales
