"""kvcalib.json: how an output was made. It vouches only for what it measured."""

import hashlib
import json
from array import array
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kvcalib.cache_format import TARGET_CACHES, CacheDtype
from kvcalib.errors import CheckpointError
from kvcalib.findings import Code, Finding
from kvcalib.scales import KINDS, LayerScales
from kvcalib.version import __version__

from . import filenames
from .contents import Checkpoint, Json
from .documents import encode_document, read_document
from .files import escaped
from .formats import declares_nvfp4

FORMAT_VERSION = 1
EDITS = "kvcalib_edits"  # a key of config.json
INEXACT_EDIT = "kvcalib_inexact_edit"  # another: Q and K were quantised when they were edited
# Keys of config.json that change no logit, and those that declare the scales, which engines judge.
_UNMEASURED_KEYS = {
    *("_name_or_path", "transformers_version", "use_cache", "quantization_config"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
}


def new_record(command: str, model: Checkpoint, libraries: Sequence[str] = ()) -> Json:
    """The keys that every record has. `libraries` are those that computed its figures.

    The writer adds the `fingerprints` of what it wrote.
    """
    return {
        "format_version": FORMAT_VERSION,
        "command": command,
        "versions": {"kvcalib": __version__} | {name: version(name) for name in libraries},
        "source": identify(model),
        "alignments": alignments(model),
        "verdict": None,
    }


def weights_fingerprint(checkpoint: Checkpoint) -> str:
    """The same for a model and its calibrated output, and another for other weights.

    It is read from disk or the hub once for each `Checkpoint`, and ignores edits not yet written.
    """
    return checkpoint.fingerprint.whole


def fingerprints(checkpoint: Checkpoint) -> Json:
    """The keys that tie a record to the files beside it."""
    scales = sorted((scale.tensor.name, scale.values) for scale in checkpoint.scales)
    side_files = [checkpoint.documents.get(file) for file in filenames.SGLANG_SCALES.values()]
    return {
        "weights_fingerprint": weights_fingerprint(checkpoint),
        "config_fingerprint": _config_fingerprint(checkpoint),
        "scales_fingerprint": _digest([scales, side_files]),
    }


def judge_record(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Warn if the checkpoint has changed since kvcalib wrote its record and card."""
    if changed := _changed_parts(checkpoint):
        yield Code.STALE_RECORD.finding(
            f"{filenames.RECORD} and kvcalib's section of {filenames.CARD} are about "
            f"{' and '.join(changed)}, so what they say does not hold for this checkpoint.",
            "Run `kvcalib calibrate` again, or delete that file and that section.",
        )


def _changed_parts(checkpoint: Checkpoint) -> list[str]:
    """A record of an earlier release lacks some fingerprints, and is trusted for those parts."""
    if not (record := _readable_record(checkpoint)):
        return []
    now = fingerprints(checkpoint)
    then = now | record
    is_same = {
        "other weights": then["weights_fingerprint"] in checkpoint.fingerprint,
        "another config": then["config_fingerprint"] == now["config_fingerprint"],
        "other scales": then["scales_fingerprint"] == now["scales_fingerprint"],
    }
    return [part for part, same in is_same.items() if not same]


def _config_fingerprint(checkpoint: Checkpoint) -> str:
    """A record is about the files, whatever a launch line makes of them."""
    config = (checkpoint.saved or checkpoint).config
    return _digest({k: v for k, v in config.items() if k not in _UNMEASURED_KEYS})


def _digest(value: object) -> str:
    """Of JSON as it is meant: an editor may reorder its keys, or write 1.0 as 1."""
    plain = json.loads(json.dumps(value), parse_int=float)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def identify(checkpoint: Checkpoint) -> Json:
    """A hub id with its commit, or a folder's last component."""
    revision = checkpoint.files.revision
    name = checkpoint.name if revision else Path(checkpoint.name).resolve().name
    return {"model": escaped(name), "revision": revision}


def read_record(checkpoint: Checkpoint) -> Json:
    """The checkpoint's own record; empty if kvcalib did not write it."""
    if filenames.RECORD not in checkpoint.other_files:
        return {}
    return read_document(checkpoint.files, filenames.RECORD)


def encode_record(record: Json) -> bytes:
    """As JSON that any parser takes: `?` for a name's bytes that are not UTF-8, null for NaN."""
    text = json.dumps(record, ensure_ascii=False).encode(errors="replace")
    return encode_document(json.loads(text, parse_constant=lambda _: None))


def alignments(checkpoint: Checkpoint) -> list[Json]:
    """The edits that `--align` has made to these weights, oldest first."""
    edits = read_record(checkpoint).get("alignments", [])
    if not isinstance(edits, list) or not all(isinstance(edit, dict) for edit in edits):
        raise CheckpointError(
            f"{checkpoint.name}/{filenames.RECORD} has malformed alignments.", "Restore the file."
        )
    return edits


def edit_ids(checkpoint: Checkpoint) -> list[object]:
    """Of each edit of Q and K. Other tools drop the record, but keep the config's list."""
    listed = checkpoint.config.get(EDITS)
    return listed if isinstance(listed, list) else [e.get("id") for e in alignments(checkpoint)]


def has_inexact_edit(checkpoint: Checkpoint) -> bool:
    """Whether Q and K were edited once they were quantised, by the config or by the record."""
    edits = _readable_record(checkpoint).get("alignments")
    entries = edits if isinstance(edits, list) else []
    recorded = any(isinstance(entry, dict) and "added_bytes" in entry for entry in entries)
    return recorded or bool(checkpoint.config.get(INEXACT_EDIT))


def vouched_scales(checkpoint: Checkpoint) -> dict[int, LayerScales]:
    """The scales that kvcalib measured on these weights and this config, by layer, in float32.

    Empty if it measured none, or on another model, or if the record is malformed. The caller
    compares them with the checkpoint's scale tensors, which may have been edited since.
    """
    record = _readable_record(checkpoint)
    scales = _measured_scales(_calibration(record))
    return scales if scales and _is_model(_measured_on(record, checkpoint), checkpoint) else {}


def vouched_verdict(checkpoint: Checkpoint) -> object:
    """The verdict of the run that measured the scales, if it was about this very checkpoint."""
    record = _readable_record(checkpoint)
    verdict = (_calibration(record) or {}).get("verdict")
    holds = verdict and _is_model(_measured_on(record, checkpoint), checkpoint)
    return verdict if holds and not _changed_parts(checkpoint) else None


def calibration_record(checkpoint: Checkpoint) -> Json | None:
    """The record of the run that measured this checkpoint's scales, if one can be read."""
    return _calibration(_readable_record(checkpoint))


def calibrated_cache(checkpoint: Checkpoint) -> CacheDtype:
    """The cache that `calibrate` made this checkpoint for: fp8, unless its record names another."""
    match calibration_record(checkpoint):
        case {"recipe": {"cache_dtype": str(name)}} if name in TARGET_CACHES:
            return TARGET_CACHES[name]
    return CacheDtype.FP8_E4M3


def recorded_cache_flag(checkpoint: Checkpoint) -> str | None:
    """The 4-bit --kv-cache-dtype that `calibrate` printed, where the config cannot select it.

    `apply` writes for fp8, and so does a tool that has added scales to an int4 output.
    """
    cache = calibrated_cache(checkpoint)
    is_as_written = bool(checkpoint.scales) is not cache.scales_itself
    is_own = is_as_written and _readable_record(checkpoint).get("command") == "calibrate"
    return cache.value if is_own and not (cache.is_fp8 or declares_nvfp4(checkpoint)) else None


def carried_calibration(scale_source: Checkpoint, model: Checkpoint) -> Json:
    """The keys of `apply`'s record that say how, and on which model, its scales were measured.

    The calibration's record is kept whole, but for a verdict that does not hold for `model`.
    """
    record = read_record(scale_source)
    calibration = _calibration(record)
    weights, config = measured_on = _measured_on(record, scale_source)
    holds = vouched_verdict(scale_source) and _is_model(measured_on, model)
    if calibration and calibration.get("verdict") and not holds:
        calibration = calibration | {"verdict": None}
    return {"calibration": calibration, "measured_on": weights, "measured_config": config}


def _readable_record(checkpoint: Checkpoint) -> Json:
    try:
        return read_record(checkpoint)
    except CheckpointError:
        return {}


def _calibration(record: Json) -> Json | None:
    """The record of the run that measured the scales, through any number of copies."""
    run = record.get("calibration") if record.get("command") == "apply" else record
    return run if run and isinstance(run, dict) else None


def _measured_on(record: Json, checkpoint: Checkpoint) -> tuple[object, object]:
    """The fingerprints of the weights and config that the scales were measured on, if known.

    Earlier releases wrote one or neither. Their records are trusted for the files beside them.
    """
    config = _config_fingerprint(checkpoint)
    if record.get("command") == "apply":
        return record.get("measured_on"), record.get("measured_config", config)
    if record.get("command") != "calibrate":
        return None, None
    weights = record.get("weights_fingerprint", weights_fingerprint(checkpoint))
    return weights, record.get("config_fingerprint", config)


def _is_model(measured_on: tuple[object, object], checkpoint: Checkpoint) -> bool:
    weights, config = measured_on
    return weights in checkpoint.fingerprint and config == _config_fingerprint(checkpoint)


def _measured_scales(calibration: Json | None) -> dict[int, LayerScales]:
    match calibration:
        case {"command": "calibrate", "layers": list(entries)} if all(map(_is_layer, entries)):
            scales = {entry["layer"]: _layer_scales(entry) for entry in entries}
            return scales if len(scales) == len(entries) else {}
    return {}


def _is_layer(entry: Any) -> bool:
    if not isinstance(entry, dict) or type(entry.get("layer")) is not int:
        return False
    scales = [entry.get(f"{kind}_scale") for kind in KINDS]
    return all(scale and type(scale) is list and all(map(_is_scale, scale)) for scale in scales)


def _is_scale(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 2.0**128


def _layer_scales(entry: Json) -> LayerScales:
    keys = (f"{kind}_scale" for kind in KINDS)
    return LayerScales(entry["layer"], **{key: tuple(array("f", entry[key])) for key in keys})
