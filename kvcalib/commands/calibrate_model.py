"""The part of `calibrate` that runs the model."""

from dataclasses import asdict, replace
from pathlib import Path

from kvcalib.calibration.edits.find import Edits, Method, find_edits
from kvcalib.calibration.edits.write import check_editable, check_unchanged, with_edits
from kvcalib.calibration.observe import Calibration, measure_scales
from kvcalib.checkpoint.contents import Checkpoint, Json, open_checkpoint
from kvcalib.checkpoint.formats import quant_method
from kvcalib.checkpoint.record import new_record
from kvcalib.checkpoint.write import record_verdict, writing
from kvcalib.data.held_out import HeldOut, rows_to_prove_on
from kvcalib.data.rows import Rows
from kvcalib.data.select import calibration_rows
from kvcalib.engines import static_check
from kvcalib.engines.launch import Launch
from kvcalib.engines.layout import launch_for, place_scales
from kvcalib.errors import KvcalibError
from kvcalib.evaluation.check import check_quality
from kvcalib.evaluation.fit_record import judge_fit
from kvcalib.evaluation.gates.evidence import judge_content, judge_text
from kvcalib.evaluation.measure import Trial
from kvcalib.findings import Code, Finding
from kvcalib.options import HELD_OUT_SAMPLES, CalibrateOptions
from kvcalib.progress import Progress
from kvcalib.report.card import plain
from kvcalib.results import Plan, Result
from kvcalib.runtime.compute import Compute
from kvcalib.runtime.job import Job
from kvcalib.runtime.ranks import Ranks

from .output import Output
from .recipe import check_tokens, recipe_json
from .subject import subject_of, verdict_json, write_card

# Left over for the proof, which passes over those that repeat a row.
_SPARE_ROWS = 4 * HELD_OUT_SAMPLES


def calibrate_model(
    output: Output, options: CalibrateOptions, compute: Compute, ranks: Ranks, progress: Progress
) -> Result:
    job = Job.open(output.source, compute, options.trust_remote_code, ranks, progress)
    job = replace(job, expands_latent=output.expands_latent)
    rows, spare = calibration_rows(job.encoder, options, compute.on_gpu, _SPARE_ROWS)
    held_out = None
    if not options.no_verify:
        held_out = rows_to_prove_on(job.encoder, options, rows, spare, compute.on_gpu)
    method = Method(options.context) if options.align or options.fit else None
    if method:
        check_editable(job.checkpoint, method.flag)
    if options.dry_run:
        return _dry_run(job, output, options, rows)

    edits = None
    if method:
        edits = ranks.from_leader(job.alone().within_memory, find_edits, rows, method, options.seed)
    calibration = measure_scales(job, rows, options, edits.by_layer if edits else {})
    # The leader goes on alone: other nodes may not see the output.
    result = ranks.from_leader(_write, job.alone(), output, options, rows, calibration, edits)
    result = result.adding(judge_content(rows, *filter(None, [held_out])))
    result = ranks.from_leader(_prove, job.alone(), result, held_out, options)
    ranks.from_leader(record_verdict, Path(output.destination.name), verdict_json(result))
    ranks.from_leader(write_card, result, options.engine, _launch(options), _how(options, rows))
    return result


def _write(
    job: Job,
    output: Output,
    options: CalibrateOptions,
    rows: Rows,
    calibration: Calibration,
    edits: Edits | None,
) -> Result:
    """Write the checkpoint, and judge what is then on disk."""
    record = _record(job, options, rows, calibration)
    base, entry = with_edits(output.base, edits) if edits else (output.base, {})
    scaled, caveats = place_scales(
        base, calibration.scales, options.engine, options.gpu, options.cache_dtype
    )
    with writing(output.source, scaled, output.destination, copy=options.copy_weights) as draft:
        if edits and not options.fit:  # a fit is not exact, and the proof measures what it costs
            entry |= check_unchanged(job, open_checkpoint(draft.folder), max(rows.rows, key=len))
        record["alignments"] += [entry] if edits else []
        draft.record = record
    findings = [*check_tokens(options, rows.sha256()), *caveats, *draft.findings]
    findings += [_edited(entry, len(calibration.scales))] if edits else []
    folder = Path(output.destination.name)
    return replace(_judged(open_checkpoint(folder), options, findings), output=folder)


