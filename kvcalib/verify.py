"""The static, measured and live checks, composed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from . import options
from .checkpoint.contents import open_checkpoint
from .engines import judge
from .engines.prediction import Launch
from .errors import OptionError, UnsupportedError
from .progress import Progress, silent
from .ranks import joined
from .recipe import load_recipe
from .report.findings import Finding
from .report.results import Result

DEFAULT_SAMPLES = 16


def verify(
    checkpoint: str | Path,
    *,
    engine: str | Sequence[str] | None = None,
    kv_cache_dtype: str | None = None,
    backend: str | None = None,
    tp: int = 1,
    static: bool = False,
    data: options.Source | Sequence[options.Source] | None = None,
    text_column: str | None = None,
    samples: int = DEFAULT_SAMPLES,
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
    progress: Progress = silent,
) -> Result:
    """Judge what each engine will do with a checkpoint and, unless `static`, measure it.

    A faulty checkpoint gives a result whose `ok` is False. KvcalibError means no verdict.
    """
    overrides = {"data": data, "text_column": text_column, "samples": samples, "seed": seed}
    chosen = load_recipe(
        None, overrides | {"max_length": max_length, "engine": engine, "dtype": dtype}
    )
    options.check_count("tp", tp)
    if max_kl is not None:
        options.check_number("max_kl", max_kl, 0)
    if static and (server or chosen.data or max_kl is not None):
        raise OptionError(
            "--static runs no model, so it takes no --server, --data or --max-kl.", "Drop one."
        )
    if served_model and not server:
        raise OptionError("--served-model names a model on a server.", "Add --server URL.")

    opened = open_checkpoint(checkpoint, revision)
    judgement = judge(opened, chosen.engine, Launch(None, kv_cache_dtype, backend, tp))
    result = Result(judgement.findings, judgement.predictions, strict=strict)
    if static:
        return result
    if not server and not result.measurable:
        return _unmeasured(result, "this launch gives no working fp8 cache.")

    from .data.select import verification_rows
    from .job import Job
    from .live import ask_server, check_answers
    from .quality import check_length, check_quality

    with joined() as ranks:
        try:
            job = Job.start(opened, device, chosen.dtype, trust_remote_code, ranks, progress)
        except UnsupportedError as error:
            if server or replace(result, strict=False).ok:
                raise
            return _unmeasured(result, str(error))  # the static verdict stands without it
        rows = verification_rows(job.encoder, chosen, job.on_gpu)
        # The server goes first, so that a wrong URL fails before the model has run.
        answers = server and ranks.from_leader(lambda: ask_server(server, served_model, job, rows))
        result = check_quality(job, result.adding(check_length(rows, max_length)), rows, max_kl)
        return ranks.from_leader(lambda: check_answers(job, result, answers)) if answers else result


def _unmeasured(result: Result, reason: str) -> Result:
    return result.adding([Finding("not-measured", "info", f"Nothing was measured: {reason}", "")])
