"""Copy one checkpoint's scales onto another, or repair a checkpoint's own, without running it."""

from collections.abc import Sequence
from typing import Any

from kvcalib.checkpoint import edit, names
from kvcalib.checkpoint.contents import Checkpoint, Json, open_checkpoint
from kvcalib.checkpoint.fingerprint import attention_bytes
from kvcalib.checkpoint.formats.rotations import cache_rotations
from kvcalib.checkpoint.record import (
    alignments,
    carried_calibration,
    edit_ids,
    identify,
    new_record,
)
from kvcalib.checkpoint.write import Draft, check_space, choose_destination, reserved
from kvcalib.engines import engine_specs
from kvcalib.engines.audit import audit_values, by_kv_head, cached_kinds, intended_scales
from kvcalib.engines.launch import Launch
from kvcalib.engines.layout import place_scales
from kvcalib.errors import CheckpointError
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.evaluation.launches import predict
from kvcalib.evaluation.pipeline import check, conclude
from kvcalib.findings import Code, Finding, spans
from kvcalib.options import ApplyOptions, Source, VerifyOptions, takes
from kvcalib.results import Result
from kvcalib.scales import KINDS, LayerScales

from .output import deliver
from .recipe import without_private_data

_CALIBRATE = "Run `kvcalib calibrate` on the model instead."


@takes(ApplyOptions)
def apply(source: Source, model: Source, output: Source | None = None, **flags: Any) -> Result:
    """Write `model` with the scales of `source`, under names and a config that the engines load.

    The result is a static check of the files as written. If that fails, they replace nothing.
    """
    options = ApplyOptions(source=source, model=model, output=output, **flags)
    engines = engine_specs(options.engine)
    scale_source = open_checkpoint(source)
    target = scale_source if source == model else open_checkpoint(model)
    destination = choose_destination(target.files, options, scale_source=scale_source.files)
    _check_same_shape(scale_source, target)
    _check_same_rotations(scale_source, target)
    edits = _shared_alignments(scale_source, target)
    kept = target if options.in_place else edit.for_new_folder(target)
    if fitted_context := scale_source.decoder.fitted_context:
        kept = edit.with_fitted_context(kept, fitted_context)
    edited, findings = place_scales(kept, read_scales(scale_source), engines, options.gpu)
    findings += _transfer_caveats(scale_source, target)
    record = _record(scale_source, kept, engines) | {"alignments": edits}
    with reserved(destination):
        check_space(target, edited, destination)
        draft = Draft(target, destination)
        static = VerifyOptions(
            checkpoint=destination.name, engine=options.engine, allow=options.allow, static=True
        )
        given = CheckInput(draft.write(edited, record), Launch(gpu=options.gpu), static)
        result = conclude(given, check(given, predict(given, given.launch)), findings)
        return deliver(draft, given, result, record, "copied by `kvcalib apply`")


def read_scales(checkpoint: Checkpoint) -> list[LayerScales]:
    """The scales that a checkpoint means to have, whatever an engine would make of their names."""
    decoder, intended = checkpoint.decoder, intended_scales(checkpoint)
    if fault := next(audit_values(checkpoint, intended), None):
        where = "" if fault.layer is None else f", layer {fault.layer}"
        raise CheckpointError(f"{checkpoint.name}{where}: {fault.message}", _CALIBRATE)
    for kind in cached_kinds(decoder):
        owners = (layer for layer in decoder.attention if layer not in decoder.kv_sharing)
        if missing := [layer for layer in owners if (layer, kind) not in intended]:
            raise CheckpointError(
                f"{checkpoint.name} has no {kind}_scale in layer(s) {spans(missing)}.", _CALIBRATE
            )
    layers = []
    for layer in decoder.attention:
        held = {
            f"{kind}_scale": by_kv_head(intended[layer, kind][0], decoder)
            for kind in KINDS
            if (layer, kind) in intended
        }
        if decoder.is_mla:
            held.setdefault("v_scale", held["k_scale"])
        layers.append(LayerScales(layer, **held))
    return layers


def _check_same_shape(source: Checkpoint, model: Checkpoint) -> None:
    ours, theirs = _shape(source), _shape(model)
    if differences := [f"{k} {ours[k]} against {theirs[k]}" for k in ours if ours[k] != theirs[k]]:
        raise CheckpointError(
            f"{source.name} and {model.name} differ in shape: {'; '.join(differences)}.", _CALIBRATE
        )


def _check_same_rotations(source: Checkpoint, model: Checkpoint) -> None:
    if cache_rotations(source) != cache_rotations(model):
        raise CheckpointError(
            f"The scales of {source.name} do not fit {model.name}: their quantisation configs "
            "rotate Q, K or V differently.",
            _CALIBRATE,
        )


def _shape(checkpoint: Checkpoint) -> dict[str, object]:
    decoder = checkpoint.decoder
    return {
        "layers": decoder.num_layers,
        "attention in layers": spans(decoder.attention),
        "hidden size": decoder.hidden_size,
        "query heads": decoder.num_heads,
        "KV heads": decoder.num_kv_heads,
        "head size": decoder.head_dim,
        "MLA": decoder.is_mla,
        "shared caches": dict(decoder.kv_sharing),
    }


def _transfer_caveats(source: Checkpoint, model: Checkpoint) -> list[Finding]:
    """A multimodal model and its text decoder (gemma3, gemma3_text) are one family."""
    ours, theirs = (c.decoder.model_type.removesuffix("_text") for c in (source, model))
    if ours == theirs:
        return []
    message = f"The scales were measured on a {ours} model, and this one is {theirs}."
    return [Code.OTHER_MODEL_TYPE.finding(message, "Run `kvcalib verify` on the output.")]


def _shared_alignments(source: Checkpoint, model: Checkpoint) -> list[Json]:
    """The edits of Q and K that both have had. Scales suit no other Q and K than their own.

    The weights decide where they can be compared. Once quantised, they cannot.
    """
    pair = (source, model)
    edits = [alignments(c) for c in pair]
    if source is model:
        return edits[0]
    ours, theirs = (attention_bytes(c.files, c.weights, c.decoder) for c in pair)
    common = ours.keys() & theirs.keys()
    editable = {key for key in common if key[1].partition(".")[0] in names.EDITED}
    different = {key for key in common if ours[key] != theirs[key]}
    only_q_and_k = different and different <= editable < common
    traces = [(edit_ids(c), bool(c.decoder.fitted_context)) for c in pair]
    if only_q_and_k or (ours != theirs and traces[0] != traces[1]):
        raise CheckpointError(
            f"The scales of {source.name} do not fit {model.name}: their Q and K weights differ, "
            "as if --fit or --align edited one.",
            _CALIBRATE,
        )
    return edits[1] or edits[0]


def _record(source: Checkpoint, model: Checkpoint, engines: Sequence[str]) -> Json:
    carried = carried_calibration(source, model)
    carried["calibration"] = carried["calibration"] and without_private_data(carried["calibration"])
    ours = {"engines": engines, "scales_from": identify(source)}
    return new_record("apply", model) | ours | carried