def _launch(options: CalibrateOptions) -> Launch:
    launch = launch_for(options.gpu, options.cache_dtype)
    return replace(launch, trust_remote_code=options.trust_remote_code)


def _how(options: CalibrateOptions, rows: Rows) -> str:
    how = f"calibrated on {plain(str(rows))} with `--method {options.method}`"
    flag = "--fit" if options.fit else "--align" if options.align else ""
    return f"{how}, after `{flag}` edited the Q and K weights" if flag else how


def _judged(checkpoint: Checkpoint, options: CalibrateOptions, findings: list[Finding]) -> Result:
    judgement = static_check(checkpoint, options.engine, _launch(options))
    return Result(
        (*findings, *judgement.findings),
        judgement.predictions,
        strict=options.strict,
        allowed=options.allow,
        subject=subject_of(checkpoint),
    )


def _prove(
    job: Job, written: Result, held_out: HeldOut | None, options: CalibrateOptions
) -> Result:
    """Measure what is on disk. A fit is measured from its source, which `job` runs."""
    assert written.output is not None
    output = open_checkpoint(written.output)
    if held_out is None:
        return written.adding(judge_fit(output, options.max_kl))
    written = written.adding(judge_text(held_out))
    try:
        trial = Trial.of(job.on(output), held_out, options.max_kl, job if options.fit else None)
        result = check_quality(replace(trial, unscaled_reference=options.fit), written)
        return result.adding([] if options.fit else judge_fit(output, options.max_kl))
    except KvcalibError as error:
        error.fix = f"{error.fix} {written.output} was written, but not measured."
        raise


def _dry_run(job: Job, output: Output, options: CalibrateOptions, rows: Rows) -> Result:
    """The engines' verdicts on made-up scales, which are left out, and the job's sizes."""
    preview, decoder = output.preview, output.source.decoder
    findings = [*check_tokens(options, rows.sha256()), *judge_content(rows)]
    result = _judged(replace(preview, name=output.destination.name), options, findings)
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
    engines = {name: replace(p, layers=()) for name, p in result.engines.items()}
    return replace(result, engines=engines, plan=plan, subject=subject_of(output.source))


def _record(job: Job, options: CalibrateOptions, rows: Rows, calibration: Calibration) -> Json:
    tokens = {"origin": rows.origin, "rows": len(rows.rows), "count": rows.tokens}
    tokens["longest_row"] = rows.longest
    layers = [
        asdict(scales) | {f"{kind}_amax": max(amax) for kind, amax in seen.amax.items()}
        for seen, scales in zip(calibration.ranges, calibration.scales, strict=True)
    ]
    return new_record("calibrate", job.checkpoint, ("torch", "transformers")) | {
        "recipe": recipe_json(options),
        "compute_dtype": job.compute.name,
        "tokens": tokens | {"sha256": rows.sha256(), "row_hashes": rows.hashes()},
        "layers": layers,
    }


def _edited(entry: Json, layers: int) -> Finding:
    fix = "LoRA adapters of the source no longer fit Q and K."
    if "context" in entry:
        message = (
            f"--fit edited {len(entry['tensors'])} tensors, for sequences of up to "
            f"{entry['context']:,} tokens. {len(entry['fitted_layers'])} of {layers} layers gained "
            "from their learned matrices, and kept them."
        )
        return Code.FITTED.finding(message, fix)
    message = (
        f"--align edited {len(entry['tensors'])} tensors. Without fp8, that changes the model by a "
        f"KL of {entry['kl']:.2g}; its rounding noise is {entry['rounding_kl']:.2g}."
    )
    return Code.ALIGNED.finding(message, fix)
