"""`compare`: what each cache would cost this model, and which to serve."""

from typing import Any

from kvcalib.engines.dialects import DIALECTS
from kvcalib.engines.launch import Launch
from kvcalib.errors import OptionError
from kvcalib.evaluation.candidates import advised, candidates, recommend
from kvcalib.evaluation.pipeline import check
from kvcalib.findings import kvcalib_command
from kvcalib.options import CompareOptions, Source, takes
from kvcalib.progress import Progress, silent
from kvcalib.report.page import write_report
from kvcalib.results import Result

from .checks import is_vllm_alone, opened

_OWN_FLAGS = {"cache": "--cache", "skip": "--skip-layer"}


@takes(CompareOptions)
def compare(checkpoint: Source, *, progress: Progress = silent, **flags: Any) -> Result:
    """Measure each cache on the same text, and recommend the fastest that passes.

    The keyword arguments are the command's flags, as for `verify`. The result's `candidates` are
    the table, and the rest of it is the verdict on the recommended one. If none passes, `ok` is
    False.
    """
    options = CompareOptions(checkpoint=checkpoint, **flags)
    _check_options(options)
    with opened(options, progress) as given:
        _check_line(given.launch)
        checked = check(given, candidates(given, options.cache))
        checked += check(given, advised(given, checked))
        result = recommend(given, checked)
    write_report(result, given.checkpoint.name, options.report)
    return result


def _check_options(options: CompareOptions) -> None:
    if not is_vllm_alone(options):
        fix = f"Check another engine's fp8 cache with {kvcalib_command('verify', '--engine NAME')}."
        raise OptionError("compare knows vLLM's caches, and no other engine's.", fix)


def _check_line(launch: Launch) -> None:
    for flag in launch.line.typed if launch.line else ():
        if own := _OWN_FLAGS.get(DIALECTS["vllm"].settings.get(flag.name, "")):
            raise OptionError(
                f"The launch line has {flag.spelling}, which compare sets for each candidate.",
                f"Take it off the line, and give {own} before `--`.",
            )
