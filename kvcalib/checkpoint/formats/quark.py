"""AMD Quark, which calls a KV scale the output scale of the projection."""

from fnmatch import fnmatchcase

from kvcalib.checkpoint import filenames, names
from kvcalib.checkpoint.contents import Checkpoint, Json

from .base import Format, quantization_config


def cache_dtypes(block: Json) -> list[object]:
    """The element type of each entry that `kv_cache_group` names."""
    export, layers = block.get("export"), block.get("layer_quant_config")
    group = export.get("kv_cache_group") if isinstance(export, dict) else None
    if not isinstance(group, list) or not isinstance(layers, dict):
        return []
    entries = [e for name, e in layers.items() if any(fnmatchcase(name, str(p)) for p in group)]
    outputs = [entry.get("output_tensors") for entry in entries if isinstance(entry, dict)]
    return [output.get("dtype") for output in outputs if isinstance(output, dict)]


def _declarations(checkpoint: Checkpoint) -> dict[str, bool]:
    export = (quantization_config(checkpoint.config) or {}).get("export")
    return {filenames.CONFIG: isinstance(export, dict) and bool(export.get("kv_cache_group"))}


def _declare(checkpoint: Checkpoint, per_head: bool) -> Checkpoint:
    # Engines load Quark's scales without a declaration, and none picks the cache dtype from one.
    return checkpoint


FORMAT = Format(
    "quark", (names.AS_OUTPUT, names.ON_MODULE, names.ON_CHILD), _declarations, _declare
)
