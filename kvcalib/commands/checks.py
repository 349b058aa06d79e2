"""What `verify` and `compare` make of the options that they share."""

from typing import TypeVar

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.data.sources import resolve
from kvcalib.engines import engine_specs
from kvcalib.engines.judgement import parse_engines
from kvcalib.engines.launch import Launch
from kvcalib.errors import OptionError
from kvcalib.evaluation.fit_record import judge_fit
from kvcalib.evaluation.tasks.preflight import check_tasks
from kvcalib.options import CheckOptions
from kvcalib.progress import launched_rank
from kvcalib.report.page import check_report_path
from kvcalib.results import Result

Given = TypeVar("Given", bound=CheckOptions)


def checked(options: Given) -> Given:
    engine_specs(options.engine)
    if options.run:
        _check_run(options)
    elif given := sorted({"engine_python", "engine_timeout"} & options.model_fields_set):
        raise OptionError(
            f"--{given[0].replace('_', '-')} is for an engine to start.", "Add --run."
        )
    check_tasks(options)
    check_report_path(options.report)
    return options.model_copy(update={"data": tuple(map(resolve, options.data))})


def is_vllm_alone(options: CheckOptions) -> bool:
    return [engine.name for engine, _ in parse_engines(options.engine)] == ["vllm"]


def _check_run(options: CheckOptions) -> None:
    if not is_vllm_alone(options):
        fix = "Check another engine with `kvcalib verify CHECKPOINT --server URL`."
        raise OptionError("--run starts vLLM, and no other engine.", fix)
    if launched_rank() is not None:
        raise OptionError(
            "--run starts the engine's own ranks.", "Leave out torchrun, and give --tp."
        )


def launch_of(
    options: CheckOptions, kv_cache_dtype: str | None = None, checked_live: bool = False
) -> tuple[Launch, str | None]:
    """The launch to judge, and the revision that it serves."""
    launch = Launch(
        kv_cache_dtype=kv_cache_dtype,
        backend=options.backend,
        tp=options.tp,
        skip_layers=options.skip_layer,
        trust_remote_code=options.trust_remote_code,
        checked_live=checked_live,
        tested_length=options.max_length,
        gpu=options.gpu,
        observing=options.run,
    )
    if options.engine_args is None:
        return launch, options.revision
    from kvcalib.engines.line import with_line

    tp = options.tp if "tp" in options.model_fields_set else None
    launch = with_line(launch, options.engine, options.engine_args, tp, options.revision)
    return launch, launch.line.revision if launch.line else None


def with_fit_judged(
    result: Result, checkpoint: Checkpoint, reference: Checkpoint | None, max_kl: float
) -> Result:
    """Only the measured check, from the source, tries a fit to the end of its context."""
    if reference is None or reference.decoder.fitted_context or not result.qualities:
        return result.adding(judge_fit(checkpoint, max_kl))
    return result
