"""Ask vLLM's own selector, on a CPU, which attention backend it would pick on an H100.

    DIR/bin/python vllm_selector.py < JOBS

Each line of JOBS is a JSON object: `backend` (the flag, or null), `head_size`, `kv_cache_dtype`,
`per_head`, `sinks` and `sliding_window`. Each line printed is the name of the chosen backend, or
null if vLLM refuses. It cannot answer for MLA, or for attention within images.

Real: the CUDA platform's priorities and selection, and each backend's own checks.
Replaced: the device's capability, and the compiled kernels and FlashInfer, which are taken to be
installed and never called.
"""

import importlib.abc
import importlib.machinery
import json
import os
import sys
from unittest.mock import MagicMock

KERNELS = (
    "flashinfer",
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm._flashmla_C",
    "vllm._flashmla_extension_C",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)


class EmptyKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if any(name == kernel or name.startswith(f"{kernel}.") for kernel in KERNELS):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {}) if name[0].isupper() else MagicMock()

        module.__getattr__ = attribute


def h100():
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability, UnspecifiedPlatform

    vllm.platforms.current_platform = UnspecifiedPlatform()
    from vllm.platforms.cuda import CudaPlatformBase

    class H100(CudaPlatformBase):
        @classmethod
        def get_device_capability(cls, device_id=0):
            return DeviceCapability(9, 0)

        @classmethod
        def get_device_name(cls, device_id=0):
            return "NVIDIA H100"

    # Modules that are already imported hold this very object.
    vllm.platforms.current_platform.__class__ = H100
    return vllm.platforms.current_platform


def select(platform, job):
    import torch
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

    config = AttentionSelectorConfig(
        head_size=job["head_size"],
        dtype=torch.bfloat16,
        kv_cache_dtype=job["kv_cache_dtype"],
        block_size=None,
        has_sink=job["sinks"],
        use_per_head_quant_scales=job["per_head"],
        has_sliding_window=job["sliding_window"],
    )
    asked = job["backend"] and AttentionBackendEnum[job["backend"]]
    try:
        path = platform.get_attn_backend_cls(asked, config)
    except ValueError as error:
        print(error, file=sys.stderr)
        return None
    return resolve_obj_by_qualname(path).get_name()


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keep the libraries' own printing out of the answers
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
    os.environ.update(VLLM_PLUGINS="", VLLM_HOST_IP="127.0.0.1")
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"  # or vLLM would look for them on the network
    sys.meta_path.insert(0, EmptyKernels())
    platform = h100()
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config

    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        for line in sys.stdin:
            print(json.dumps(select(platform, json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
