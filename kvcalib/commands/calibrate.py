"""Measure a model's scales, write them where the engines will find them, and prove the result."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.checkpoint.write import Destination, choose_destination, reserved
from kvcalib.errors import KvcalibError, OptionError
from kvcalib.options import Source
from kvcalib.progress import Progress, silent
from kvcalib.report.page import check_report_path, with_report
from kvcalib.results import Result
from kvcalib.runtime.job import Job
from kvcalib.runtime.ranks import Ranks, joined

from .output import Output
from .recipe import load_recipe

if TYPE_CHECKING:
    from kvcalib.data.rows import Rows


def calibrate(
    model: str | Path,
    output: str | Path | None = None,
    *,
    in_place: bool = False,
    recipe: Source | None = None,
    data: Source | Sequence[Source] | None = None,
    text_column: str | None = None,
    samples: int | None = None,
    max_length: int | None = None,
    seed: int | None = None,
    method: str | None = None,
    headroom: float | None = None,
    granularity: str | None = None,
    align: bool | None = None,
    engine: str | Sequence[str] | None = None,
    dtype: str | None = None,
    device: str = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
    copy: bool = False,
    force: bool = False,
    dry_run: bool = False,
    no_verify: bool = False,
    report: str | Path | None = None,
    progress: Progress = silent,
) -> Result:
    """Options left at None come from `recipe`, or else from the defaults of `Recipe`.

    Raises KvcalibError if the job cannot be done; nothing is then written, unless its `fix` says
    so. If the output fails its check, it stays, and the result's `ok` is False.
    """
    given = {
        "data": data, "text_column": text_column, "samples": samples, "max_length": max_length,
        "seed": seed, "method": method, "headroom": headroom, "granularity": granularity,
        "align": align, "engine": engine, "dtype": dtype,
    }  # fmt: skip
    chosen = load_recipe(recipe, given)
    if chosen.align and chosen.method != "search":
        raise OptionError("--align builds on the search.", "Use --method search.")
    check_report_path(report)
    source = open_checkpoint(model, revision)

    with joined() as ranks, ExitStack() as stack:

        def reserve() -> Destination:
            destination = choose_destination(
                source.files, output, in_place=in_place, force=force, data=chosen.data
            )
            if not dry_run:
                stack.enter_context(reserved(destination))
            return destination

        target = Output(source, ranks.from_leader(reserve), chosen, copy)
        ranks.from_leader(target.check_possible)
        job = Job.start(source, device, chosen.dtype, trust_remote_code, ranks, progress)
        from kvcalib.calibration.observe import measure_scales
        from kvcalib.data.select import calibration_rows

        rows, held_out = calibration_rows(job.encoder, chosen, job.on_gpu, not no_verify)
        target.check_editable(job)
        if dry_run:
            return with_report(target.plan(job, rows), source.name, report)
        calibration = measure_scales(job, rows, chosen)

        def write_and_prove() -> Result:
            result = target.write(job, rows, calibration)
            return result if held_out is None else _prove(job, result, held_out)

        return with_report(ranks.from_leader(write_and_prove), target.destination.name, report)


def _prove(job: Job, written: Result, held_out: "Rows") -> Result:
    """Measure what is on disk. The leader does so alone: other nodes may not see the output."""
    from kvcalib.evaluation.check import check_quality

    assert written.output is not None
    try:
        alone = replace(job.on(open_checkpoint(written.output)), ranks=Ranks())
        return check_quality(alone, written, held_out)
    except KvcalibError as error:
        error.fix = f"{error.fix} {written.output} was written, but not measured."
        raise
