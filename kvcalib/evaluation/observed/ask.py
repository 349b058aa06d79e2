"""Put held-out text to the launch, and then to the same engine with a 16-bit cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.data.rows import Rows
from kvcalib.engines.command import hub_commit
from kvcalib.engines.vllm.observed import Seen, seen_in
from kvcalib.errors import EngineError, OptionError
from kvcalib.progress import Note, Progress

from .divergence import LISTED
from .process import Arrays, EngineFailure, running, unreadable

# A prompt goes in pieces of 256 tokens, so that each but the first has to read the cache.
_IN_PIECES = {"enable_chunked_prefill": True, "max_num_batched_tokens": 256, "max_num_seqs": 64}
_MOST_DECODES, _FEWEST_DECODES = 2048, 128
_DECODE_PROMPT_TOKENS = 1 << 22  # in all, in case the launch has no prefix cache


@dataclass(frozen=True)
class Engine:
    """The user's vLLM. `flags` are those of the launch."""

    python: str
    flags: Sequence[str]
    seconds: int
    progress: Progress


@dataclass(frozen=True)
class Answers:
    """`decoded` has the row and the position of each decode step."""

    seen: Seen
    ours: Arrays
    reference: Arrays
    decoded: NDArray[np.int64]


def ask(
    engine: Engine, checkpoint: Checkpoint, reference: Checkpoint | None, text: Rows, seed: int
) -> Answers:
    """Raises EngineFailure if the launch itself fails."""
    decoded = _decode_steps(text, seed)
    engine.progress(Note(f"Starting vLLM with the launch, to score {text}."))
    seen, ours = _run(engine, checkpoint, text, decoded, {})
    in_16_bits = {
        "kv_cache_dtype": "auto" if seen.dtype == "float32" else seen.dtype,
        "kv_cache_dtype_skip_layers": [],
        "enforce_eager": True,  # a CUDA graph would keep the scales that are then cleared
    }
    if reference:
        in_16_bits |= {"revision": hub_commit(reference), "quantization": None}
    if not seen.cache.is_fp8:  # that format's backend may take no other
        in_16_bits["attention_backend"] = None
    engine.progress(Note("Starting vLLM again, with a 16-bit cache."))
    try:
        _, truth = _run(engine, reference or checkpoint, text, decoded[:0], in_16_bits)
    except EngineFailure as failure:
        raise EngineError(
            f"The launch works, but with a 16-bit cache to compare it with, vLLM {failure}",
            f"That cache needs more memory: try `-- --max-model-len {text.longest + 1}`. "
            f"The log is {failure.log}.",
        ) from None
    return Answers(seen, ours, truth, decoded)


def _run(
    engine: Engine, model: Checkpoint, text: Rows, decoded: NDArray[Any], changes: dict[str, Any]
) -> tuple[Seen, Arrays]:
    decoder = model.decoder
    settings = {"model": model.name, "max_logprobs": LISTED, "logprobs_mode": "raw_logprobs"}
    # An image, or a hybrid model's block, may not fit in a piece. MLA cannot do without them.
    is_hybrid = len(decoder.attention) < decoder.num_layers
    if decoder.is_mla or not (is_hybrid or "vision_config" in model.config):
        settings |= _IN_PIECES | ({"enable_prefix_caching": False} if is_hybrid else {})
    job = {"flags": list(engine.flags), "settings": settings | changes, "listed": LISTED}
    lengths = np.array([len(row) for row in text.rows])
    arrays = {"ids": np.concatenate(text.rows), "lengths": lengths, "decoded": decoded}
    job["is_reference"] = bool(changes)
    with running(engine.python, job, arrays, engine.seconds) as child:
        started = child.started()
        if (seen := seen_in(started, model)) is None:
            raise unreadable(started["version"], "it shows no attention layer with KV scales.")
        if seen.max_length <= text.longest:
            raise OptionError(
                f"vLLM takes {seen.max_length:,} tokens, and a row has {text.longest:,}.",
                f"Add `--max-length {seen.max_length - 1}`.",
            )
        return seen, child.scores()


def _decode_steps(text: Rows, seed: int) -> NDArray[np.int64]:
    """[steps, 2]. Neither a row's first token nor its last can be one."""
    places = [(n, at) for n, row in enumerate(text.rows) for at in range(1, len(row) - 1)]
    affordable = 2 * _DECODE_PROMPT_TOKENS // text.longest
    count = min(len(places), _MOST_DECODES, max(_FEWEST_DECODES, affordable))
    chosen = np.random.default_rng(seed).choice(len(places), count, replace=False)
    return np.array(places, dtype=np.int64).reshape(-1, 2)[chosen]
