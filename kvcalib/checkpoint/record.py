"""kvcalib.json: how an output was made. It holds no secrets, absolute paths or calibration text."""

import json
from array import array
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kvcalib.errors import CheckpointError
from kvcalib.scales import KINDS, LayerScales
from kvcalib.version import __version__

from . import filenames
from .contents import Checkpoint, Json
from .documents import read_document, write_document
from .files import escaped

FORMAT_VERSION = 1


def new_record(command: str, model: Checkpoint, libraries: Sequence[str] = ()) -> Json:
    """The keys that every record has. `libraries` are those that computed its figures.

    The fingerprint is the model's. If its weights are edited, `writing` puts in the output's.
    """
    return {
        "format_version": FORMAT_VERSION,
        "command": command,
        "versions": {"kvcalib": __version__} | {name: version(name) for name in libraries},
        "source": identify(model),
        "weights_fingerprint": weights_fingerprint(model),
        "alignments": alignments(model),
        "verdict": None,
    }


def weights_fingerprint(checkpoint: Checkpoint) -> str:
    """The same for a model and its calibrated output, and another for other weights.

    It is read from disk or the hub once for each `Checkpoint`, and ignores edits not yet written.
    """
    return checkpoint.fingerprint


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


def write_record(path: Path, record: Json) -> None:
    """As JSON that any parser takes: `?` for a name's bytes that are not UTF-8, null for NaN."""
    text = json.dumps(record, ensure_ascii=False).encode(errors="replace")
    write_document(path, json.loads(text, parse_constant=lambda _: None))


def alignments(checkpoint: Checkpoint) -> list[Json]:
    """The edits that `--align` has made to these weights, oldest first."""
    edits = read_record(checkpoint).get("alignments", [])
    if not isinstance(edits, list) or not all(isinstance(edit, dict) for edit in edits):
        raise CheckpointError(
            f"{checkpoint.name}/{filenames.RECORD} has malformed alignments.", "Restore the file."
        )
    return edits


def vouched_scales(checkpoint: Checkpoint) -> dict[int, LayerScales]:
    """The scales that kvcalib measured on these very weights, by layer, rounded to float32.

    Empty if it measured none, or on other weights, or if the record is malformed. The caller
    compares them with the checkpoint's scale tensors, which may have been edited since.
    """
    try:
        record = read_record(checkpoint)
    except CheckpointError:
        return {}
    scales = _measured_scales(_calibration(record))
    if scales and _measured_on(record, checkpoint) == weights_fingerprint(checkpoint):
        return scales
    return {}


def calibration_record(checkpoint: Checkpoint) -> Json | None:
    """The record of the run that measured this checkpoint's scales, if one can be read."""
    try:
        return _calibration(read_record(checkpoint))
    except CheckpointError:
        return None


def carried_calibration(scale_source: Checkpoint, model: Checkpoint) -> Json:
    """The keys of `apply`'s record that say how, and on which weights, its scales were measured.

    The calibration's record is kept whole, but for a verdict that was reached on other weights.
    """
    record = read_record(scale_source)
    calibration = _calibration(record)
    measured_on = _measured_on(record, scale_source)
    if calibration and calibration.get("verdict") and measured_on != weights_fingerprint(model):
        calibration = calibration | {"verdict": None}
    return {"calibration": calibration, "measured_on": measured_on}


def _calibration(record: Json) -> Json | None:
    """The record of the run that measured the scales, through any number of copies."""
    run = record.get("calibration") if record.get("command") == "apply" else record
    return run if run and isinstance(run, dict) else None


def _measured_on(record: Json, checkpoint: Checkpoint) -> object:
    """The fingerprint of the weights that the record's scales were measured on, if it is known."""
    if record.get("command") == "apply":
        return record.get("measured_on")
    if record.get("command") != "calibrate":
        return None
    # The first release wrote no fingerprint. Its records are trusted for the weights beside them.
    return record.get("weights_fingerprint", weights_fingerprint(checkpoint))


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
