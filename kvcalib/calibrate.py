"""Measure a model's scales, write them where the engines will find them, and prove the result."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from .checkpoint import edit
from .checkpoint.contents import Checkpoint, Json, open_checkpoint
from .checkpoint.record import new_record
from .checkpoint.staging import Destination, choose_destination, reserved
from .checkpoint.write import write_checkpoint
from .data.rows import Rows
from .engines import judge
from .engines.plan import check_placeable, place_scales
from .engines.prediction import Launch
from .options import Source
from .progress import Progress, silent
from .ranks import joined
from .recipe import Recipe, load_recipe
from .report.findings import Finding
from .report.results import Result
from .scales import LayerScales
from .scales.amax import LayerRange, amax_scales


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
    engine: str | Sequence[str] | None = None,
    dtype: str | None = None,
    device: str = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
    copy: bool = False,
    force: bool = False,
    no_verify: bool = False,
    progress: Progress = silent,
) -> Result:
    """Options left at None come from `recipe`, or else from the defaults of `Recipe`.

    Raises KvcalibError, with nothing written, if the job cannot be done. If the output is written
    but fails its check, it stays, and the result's `ok` is False.
    """
    overrides = {"data": data, "text_column": text_column, "samples": samples, "seed": seed}
    overrides |= {"max_length": max_length, "method": method, "headroom": headroom}
    chosen = load_recipe(recipe, overrides | {"engine": engine, "dtype": dtype})
    source = open_checkpoint(model, revision)
    kept = source if in_place else edit.without_other_weights(source)
    check_placeable(kept, chosen.engine)

    with joined() as ranks, ExitStack() as stack:

        def reserve() -> Destination:
            destination = choose_destination(source.files, output, in_place=in_place, force=force)
            stack.enter_context(reserved(destination))
            return destination

        destination = ranks.from_leader(reserve)
        # Only now, so that every cheap check fails before the seconds that torch takes to import.
        from .data.select import calibration_rows
        from .job import Job
        from .quality import check_quality
        from .scales.observe import observe_ranges

        job = Job.start(source, device, chosen.dtype, trust_remote_code, ranks, progress)
        rows, held_out = calibration_rows(job.encoder, chosen, job.on_gpu, not no_verify)
        ranges = observe_ranges(job, rows)
        scales = [amax_scales(seen, chosen.headroom) for seen in ranges]
        edited, findings = place_scales(kept, scales, chosen.engine)
        record = _record(source, chosen, job.precision, rows, ranges, scales)

        def write() -> Result:
            notes = write_checkpoint(source, edited, record, destination, copy=copy)
            return _read_back(Path(destination.name), chosen, [*findings, *notes])

        result = ranks.from_leader(write)
        if held_out is None:
            return result
        # Ranks on other nodes may not see the output, whose weights are the source's.
        written = open_checkpoint(Path(destination.name)) if ranks.leads or in_place else source
        return check_quality(job.on(written), result, held_out)


def _read_back(output: Path, recipe: Recipe, findings: list[Finding]) -> Result:
    judgement = judge(open_checkpoint(output), recipe.engine, Launch())
    return Result((*findings, *judgement.findings), judgement.predictions, output=output)


def _record(
    source: Checkpoint,
    recipe: Recipe,
    precision: str,
    rows: Rows,
    ranges: list[LayerRange],
    scales: list[LayerScales],
) -> Json:
    tokens = {"origin": rows.origin, "rows": len(rows.rows), "count": rows.tokens}
    return new_record("calibrate", source, ("torch", "transformers")) | {
        "recipe": recipe.to_json(),
        "compute_dtype": precision,
        "tokens": tokens | {"longest_row": rows.longest, "sha256": rows.sha256()},
        "layers": [asdict(seen) | asdict(s) for seen, s in zip(ranges, scales, strict=True)],
    }
