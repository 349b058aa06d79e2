"""The part of `calibrate` that runs the model."""

from dataclasses import asdict, replace
from pathlib import Path

from kvcalib.calibration.align import ALIGN
from kvcalib.calibration.edit import EditMethod, check_editable, check_unchanged, with_edits
from kvcalib.calibration.observe import Calibration, measure_scales
from kvcalib.checkpoint.contents import Checkpoint, Json, open_checkpoint
from kvcalib.checkpoint.formats import quant_method
from kvcalib.checkpoint.record import new_record
from kvcalib.checkpoint.write import record_verdict, writing
from kvcalib.data.held_out import HeldOut, rows_to_prove_on
from kvcalib.data.rows import Rows
from kvcalib.data.select import calibration_rows
from kvcalib.engines import judge
from kvcalib.engines.engine import Launch
from kvcalib.engines.layout import place_scales
from kvcalib.errors import KvcalibError
from kvcalib.evaluation.check import check_quality
from kvcalib.evaluation.gates.evidence import judge_content, judge_text
from kvcalib.evaluation.measure import Trial
from kvcalib.findings import Code, Finding
from kvcalib.options import HELD_OUT_SAMPLES, CalibrateOptions
from kvcalib.progress import Progress
from kvcalib.results import Plan, Result
from kvcalib.runtime.compute import Compute
from kvcalib.runtime.job import Job
from kvcalib.runtime.ranks import Ranks

from .output import Output
from .recipe import check_tokens, recipe_json
from .subject import subject_of, verdict_json

# Left over for the proof, which passes over those that repeat a row.
_SPARE_ROWS = 4 * HELD_OUT_SAMPLES


def calibrate_model(
    output: Output, options: CalibrateOptions, compute: Compute, ranks: Ranks, progress: Progress
) -> Result:
    job = Job.open(output.source, compute, options.trust_remote_code, ranks, progress)
    rows, spare = calibration_rows(job.encoder, options, compute.on_gpu, _SPARE_ROWS)
    held_out = None
    if not options.no_verify:
        held_out = rows_to_prove_on(job.encoder, options, rows, spare, compute.on_gpu)
    method = ALIGN if options.align else None
    if method:
        check_editable(job.checkpoint, method)
    if options.dry_run:
        return _dry_run(job, output, options, rows)

    calibration = measure_scales(job, rows, options, method)
    # The leader goes on alone: other nodes may not see the output.
    result = ranks.from_leader(_write, job.alone(), output, options, rows, calibration, method)
    result = result.adding(judge_content(rows, *filter(None, [held_out])))
    if held_out:
        result = ranks.from_leader(_prove, job.alone(), result, held_out, options.max_kl)
    ranks.from_leader(record_verdict, Path(output.destination.name), verdict_json(result))
    return result


def _write(
    job: Job,
    output: Output,
    options: CalibrateOptions,
    rows: Rows,
    calibration: Calibration,
    method: EditMethod | None,
) -> Result:
    """Write the checkpoint, and judge what is then on disk."""
    record, findings = (
        _record(job, options, rows, calibration),
        check_tokens(options, rows.sha256()),
    )
    base, edit = with_edits(output.base, calibration.edits, method) if method else (output.base, {})
    scaled, caveats = place_scales(base, calibration.scales, options.engine)
    with writing(output.source, scaled, output.destination, copy=options.copy_weights) as draft:
        if method:
            longest = max(rows.rows, key=len)
            edit |= check_unchanged(job, open_checkpoint(draft.folder), longest, method)
            record["alignments"] = [*record["alignments"], edit]
            findings.append(_edited(edit, method))
        draft.record = record
    folder = Path(output.destination.name)
    written = _judged(open_checkpoint(folder), options, [*findings, *caveats, *draft.findings])
    return replace(written, output=folder)


def _judged(checkpoint: Checkpoint, options: CalibrateOptions, findings: list[Finding]) -> Result:
    launch = Launch(trust_remote_code=options.trust_remote_code)
    judgement = judge(checkpoint, options.engine, launch)
    return Result(
        (*findings, *judgement.findings),
        judgement.predictions,
        strict=options.strict,
        allowed=options.allow,
        subject=subject_of(checkpoint),
    )


def _prove(job: Job, written: Result, held_out: HeldOut, max_kl: float) -> Result:
    """Measure what is on disk."""
    assert written.output is not None
    try:
        trial = Trial(job.on(open_checkpoint(written.output)), held_out, max_kl)
        return check_quality(trial, written.adding(judge_text(held_out)))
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


def _edited(edit: Json, method: EditMethod) -> Finding:
    message = (
        f"{method.flag} edited {len(edit['tensors'])} tensors. Without fp8, that changes the model "
        f"by a KL of {edit['kl']:.2g}; its rounding noise is {edit['rounding_kl']:.2g}."
    )
    return Code.ALIGNED.finding(message, "LoRA adapters of the source no longer fit Q and K.")
