"""The part of `calibrate` that runs the model."""

from dataclasses import asdict, replace
from pathlib import Path

from kvcalib.calibration.align import ALIGN
from kvcalib.calibration.edit import EditMethod, check_editable, check_unchanged, with_edits
from kvcalib.calibration.observe import Calibration, measure_scales
from kvcalib.checkpoint.contents import Json, open_checkpoint
from kvcalib.checkpoint.formats import quant_method
from kvcalib.checkpoint.record import new_record
from kvcalib.checkpoint.write import writing
from kvcalib.data.rows import Rows
from kvcalib.data.select import calibration_rows
from kvcalib.engines import judge
from kvcalib.engines.engine import Launch
from kvcalib.engines.layout import place_scales
from kvcalib.errors import KvcalibError
from kvcalib.evaluation.check import check_quality
from kvcalib.findings import Code, Finding
from kvcalib.options import MAX_KL, CalibrateOptions
from kvcalib.progress import Progress
from kvcalib.results import Plan, Result
from kvcalib.runtime.compute import Compute
from kvcalib.runtime.job import Job
from kvcalib.runtime.ranks import Ranks

from .output import Output
from .recipe import check_tokens, recipe_json


def calibrate_model(
    output: Output, options: CalibrateOptions, compute: Compute, ranks: Ranks, progress: Progress
) -> Result:
    job = Job.open(output.source, compute, options.trust_remote_code, ranks, progress)
    rows, held_out = calibration_rows(job.encoder, options, compute.on_gpu, not options.no_verify)
    method = ALIGN if options.align else None
    if method:
        check_editable(job, method)
    if options.dry_run:
        return _dry_run(job, output, options, rows)

    calibration = measure_scales(job, rows, options, method)
    # The leader goes on alone: other nodes may not see the output.
    written = ranks.from_leader(_write, job.alone(), output, options, rows, calibration, method)
    if held_out is None:
        return written
    return ranks.from_leader(_prove, job.alone(), written, held_out)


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
    judgement = judge(open_checkpoint(folder), options.engine, Launch())
    findings += [*caveats, *draft.findings, *judgement.findings]
    return Result(tuple(findings), judgement.predictions, output=folder)


def _prove(job: Job, written: Result, held_out: Rows) -> Result:
    """Measure what is on disk."""
    assert written.output is not None
    try:
        return check_quality(job.on(open_checkpoint(written.output)), written, held_out, MAX_KL)
    except KvcalibError as error:
        error.fix = f"{error.fix} {written.output} was written, but not measured."
        raise


def _dry_run(job: Job, output: Output, options: CalibrateOptions, rows: Rows) -> Result:
    """The engines' verdicts on made-up scales, which are left out, and the job's sizes."""
    preview, decoder = output.preview, output.source.decoder
    judgement = judge(replace(preview, name=output.destination.name), options.engine, Launch())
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
    engines = {name: replace(p, layers=()) for name, p in judgement.predictions.items()}
    return Result((*check_tokens(options, rows.sha256()), *judgement.findings), engines, plan=plan)


def _record(job: Job, options: CalibrateOptions, rows: Rows, calibration: Calibration) -> Json:
    tokens = {"origin": rows.origin, "rows": len(rows.rows), "count": rows.tokens}
    layers = [
        asdict(scales) | {f"{kind}_amax": max(amax) for kind, amax in seen.amax.items()}
        for seen, scales in zip(calibration.ranges, calibration.scales, strict=True)
    ]
    return new_record("calibrate", job.checkpoint, ("torch", "transformers")) | {
        "recipe": recipe_json(options),
        "compute_dtype": job.compute.name,
        "tokens": tokens | {"longest_row": rows.longest, "sha256": rows.sha256()},
        "layers": layers,
    }


def _edited(edit: Json, method: EditMethod) -> Finding:
    message = (
        f"{method.flag} edited {len(edit['tensors'])} tensors. Without fp8, that changes the model "
        f"by a KL of {edit['kl']:.2g}; its rounding noise is {edit['rounding_kl']:.2g}."
    )
    return Code.ALIGNED.finding(message, "LoRA adapters of the source no longer fit Q and K.")
