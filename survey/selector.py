"""Ask vLLM's own selector, on a CPU, which attention backend it would pick on a GPU.

    DIR/bin/python -m survey.selector GPU < JOBS

Each line of JOBS is a JSON object: `backend` (the flag, or null), `kind` (full, mla or sparse),
`head_size`, `kv_cache_dtype`, and `features`, a list of those in FEATURES. It may fix a
`flash_version`. Each line printed is the name of the chosen backend, or null if vLLM refuses.

Real: the platform's priorities and selection, and each backend's own checks.
Replaced: the device's name and capability, and the compiled kernels and FlashInfer, which are taken
to be installed and never called. AITER is taken to be off, as it is by default.
"""

import importlib.abc
import importlib.machinery
import json
import logging
import os
import sys
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

CAPABILITIES = {"h100": (9, 0), "a100": (8, 0), "l40s": (8, 9), "b200": (10, 0), "mi300x": (9, 4)}
# The selector's name for each.
FEATURES = {
    "per_head": "use_per_head_quant_scales",
    "sinks": "has_sink",
    "images": "use_mm_prefix",
    "window": "has_sliding_window",
    "float32": "dtype",
}
KINDS = ("full", "mla", "sparse")
KERNELS = (
    "flashinfer",
    "amdsmi",
    "vllm._C",
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm._rocm_C",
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
            if name == "amdsmi_get_gpu_asic_info":
                return lambda _: {"target_graphics_version": "gfx942"}
            return type(name, (), {}) if name[0].isupper() else mock.MagicMock()

        module.__getattr__ = attribute


def on_the_cpu(make):
    return lambda *args, **named: make(*args, **named | {"device": "cpu"})


def pretend(gpu):
    """vLLM's platform for this GPU. A process can have only one."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
    os.environ.update(VLLM_PLUGINS="", VLLM_HOST_IP="127.0.0.1")
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"  # or vLLM would look for them on the network
    logging.disable()
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability, UnspecifiedPlatform

    vllm.platforms.current_platform = UnspecifiedPlatform()
    sys.meta_path.insert(0, EmptyKernels())
    import torch
    from vllm.triton_utils import tl

    # Modules ask for these as they are imported.
    torch.ops._C.cutlass_scaled_mm_supports_fp8 = lambda _: True
    torch.ops._C.cutlass_scaled_mm_supports_block_fp8 = lambda _: True
    torch.zeros, torch.empty = on_the_cpu(torch.zeros), on_the_cpu(torch.empty)
    tl.bfloat16 = tl.float16 = None
    if gpu == "mi300x":
        from vllm.platforms.rocm import RocmPlatform as Base
    else:
        from vllm.platforms.cuda import CudaPlatformBase as Base

    class Pretended(Base):
        @classmethod
        def get_device_capability(cls, device_id=0):
            return DeviceCapability(*CAPABILITIES[gpu])

        @classmethod
        def get_device_name(cls, device_id=0):
            return gpu.upper()

        @classmethod
        def num_compute_units(cls, device_id=0):
            return 132

    # Modules that are already imported hold this very object.
    vllm.platforms.current_platform.__class__ = Pretended
    from vllm.utils import flashinfer

    # These look into FlashInfer's signatures, to tell whether it is new enough.
    flashinfer.has_flashinfer_sm90_nope_mla = lambda: True
    flashinfer.has_flashinfer_prims_ts_sparse_mla = lambda: True
    return vllm.platforms.current_platform


@contextmanager
def serving(kind):
    """Some backends ask about the model. MLA's get DeepSeek's sizes."""
    import transformers
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig, set_current_vllm_config

    family, extra = ("llama", {}) if kind == "full" else ("deepseek_v3", {})
    if kind == "sparse":
        extra = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
    model = transformers.AutoConfig.for_model(family, dtype="bfloat16", **extra)
    model.architectures = ["LlamaForCausalLM" if kind == "full" else "DeepseekV3ForCausalLM"]
    # Its traits are those of any decoder. Looking them up would import the class and its kernels.
    traits = mock.MagicMock(is_text_generation_model=True, attn_type="decoder")
    traits.configure_mock(is_pooling_model=False, supports_multimodal=False, is_hybrid=False)
    traits.configure_mock(is_attention_free=False, has_noops=False, has_inner_state=False)
    inspect = "vllm.model_executor.models.registry._try_inspect_model_cls"
    with mock.patch("vllm.config.vllm.VllmConfig.__post_init__"):
        config = VllmConfig(device_config=DeviceConfig("cpu"))
    with tempfile.TemporaryDirectory() as folder, mock.patch(inspect, return_value=traits):
        model.save_pretrained(folder)
        config.model_config = ModelConfig(folder, skip_tokenizer_init=True)
    with set_current_vllm_config(config):
        yield config


def question(kind, head_size, kv_cache_dtype, features):
    import torch
    from vllm.v1.attention.selector import AttentionSelectorConfig

    asked = {FEATURES[name]: True for name in features}
    asked["dtype"] = torch.float32 if "float32" in features else torch.bfloat16
    return AttentionSelectorConfig(
        head_size=head_size,
        kv_cache_dtype=kv_cache_dtype,
        block_size=None,
        use_mla=kind != "full",
        use_sparse=kind == "sparse",
        **{key: value for key, value in asked.items() if key in AttentionSelectorConfig._fields},
    )


def select(platform, backend, **job):
    from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends

    try:
        path = platform.get_attn_backend_cls(backend and Backends[backend], question(**job))
    except ValueError:
        return None
    return Backends(path).name if path in Backends._value2member_map_ else _name_of(path)


def _name_of(path):
    from vllm.utils.import_utils import resolve_obj_by_qualname

    return resolve_obj_by_qualname(path).get_name()


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keep the libraries' own printing out of the answers
    platform = pretend(sys.argv[1])
    jobs = [SimpleNamespace(asked=json.loads(line), answer=None) for line in sys.stdin]
    for kind in KINDS:
        with serving(kind) as config:
            for job in (job for job in jobs if job.asked["kind"] == kind):
                config.attention_config.flash_attn_version = job.asked.pop("flash_version", None)
                job.answer = select(platform, **job.asked)
    print(*(json.dumps(job.answer) for job in jobs), sep="\n", file=answers, flush=True)


if __name__ == "__main__":
    main()
