"""config.json against ModelOpt's side file: where they disagree on the cache, does it matter?"""

from collections.abc import Iterator

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.formats import format_of, modelopt
from kvcalib.findings import Finding, Severity

from .audit import REPAIR
from .engine import Engine, Launch


def audit_conflict(checkpoint: Checkpoint, engine: Engine, launch: Launch) -> Iterator[Finding]:
    """It is an error if the same launch would end otherwise once both files declared the cache."""
    own = format_of(checkpoint)
    declarations = own.declarations(checkpoint) if own else {}
    if own is None or len(set(declarations.values())) < 2:
        return
    no, yes = sorted(declarations, key=declarations.__getitem__)
    prediction = engine.predict(checkpoint, launch)
    agreed = engine.predict(own.declare(checkpoint, False), launch)
    # ModelOpt's mixed-precision exports are published with the KV key in the side file alone.
    published = yes == filenames.SIDE_CONFIG and modelopt.is_mixed_precision(checkpoint)
    severity: Severity = "error"
    if prediction.loads != agreed.loads:
        outcome = f"which changes whether {engine.name} starts"
    elif prediction.kv_cache_dtype is not agreed.kv_cache_dtype:
        outcome = f"so {engine.name} leaves the cache in {prediction.kv_cache_dtype}"
    elif repr(prediction.layers) != repr(agreed.layers):  # so that NaN equals NaN
        outcome = f"so {engine.name} drops the scales"
    elif prediction.serve_command != agreed.serve_command and not published:
        outcome = f"so {engine.name} leaves the cache unquantised unless a flag overrides it"
    else:
        severity = "info" if published else "warning"
        outcome = f"which does not affect this launch of {engine.name}, but can affect others"
    message = f"{yes} declares an fp8 cache and {no} does not, {outcome}."
    yield Finding("config-conflict", severity, message, REPAIR, engine.name)
