"""The static, measured and live checks, composed."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from kvcalib import options
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines import judge
from kvcalib.engines.engine import Launch
from kvcalib.engines.skip import skipping
from kvcalib.errors import OptionError, UnsupportedError
from kvcalib.findings import Code, passes
from kvcalib.options import Recipe
from kvcalib.progress import Progress, silent
from kvcalib.report.page import check_report_path, with_report
from kvcalib.results import Result
from kvcalib.runtime.job import Job
from kvcalib.runtime.ranks import joined

from .recipe import load_recipe


def verify(
    checkpoint: str | Path,
    *,
    engine: str | Sequence[str] | None = None,
    kv_cache_dtype: str | None = None,
    backend: str | None = None,
    tp: int = 1,
    skip_layer: Sequence[int] = (),
    static: bool = False,
    data: options.Source | Sequence[options.Source] | None = None,
    text_column: str | None = None,
    samples: int = options.HELD_OUT_SAMPLES,
    max_length: int | None = None,
    seed: int | None = None,
    max_kl: float | None = None,
    strict: bool = False,
    server: str | None = None,
    served_model: str | None = None,
    device: str = "auto",
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    report: str | Path | None = None,
    progress: Progress = silent,
) -> Result:
    """Judge what each engine will do with a checkpoint and, unless `static`, measure it.

    A faulty checkpoint gives a result whose `ok` is False. KvcalibError means no verdict.
    """
    overrides = {"data": data, "text_column": text_column, "samples": samples, "seed": seed}
    chosen = load_recipe(
        None, overrides | {"max_length": max_length, "engine": engine, "dtype": dtype}
    )
    options.VerifyOptions(checkpoint=checkpoint, tp=tp, max_kl=max_kl)
    if static and (server or chosen.data or max_kl is not None):
        raise OptionError(
            "--static runs no model, so it takes no --server, --data or --max-kl.", "Drop one."
        )
    if served_model and not server:
        raise OptionError("--served-model names a model on a server.", "Add --server URL.")
    check_report_path(report)

    opened = open_checkpoint(checkpoint, revision)
    judgement = judge(opened, chosen.engine, Launch(None, kv_cache_dtype, backend, tp))
    launches = judgement.predictions
    if skip_layer:
        launches = {name: skipping(p, opened.decoder, skip_layer) for name, p in launches.items()}
        if any(p.loads and not p.layers for p in launches.values()):
            raise OptionError("--skip-layer leaves no fp8 cache to check.", "Skip fewer layers.")
    result = Result(judgement.findings, launches, strict=strict)
    if not static:
        start = partial(Job.start, opened, device, chosen.dtype, trust_remote_code)
        with joined() as ranks:
            live = (server, served_model) if server else None
            result = _run_model(partial(start, ranks, progress), result, chosen, max_kl, live)
    return with_report(result, opened.name, report)


def _run_model(
    start: Callable[[], Job],
    static: Result,
    recipe: Recipe,
    max_kl: float | None,
    live: tuple[str, str | None] | None,
) -> Result:
    if not live and not static.measurable:
        return _unmeasured(static, "this launch gives no working fp8 cache.")
    try:
        job = start()
    except UnsupportedError as error:
        if live or passes(static.findings):
            raise
        return _unmeasured(static, str(error))  # the static verdict stands without it
    from kvcalib.data.select import verification_rows
    from kvcalib.evaluation.check import check_length, check_quality
    from kvcalib.evaluation.live import ask_server, check_answers

    rows = verification_rows(job.encoder, recipe, job.on_gpu)
    # The server goes first, so that a wrong URL fails before the model has run.
    answers = live and job.ranks.from_leader(lambda: ask_server(*live, job, rows))
    result = check_quality(job, static.adding(check_length(rows, recipe.max_length)), rows, max_kl)
    return job.ranks.from_leader(lambda: check_answers(job, result, answers)) if answers else result


def _unmeasured(result: Result, reason: str) -> Result:
    return result.adding([Code.NOT_MEASURED.finding(f"Nothing was measured: {reason}", "")])
