"""Put held-out text to the launch, and then to the same engine with a 16-bit cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.data.held_out import HeldOut
from kvcalib.data.rows import Rows
from kvcalib.engines.launch import hub_commit
from kvcalib.engines.vllm.observed import EngineState, seen_in
from kvcalib.errors import EngineError, OptionError
from kvcalib.evaluation.tasks.questions import Questions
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
class Asked:
    """What every start is given: the text, and any tasks' questions."""

    text: HeldOut
    seed: int
    questions: Questions | None = None


@dataclass(frozen=True)
class Reply:
    """What one start showed and answered. `decoded` has each decode step's row and position."""

    seen: EngineState
    scores: Arrays
    decoded: NDArray[np.int64]


def ask_launch(
    engine: Engine,
    checkpoint: Checkpoint,
    asked: Asked,
    name: str = "the launch",
    clears_scales: bool = False,
) -> Reply:
    """Raises EngineFailure if the launch fails."""
    engine.progress(Note(f"Starting vLLM with {name}, to score {asked.text}."))
    return _run(engine, checkpoint, asked, _decode_steps(asked.text, asked.seed), {}, clears_scales)


def ask_reference(
    engine: Engine,
    checkpoint: Checkpoint,
    reference: Checkpoint | None,
    asked: Asked,
    seen: EngineState,
) -> Reply:
    """The launch that was `seen`, with a 16-bit cache."""
    in_16_bits: dict[str, Any] = {
        "kv_cache_dtype": "auto" if seen.dtype == "float32" else seen.dtype,
        "kv_cache_dtype_skip_layers": [],
    }
    if reference:
        in_16_bits |= {"revision": hub_commit(reference), "quantization": None}
    if seen.cache.is_quantised and not seen.cache.is_fp8:  # its backend may take no other format
        in_16_bits["attention_backend"] = None
    engine.progress(Note("Starting vLLM again, with a 16-bit cache."))
    no_steps = np.zeros((0, 2), dtype=np.int64)
    try:
        return _run(engine, reference or checkpoint, asked, no_steps, in_16_bits, True)
    except EngineFailure as failure:
        raise EngineError(
            f"The launch works, but with a 16-bit cache to compare it with, vLLM {failure}",
            f"That cache needs more memory: try `-- --max-model-len {asked.text.longest + 1}`. "
            f"The log is {failure.log}.",
        ) from None


def _run(
    engine: Engine,
    model: Checkpoint,
    asked: Asked,
    decoded: NDArray[np.int64],
    changes: dict[str, Any],
    clears_scales: bool,
) -> Reply:
    decoder, text, questions = model.decoder, asked.text, asked.questions
    settings = {"model": model.name, "max_logprobs": LISTED, "logprobs_mode": "raw_logprobs"}
    # An image, or a hybrid model's block, may not fit in a piece. MLA cannot do without them.
    is_hybrid = len(decoder.attention) < decoder.num_layers
    if decoder.is_mla or not (is_hybrid or "vision_config" in model.config):
        settings |= _IN_PIECES | ({"enable_prefix_caching": False} if is_hybrid else {})
    if clears_scales:  # a CUDA graph would keep them
        settings["enforce_eager"] = True
    job = {"flags": list(engine.flags), "settings": settings | changes, "listed": LISTED}
    lengths = np.array([len(row) for row in text.rows])
    arrays = {"ids": np.concatenate(text.rows), "lengths": lengths, "decoded": decoded}
    if questions:
        arrays |= questions.as_arrays()
    job["clears_scales"] = clears_scales
    with running(engine.python, job, arrays, engine.seconds) as child:
        started = child.started()
        if (seen := seen_in(started, model)) is None:
            raise unreadable(started["version"], "it shows no attention layer with KV scales.")
        if seen.max_length <= text.longest:
            raise OptionError(
                f"vLLM takes {seen.max_length:,} tokens, and a row has {text.longest:,}.",
                f"Add `--max-length {seen.max_length - 1}`.",
            )
        if questions:
            questions.check_fit(seen.max_length)
        return Reply(seen, child.scores(), decoded)


def _decode_steps(text: Rows, seed: int) -> NDArray[np.int64]:
    """[steps, 2]. Neither a row's first token nor its last can be one."""
    places = [(n, at) for n, row in enumerate(text.rows) for at in range(1, len(row) - 1)]
    affordable = 2 * _DECODE_PROMPT_TOKENS // text.longest
    count = min(len(places), _MOST_DECODES, max(_FEWEST_DECODES, affordable))
    chosen = np.random.default_rng(seed).choice(len(places), count, replace=False)
    return np.array(places, dtype=np.int64).reshape(-1, 2)[chosen]
