"""What the SGLang oracle replaces, so that it loads and serves without a GPU or a network."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import types
from pathlib import Path
from unittest import mock

# Imported on the way to the loader, and never needed by it. One that is installed is left alone.
ABSENT = {
    "aiohttp", "blake3", "dill", "fastapi", "gguf", "jsonschema", "meteorjson", "openai",
    "partial_json_parser", "prometheus_client", "referencing", "scipy", "sentencepiece",
    "setproctitle", "sgl_kernel", "soundfile", "starlette", "timm", "torchvision", "triton",
    "tvm_ffi", "uvicorn", "uvloop", "vllm", "xgrammar", "xxhash", "zstandard",
}  # fmt: skip

MODEL_FILES = {
    "deepseek_v2", "gemma", "gemma2", "gemma3_causal", "gemma3_mm", "gemma4_causal", "gemma4_mm",
    "glm4", "glm4_moe", "gpt2", "gpt_oss", "granite", "llama", "llama4", "mistral", "mixtral",
    "mixtral_quant", "mllama4", "olmo2", "qwen2", "qwen2_5_vl", "qwen2_moe", "qwen3", "qwen3_5",
    "qwen3_moe", "qwen3_next",
}  # fmt: skip


class _Anything(type):
    """A class that can be subclassed, called as a decorator, and asked for any attribute."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _Anything(name, (), {})

    def __new__(cls, name, bases, namespace, **options):
        return super().__new__(cls, name, bases, namespace)

    def __call__(cls, *args, **kwargs):
        return cls

    def __get_pydantic_core_schema__(cls, source, handler):
        return {"type": "any"}

    def __getitem__(cls, key):
        return cls

    __add__ = __mul__ = __rmul__ = __floordiv__ = __getitem__


class _AbsentModule(types.ModuleType):
    __version__ = "3.6.0"  # SGLang compares Triton's

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})


class _AbsentFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _AbsentModule(spec.name)

    def exec_module(self, module):
        pass


def _import_only(wanted):
    """SGLang would import every one of its model files at start-up."""
    package = Path(importlib.util.find_spec("sglang").origin).parent
    files = {file.stem for file in (package / "srt/models").glob("*.py")}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(files - wanted)


def _without_kernels(model_files):
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")
    os.environ["SGLANG_HOST_IP"] = "127.0.0.1"
    _import_only(model_files)
    # These two probe for optional packages, and must see the truth.
    import transformers.modeling_utils  # noqa: F401

    sys.meta_path.append(_AbsentFinder())
    importlib.import_module("triton.runtime").driver = None  # SGLang takes this to mean a CPU


def install_to_serve():
    """With `--device cpu --attention-backend torch_native`, it then runs on torch's own kernels."""
    _without_kernels({"llama"})
    images = "sglang.srt.multimodal.exact_gpu_image_preprocess"  # it needs a true torchvision
    sys.modules[images] = _AbsentModule(images)
    import torch

    @torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
    def noise(seeds: torch.Tensor, positions: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """For seeded sampling. Any hash will do."""
        pairs = zip(seeds.tolist(), positions.tolist(), strict=True)
        states = (torch.Generator().manual_seed(hash(pair)) for pair in pairs)
        rows = [torch.randint(1 << 32, tokens.shape, generator=state) for state in states]
        return torch.stack(rows).to(torch.uint32)


def install():
    _without_kernels(MODEL_FILES)
    import torch
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.quantization import marlin_utils
    from sglang.srt.layers.quantization.awq import awq
    from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
    from sglang.srt.layers.quantization.quark import quark
    from sglang.srt.model_loader import loader

    # On an H100, AWQ and GPTQ checkpoints go to the Marlin classes.
    awq._is_cuda = True
    marlin_utils._check_marlin_supported = lambda *_, **__: (True, None)
    # Weight schemes ask for the GPU's capability.
    torch.cuda.get_device_capability = quark.get_device_capability = lambda *_: (9, 0)
    # The ranks load one after another, so none may wait for the others' message queue.
    parallel_state._use_message_queue_broadcaster = lambda: False
    # Repacking quantised weights needs the kernels. The scales' own post-processing stays.
    quantised = loader._modules_with_quant_method
    loader._modules_with_quant_method = lambda model: (
        pair for pair in quantised(model) if isinstance(pair[1], BaseKVCacheMethod)
    )


@contextlib.contextmanager
def lone_rank(rank, size):
    """One rank of `size`, on torch's fake process group: loading needs no real collective."""
    import torch.distributed as dist
    from sglang.srt.distributed import parallel_state
    from torch.testing._internal.distributed.fake_pg import FakeStore

    new_group = dist.new_group
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        with mock.patch.object(dist, "new_group", lambda ranks, **_: new_group(ranks)):
            parallel_state.init_distributed_environment(size, rank, local_rank=0, backend="gloo")
            parallel_state.initialize_model_parallel(backend="gloo")
        yield
    finally:
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
        if dist.is_initialized():
            dist.destroy_process_group()
