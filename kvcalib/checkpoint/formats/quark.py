"""AMD Quark, which calls a KV scale the output scale of the projection."""

from .. import filenames, names
from ..contents import Checkpoint
from .base import Format, quantization_config


def _declarations(checkpoint: Checkpoint) -> dict[str, bool]:
    export = (quantization_config(checkpoint.config) or {}).get("export")
    return {filenames.CONFIG: isinstance(export, dict) and bool(export.get("kv_cache_group"))}


def _declare(checkpoint: Checkpoint, per_head: bool) -> Checkpoint:
    # Engines load Quark's scales without a declaration, and none picks the cache dtype from one.
    return checkpoint


FORMAT = Format(
    "quark", (names.AS_OUTPUT, names.ON_MODULE, names.ON_CHILD), _declarations, _declare
)
