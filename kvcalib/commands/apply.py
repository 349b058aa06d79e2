"""Copy one checkpoint's scales onto another, or repair a checkpoint's own, without running it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvcalib.checkpoint import edit
from kvcalib.checkpoint.contents import Checkpoint, Json, open_checkpoint
from kvcalib.checkpoint.record import alignments, carried_calibration, identify, new_record
from kvcalib.checkpoint.write import (
    bytes_to_write,
    check_space,
    choose_destination,
    reserved,
    writing,
)
from kvcalib.engines import engine_specs, static_check
from kvcalib.engines.audit import audit_values, by_kv_head, cached_kinds, intended_scales
from kvcalib.engines.launch import Launch
from kvcalib.engines.layout import place_scales
from kvcalib.errors import CheckpointError
from kvcalib.findings import Code, Finding, spans
from kvcalib.options import ApplyOptions, Source, takes
from kvcalib.results import Result
from kvcalib.scales import KINDS, LayerScales

from .subject import subject_of

_CALIBRATE = "Run `kvcalib calibrate` on the model instead."


@takes(ApplyOptions)
def apply(source: Source, model: Source, output: Source | None = None, **flags: Any) -> Result:
    """Write `model` with the scales of `source`, under names and a config that the engines load.

    The result is a static check of what is then on disk.
    """
    options = ApplyOptions(source=source, model=model, output=output, **flags)
    engines, in_place, copy = engine_specs(options.engine), options.in_place, options.copy_weights
    scale_source = open_checkpoint(source)
    target = scale_source if source == model else open_checkpoint(model)
    destination = choose_destination(
        target.files,
        output,
        in_place=in_place,
        force=options.force,
        scale_source=scale_source.files,
    )
    _check_same_shape(scale_source, target)
    _check_same_alignment(scale_source, target)
    scales = read_scales(scale_source)
    kept = target if in_place else edit.without_other_weights(target)
    edited, findings = place_scales(kept, scales, engines)
    with reserved(destination):
        check_space(bytes_to_write(target, edited, destination, copy), destination)
        with writing(target, edited, destination, copy=copy) as draft:
            draft.record = _record(scale_source, target, engines)
    findings += [*draft.findings, *_transfer_caveats(scale_source, target)]
    folder = Path(destination.name)
    written = open_checkpoint(folder)
    judgement = static_check(written, engines, Launch())
    findings += judgement.findings
    return Result(
        tuple(findings), judgement.predictions, output=folder, subject=subject_of(written)
    )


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


def _check_same_alignment(source: Checkpoint, model: Checkpoint) -> None:
    ours, theirs = ([edit.get("id") for edit in alignments(c)] for c in (source, model))
    if ours != theirs:
        raise CheckpointError(
            f"--fit or --align edited the weights of {(source if ours else model).name}, so "
            f"the scales of {source.name} do not fit {model.name}.",
            _CALIBRATE,
        )


def _record(source: Checkpoint, model: Checkpoint, engines: Sequence[str]) -> Json:
    ours = {"engines": engines, "scales_from": identify(source)}
    return new_record("apply", model) | ours | carried_calibration(source, model)
