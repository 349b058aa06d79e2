"""The part of `calibrate` that runs the model."""

from dataclasses import asdict, replace

from kvcalib.calibration.edits.find import Edits, Method, find_edits
from kvcalib.calibration.edits.write import (
    at_its_largest,
    check_editable,
    check_unchanged,
    has_quantised_qk,
    with_edits,
)
from kvcalib.calibration.observe import Calibration, measure_scales
from kvcalib.checkpoint.biases import with_zero_biases
from kvcalib.checkpoint.contents import Checkpoint, Json
from kvcalib.checkpoint.formats import quant_method
from kvcalib.checkpoint.record import new_record
from kvcalib.checkpoint.write import Draft
from kvcalib.data.held_out import rows_to_draw, rows_to_prove_on
from kvcalib.data.rows import Rows
from kvcalib.data.select import calibration_rows
from kvcalib.data.sources import unnamed
from kvcalib.engines.layout import launch_for, place_scales
from kvcalib.errors import KvcalibError
from kvcalib.evaluation.fit_advice import advise_fit
from kvcalib.evaluation.gates.evidence import judge_content
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.evaluation.launches import predict
from kvcalib.evaluation.pipeline import check, conclude
from kvcalib.evaluation.simulator.measure import rehearse_check
from kvcalib.findings import Code, Finding
from kvcalib.options import HELD_OUT_SAMPLES, CalibrateOptions, VerifyOptions
from kvcalib.progress import Progress
from kvcalib.report.card import plain
from kvcalib.results import Plan, Result
from kvcalib.runtime.compute import Compute
from kvcalib.runtime.job import Job
from kvcalib.runtime.ranks import Ranks

from .output import Output, deliver, plan_again
from .recipe import check_tokens, recipe_json, without_private_data

# --max-length and --dtype are for calibrating. The proof has the served length and dtype.
_VERIFY_TAKES = (
    *("engine", "gpu", "context", "max_kl", "strict", "allow"),
    *("seed", "device", "trust_remote_code"),
)


def calibrate_model(
    output: Output, options: CalibrateOptions, compute: Compute, ranks: Ranks, progress: Progress
) -> Result:
    job = Job.open(output.source, compute, options.trust_remote_code, ranks, progress)
    job = replace(job, expands_latent=output.expands_latent)
    proof = _proof(job, output.preview, options)
    reach = proof.length_to_test(compute.on_gpu)
    spare_rows = 0 if options.no_verify else rows_to_draw(HELD_OUT_SAMPLES, reach)
    rows, spare = calibration_rows(job.encoder, options, compute.on_gpu, spare_rows)
    if not options.no_verify:
        held_out = rows_to_prove_on(job.encoder, options, rows, spare, compute.on_gpu, reach)
        proof = replace(proof, rows=held_out)
    fitted_context = options.context if options.fit else None
    method = Method(fitted_context, options.cache) if options.align or options.fit else None
    edited, base = job, output.base
    if method:
        check_editable(job.checkpoint, method.flag, options.in_place)
        if method.adds_biases:
            edited, base = job.on(with_zero_biases(job.checkpoint)), with_zero_biases(base)
        if method.adds_biases or has_quantised_qk(job.checkpoint):
            output = plan_again(output, *at_its_largest(base), options, ranks)
    if options.dry_run:
        return _dry_run(job, output, options, rows, proof)

    draft, alone, edits = Draft(output.source, output.destination), job.alone(), None
    if method:
        job.rehearse(measure_scales, edited, rows, options, {})
    if not options.no_verify:  # with the preview's made-up scales
        launches = (each.to_simulate for each in predict(proof, proof.launch))
        job.rehearse(rehearse_check, proof, list(filter(None, launches)))
    with ranks.leader_holds(draft.copying(output.preview, output.edited)):
        if method:
            scratch = ranks.from_leader(draft.new_scratch)
            edits = ranks.from_leader(
                edited.alone().within_memory, find_edits, rows, method, options.seed, scratch
            )
        calibration = measure_scales(edited, rows, options, edits.by_layer if edits else {})
        # The leader goes on alone: other nodes may not see the output.
        return ranks.from_leader(
            _write_and_check, alone, draft, base, options, rows, proof, calibration, edits
        )


def _write_and_check(
    job: Job,
    draft: Draft,
    base: Checkpoint,
    options: CalibrateOptions,
    rows: Rows,
    proof: CheckInput,
    calibration: Calibration,
    edits: Edits | None,
) -> Result:
    """Check the files as they are staged. Only then may they take the destination's place."""
    record = _record(job, options, rows, calibration)
    base, entry = with_edits(base, edits, job.compute.device) if edits else (base, {})
    entry["cache"] = options.cache_dtype
    record["alignments"] += [entry] if edits else []
    scaled, caveats = place_scales(
        base, calibration.scales, options.engine, options.gpu, options.cache_dtype, bool(edits)
    )
    staged = draft.write(scaled, record)
    if edits and not proof.is_edit_proof:  # which measures what an inexact edit costs
        entry |= check_unchanged(job, staged, max(rows.rows, key=len))
    findings = [*check_tokens(options, rows.sha256()), *caveats]
    findings += [_edited(entry, len(base.decoder.attention))] if edits else []
    findings += judge_content(rows)
    given = replace(proof, checkpoint=staged)
    try:
        checked = check(given, predict(given, given.launch))
        result = conclude(given, checked, [*findings, *advise_fit(given, checked)])
    except KvcalibError as error:
        outcome = "is as it was"
        if not draft.destination.is_occupied:
            draft.put_in_place(record)
            outcome = "was written, but not measured"
        error.fix = f"{error.fix} {staged.name} {outcome}."
        raise
    return deliver(draft, given, result, record, _how(options, rows))


