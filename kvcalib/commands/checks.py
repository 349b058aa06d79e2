"""What `verify` and `compare` make of the options that they share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from kvcalib.checkpoint.contents import Checkpoint, open_checkpoint
from kvcalib.data.sources import resolve
from kvcalib.engines import engine_specs
from kvcalib.engines.judgement import parse_engines
from kvcalib.engines.launch import Launch
from kvcalib.engines.length import longest_context
from kvcalib.engines.overrides import Overrides
from kvcalib.errors import OptionError
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.evaluation.tasks.preflight import check_tasks
from kvcalib.findings import CHECK_LIVE
from kvcalib.options import CalibrateOptions, CheckOptions, CompareOptions, Source, VerifyOptions
from kvcalib.progress import Forecast, Progress, launched_rank
from kvcalib.report.page import check_report_path
from kvcalib.runtime.ranks import joined

_SHORTEST = 8  # tokens
# Options of kvcalib's that some engine has too, as a flag or as the abbreviation of one.
_ENGINES_TOO = {
    *("backend", "device", "dtype", "kv_cache_dtype", "revision", "seed", "served_model", "tp"),
    "trust_remote_code",
}


@contextmanager
def opened(options: CheckOptions, progress: Progress) -> Iterator[CheckInput]:
    """Refuse what can be refused without a model, and open the checkpoints."""
    progress = Forecast(progress)  # the job's time counts from here
    engine_specs(options.engine)
    if options.run:
        _check_run(options)
    elif unused := sorted({"engine_python", "engine_timeout"} & options.model_fields_set):
        raise OptionError(
            f"--{unused[0].replace('_', '-')} is for an engine to start.", "Add --run."
        )
    _check_line(options)
    check_tasks(options)
    check_report_path(options.report)
    options = options.model_copy(update={"data": tuple(map(resolve, options.data))})
    launch, revision = launch_of(options)
    if not options.static and (length := launch.fixed_length) and length < _SHORTEST:
        message = f"A length of {length} is too short to measure anything."
        raise OptionError(message, "Give the length that you will serve.")
    (engine, _), *_ = parse_engines(options.engine)  # a launch line has only one

    def as_served(model: Source, revision: str | None = None) -> Checkpoint:
        return Overrides(open_checkpoint(model, revision), engine.name, launch).served

    checkpoint = as_served(options.checkpoint, revision)
    check_lengths(options, checkpoint)
    reference = as_served(options.reference) if options.reference else None
    with joined() as ranks:
        given = CheckInput(checkpoint, launch, options, reference, ranks, progress)
        if options.server:  # before the text is chosen, which runs to the served length
            from kvcalib.evaluation.server.published import with_published_length

            given = with_published_length(given)
        yield given


def is_vllm_alone(options: CheckOptions) -> bool:
    return [engine.name for engine, _ in parse_engines(options.engine)] == ["vllm"]


def _check_line(options: CheckOptions) -> None:
    """One of kvcalib's own flags would do nothing after `--`, and a gate would be the weaker."""
    names = {*VerifyOptions.public(), *CompareOptions.public(), "json", "verbose"} - _ENGINES_TOO
    for word in options.engine_args or ():
        flag = word.partition("=")[0]
        if flag.startswith("--") and flag[2:].replace("-", "_") in names:
            raise OptionError(
                f"{flag} is kvcalib's own flag, but all that follows `--` goes to the engine.",
                "Put kvcalib's own flags before `--`.",
            )


def _check_run(options: CheckOptions) -> None:
    if [engine.name for engine, _ in parse_engines(options.engine)] not in (["vllm"], ["sglang"]):
        raise OptionError("--run starts either vLLM or SGLang, and no other engine.", CHECK_LIVE)
    if launched_rank() is not None:
        raise OptionError(
            "--run starts the engine's own ranks.", "Leave out torchrun, and give --tp."
        )


def launch_of(options: CheckOptions) -> tuple[Launch, str | None]:
    """The launch to judge, and the revision that it serves."""
    launch = Launch(
        kv_cache_dtype=options.kv_cache_dtype,
        backend=options.backend,
        tp=options.tp,
        skip_layers=options.skip_layer,
        trust_remote_code=options.trust_remote_code,
        checked_live=bool(options.server),
        tested_length=options.max_length,
        gpu=options.gpu,
        observing=options.run,
    )
    if options.engine_args is not None:
        from kvcalib.engines.line import with_line

        tp = options.tp if "tp" in options.model_fields_set else None
        launch = with_line(launch, options.engine, options.engine_args, tp, options.revision)
    launch = replace(launch, max_length=launch.max_length or options.context)
    return launch, launch.line.revision if launch.line else options.revision


def check_lengths(options: CalibrateOptions | CheckOptions, checkpoint: Checkpoint) -> None:
    whole = longest_context(checkpoint)
    for flag, length in (("--context", options.context), ("--max-length", options.max_length)):
        if length and length > whole:
            raise OptionError(
                f"{flag} {length:,} is beyond the model's context of {whole:,.0f} tokens.",
                "Lower it, or leave it out.",
            )
