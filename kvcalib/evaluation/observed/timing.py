"""Time a launch as it stands, on the same prompts whatever its cache is."""

import numpy as np

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.engines.vllm.observed import EngineState
from kvcalib.progress import Note
from kvcalib.results import Speed

from .ask import Engine
from .process import running

SEQUENCES, LENGTH = 32, 8192
# The difference between these two lengths of answer is all decode steps.
NEW_TOKENS = (40, 240)
_SHARE_OF_CACHE = 0.8  # CUDA graphs take some of the memory that the eager reference had


def time_launch(engine: Engine, checkpoint: Checkpoint, in_16_bits: EngineState) -> Speed | None:
    """The prompts fit the cache `in_16_bits`, so that none is preempted. None if noise wins."""
    most = min(in_16_bits.max_length, LENGTH + NEW_TOKENS[1])
    short, long = NEW_TOKENS if most >= 2 * NEW_TOKENS[1] else (1, most // 2)
    room = int(_SHARE_OF_CACHE * (in_16_bits.cache_tokens or 0))
    sequences = min(SEQUENCES, max(room // most, 1))
    length = most - long
    engine.progress(Note(f"Starting vLLM again, to time {sequences} x {length:,} tokens."))
    ids = np.random.default_rng(0).integers(1, min(checkpoint.decoder.vocab_size, 1000), 1 << 19)
    arrays = {"prompts": ids[: sequences * length].reshape(sequences, length)}
    settings = {"model": checkpoint.name, "enable_prefix_caching": False}
    rounds = [short, 1, short, long]  # the first compiles the kernels
    job = {"flags": list(engine.flags), "settings": settings, "new_tokens": rounds}
    with running(engine.python, job, arrays, engine.seconds) as child:
        child.started()
        _, prefill, before, after = child.scores()["seconds"].tolist()
    if not (prefill > 0 and after > before):
        return None
    return Speed(
        "engine",
        decode_tokens_per_second=sequences * (long - short) / (after - before),
        prefill_tokens_per_second=sequences * length / prefill,
        sequences=sequences,
        length=length,
    )