def _proof(job: Job, checkpoint: Checkpoint, options: CalibrateOptions) -> CheckInput:
    """What `verify` would be given. An edit that is not exact is measured from its source."""
    shared = {name: getattr(options, name) for name in _VERIFY_TAKES}
    flags = VerifyOptions(checkpoint=checkpoint.name, static=options.no_verify, **shared)
    launch = replace(
        launch_for(options.gpu, options.cache_dtype),
        trust_remote_code=options.trust_remote_code,
        max_length=None if options.fit else options.context,  # a fit caps the launch itself
    )
    inexact = options.fit or (options.align and has_quantised_qk(job.checkpoint))
    reference = job.checkpoint if inexact else None
    return CheckInput(
        checkpoint, launch, flags, reference, progress=job.progress, is_edit_proof=inexact
    )


def _how(options: CalibrateOptions, rows: Rows) -> str:
    text = plain(unnamed(str(rows)))
    flag = "--fit" if options.fit else "--align" if options.align else ""
    if options.cache.scales_itself:
        return f"edited on {text} with `{flag}`"
    how = f"calibrated on {text} with `--method {options.method}`"
    return f"{how}, after `{flag}` edited the Q and K weights" if flag else how


def _dry_run(
    job: Job, output: Output, options: CalibrateOptions, rows: Rows, proof: CheckInput
) -> Result:
    """The engines' verdicts on made-up scales, which are left out, and the job's sizes."""
    preview, decoder = output.preview, output.source.decoder
    findings = [*check_tokens(options, rows.sha256()), *judge_content(rows)]
    given = replace(proof, checkpoint=replace(preview, name=output.destination.name))
    launches = [
        replace(each, prediction=replace(each.prediction, layers=()))
        for each in predict(given, given.launch)
    ]
    first = min(decoder.attention)
    plan = Plan(
        format=quant_method(preview) or "none",
        tensor_names=tuple(s.tensor.name for s in preview.scales if s.layer == first),
        data=str(rows),
        rows=len(rows.rows),
        tokens=rows.tokens,
        device=str(job.compute.device),
        dtype=job.compute.name,
        weight_bytes=job.runner.resident_bytes,
        hidden_state_bytes=rows.tokens * decoder.hidden_size * job.compute.dtype.itemsize,
        bytes_to_write=output.size,
    )
    return conclude(replace(given, checkpoint=output.source), launches, findings, plan=plan)


def _record(job: Job, options: CalibrateOptions, rows: Rows, calibration: Calibration) -> Json:
    tokens = {"origin": rows.origin, "rows": len(rows.rows), "count": rows.tokens}
    tokens["longest_row"] = rows.longest
    layers = [
        asdict(scales) | {f"{kind}_amax": max(amax) for kind, amax in seen.amax.items()}
        for seen, scales in zip(calibration.ranges, calibration.scales, strict=True)
    ]
    record = new_record("calibrate", job.checkpoint, ("torch", "transformers")) | {
        "recipe": recipe_json(options),
        "compute_dtype": job.compute.name,
        "tokens": tokens | {"sha256": rows.sha256(), "sources": rows.source_digests()},
        "layers": layers,
    }
    return without_private_data(record)


def _edited(entry: Json, layers: int) -> Finding:
    fix = "LoRA adapters of the source no longer fit Q and K."
    if "context" in entry:
        message = (
            f"--fit edited {len(entry['tensors'])} tensors, for sequences of up to "
            f"{entry['context']:,} tokens. {len(entry['fitted_layers'])} of {layers} layers gained "
            "from their learned matrices, and kept them."
        )
        return Code.FITTED.finding(message + _how_stored(entry), fix)
    if "kl" not in entry:
        message = f"--align edited {len(entry['tensors'])} tensors."
        return Code.ALIGNED.finding(message + _how_stored(entry), fix)
    message = (
        f"--align edited {len(entry['tensors'])} tensors. With a 16-bit cache, that changes the "
        f"model by a KL of {entry['kl']:.2g}; its rounding noise is {entry['rounding_kl']:.2g}."
    )
    return Code.ALIGNED.finding(message, fix)


def _how_stored(entry: Json) -> str:
    if added := entry.get("added_bytes"):
        return f" Those layers' Q, K and V are now in 16 bits, which adds {added:,} bytes."
    return " The weights keep their format and size." if "added_bytes" in entry else ""
