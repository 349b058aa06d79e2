"""`compare`: what each cache would cost this model, and which to serve.

This is the preflight, which needs no torch. compare_model.py goes on from there or, under --run,
compare_engine.py.
"""

from typing import Any

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.engines.dialects import DIALECTS
from kvcalib.engines.line import flags_in
from kvcalib.errors import OptionError
from kvcalib.evaluation.candidates import launches
from kvcalib.options import CompareOptions, Source, takes
from kvcalib.progress import Progress, silent
from kvcalib.report.page import with_report
from kvcalib.results import Result
from kvcalib.runtime.ranks import joined
from kvcalib.runtime.start import starting_device

from .checks import checked, is_vllm_alone, launch_of, with_fit_judged
from .subject import subject_of

_OWN_FLAGS = {"cache": "--cache", "skip": "--skip-layer"}


@takes(CompareOptions)
def compare(checkpoint: Source, *, progress: Progress = silent, **flags: Any) -> Result:
    """Measure each cache on the same text, and recommend the fastest that passes.

    The keyword arguments are the command's flags, as for `verify`. The result's `candidates` are
    the table, and the rest of it is the verdict on the recommended one. If none passes, `ok` is
    False.
    """
    options = _checked(CompareOptions(checkpoint=checkpoint, **flags))
    launch, revision = launch_of(options)
    opened = open_checkpoint(options.checkpoint, revision)
    reference = open_checkpoint(options.reference) if options.reference else None
    wanted = launches(opened, options.engine, launch, options.cache)
    subject = subject_of(opened)
    result = Result((), strict=options.strict, allowed=options.allow, subject=subject)
    if options.run:
        from .compare_engine import compare_engine

        result = compare_engine(opened, reference, wanted, result, options, progress)
    else:
        with joined() as ranks:
            with starting_device(opened, options, ranks) as compute:
                from .compare_model import compare_model

            models = (opened, reference)
            result = compare_model(*models, wanted, result, options, compute, ranks, progress)
    result = with_fit_judged(result, opened, reference, options.max_kl)
    return with_report(result, opened.name, options.report)


def _checked(options: CompareOptions) -> CompareOptions:
    if not is_vllm_alone(options):
        fix = "Check another engine's fp8 cache with `kvcalib verify CHECKPOINT --engine NAME`."
        raise OptionError("compare knows vLLM's caches, and no other engine's.", fix)
    dialect = DIALECTS["vllm"]
    for flag in flags_in(options.engine_args or (), dialect):
        if own := _OWN_FLAGS.get(dialect.settings.get(flag.name, "")):
            raise OptionError(
                f"The launch line has {flag.spelling}, which compare sets for each candidate.",
                f"Take it off the line, and give {own} before `--`.",
            )
    return checked(options)
