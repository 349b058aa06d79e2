"""How `--run` starts SGLang, and reads what it shows."""

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import Decoder
from kvcalib.engines.launch import hub_commit
from kvcalib.engines.sglang.release import NAME, SGLANG_1_0, Backend

from .driver import Driver, Settings
from .state import EngineState

_PIECE = 256  # tokens of a prompt, so that each piece but the first has to read the cache


def _to_score(model: Checkpoint) -> Settings:
    """An image, or a hybrid model's block, may not fit in a piece."""
    is_hybrid = len(model.decoder.attention) < model.decoder.num_layers
    in_pieces = not (is_hybrid or "vision_config" in model.config)
    return {"model_path": model.name} | ({"chunked_prefill_size": _PIECE} if in_pieces else {})


def _in_16_bits(seen: EngineState, reference: Checkpoint | None) -> Settings:
    settings: Settings = {"kv_cache_dtype": "auto", "quantization_param_path": None}
    if reference:
        settings |= {"revision": hub_commit(reference), "quantization": None}
    return settings


def _cache_dtype(name: str, model_dtype: CacheDtype) -> CacheDtype:
    return model_dtype if name == "auto" else SGLANG_1_0.cache_flags.get(name) or CacheDtype(name)


def _backends(names: str, is_mla: bool = False) -> list[Backend]:
    """The one for prefill and then, if it is another, the one for decode."""
    known = SGLANG_1_0.mla_backends if is_mla else SGLANG_1_0.backends
    return [known.get(name, Backend(name)) for name in names.split(" then ")]


def _fp8_query(gpu: str, names: str, cache: CacheDtype) -> tuple[bool, bool]:
    backends = _backends(names)
    in_prefill, in_decode = backends[0].fp8_query_in_prefill, backends[-1].fp8_query_in_decode
    return cache.is_fp8 and in_prefill, cache.is_fp8 and in_decode


def _applies_scales(decoder: Decoder, names: str) -> bool:
    return any(backend.applies_scales for backend in _backends(names, decoder.is_mla))


SGLANG = Driver(
    NAME,
    environment={"SGLANG_HOST_IP": "127.0.0.1"},  # or it looks for the host's outer address
    to_score=_to_score,
    in_16_bits=_in_16_bits,
    cache_dtype=_cache_dtype,
    fp8_query=_fp8_query,
    refusals=lambda *_: (),  # the engine's parser is the server's, so it has met every flag
    applies_scales=_applies_scales,
    has_q_scale=False,
)
