"""How `--run` starts vLLM, and reads what it shows."""

from itertools import islice

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.engines.launch import hub_commit, is_release
from kvcalib.engines.vllm.launch import cache_dtype
from kvcalib.engines.vllm.line_failures import line_failures
from kvcalib.engines.vllm.release import NAME
from kvcalib.engines.vllm.source import backend_on
from kvcalib.engines.vllm.surveys import nearest_release
from kvcalib.evaluation.divergence import LISTED
from kvcalib.findings import Finding
from kvcalib.serve_command import ServeCommand

from .driver import Driver, Settings
from .state import EngineState

# A prompt goes in pieces of 256 tokens, so that each but the first has to read the cache.
_IN_PIECES = {"enable_chunked_prefill": True, "max_num_batched_tokens": 256, "max_num_seqs": 64}


def _to_score(model: Checkpoint) -> Settings:
    decoder = model.decoder
    settings = {"model": model.name, "max_logprobs": LISTED, "logprobs_mode": "raw_logprobs"}
    # An image, or a hybrid model's block, may not fit in a piece. MLA cannot do without them.
    is_hybrid = len(decoder.attention) < decoder.num_layers
    if decoder.is_mla or not (is_hybrid or "vision_config" in model.config):
        settings |= _IN_PIECES | ({"enable_prefix_caching": False} if is_hybrid else {})
    return settings


def _in_16_bits(seen: EngineState, reference: Checkpoint | None) -> Settings:
    settings: Settings = {
        "kv_cache_dtype": "auto" if seen.dtype == "float32" else seen.dtype,
        "kv_cache_dtype_skip_layers": [],
    }
    if reference:
        settings |= {"revision": hub_commit(reference), "quantization": None}
    if seen.cache.is_quantised and not seen.cache.is_fp8:  # its backend may take no other format
        settings["attention_backend"] = None
    return settings


def _refusals(seen: EngineState, checkpoint: Checkpoint, command: ServeCommand) -> list[Finding]:
    """The run starts an engine and no server, so it does not meet the server's own flags."""
    release = nearest_release(seen.version)
    if not (seen.other_flags and is_release(seen.version, release.version)):
        return []
    return [each.finding(NAME) for each in islice(line_failures(release, checkpoint, command), 1)]


VLLM = Driver(
    NAME,
    environment={
        # Left alone, it reports its usage, and finds and listens on the host's outer address.
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOOPBACK_IP": "127.0.0.1",
    },
    to_score=_to_score,
    in_16_bits=_in_16_bits,
    cache_dtype=cache_dtype,
    fp8_query=lambda gpu, backend, cache: backend_on(gpu, backend).fp8_query(cache),
    refusals=_refusals,
)
