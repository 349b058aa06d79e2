"""Run one command, and give its exit status. Status 1 means a failed check, and nothing else."""

import atexit
import ctypes
import json
import os
import sys
import traceback
from contextlib import ExitStack, suppress
from typing import NoReturn

import kvcalib
from kvcalib.errors import KvcalibError, OutputError, UnsupportedError
from kvcalib.progress import launched_rank
from kvcalib.report.page import ReportError
from kvcalib.report.wording import printable
from kvcalib.results import Result

from . import streams
from .parse import Call, own_arguments, parse

STATUSES = {"PASSED": 0, "NOT MEASURED": 0, "FAILED": 1, "UNCONFIRMED": 3}
NO_VERDICT, INTERRUPTED = 2, 130
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def main() -> NoReturn:
    stdout, status = streams.guard(), NO_VERDICT
    # Exit handlers run last to first, so this one follows those of the job's libraries.
    atexit.register(lambda: _leave(status))
    _keep_freed_memory()
    status = run(sys.argv[1:])
    sys.stdout.flush()
    if stdout and stdout.error and status in STATUSES.values():
        message = f"Cannot write to stdout: {stdout.error.strerror}."
        fix = "Only the printed result is lost: any checkpoint or report was written."
        status = _give_up(OutputError(message, fix), as_json=False)
    sys.exit(status)


def _keep_freed_memory() -> None:
    """glibc hands a freed tensor's pages back. To get them again takes a tenth of a CPU's job."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def _leave(status: int) -> NoReturn:
    """Without taking torch and transformers apart, object by object, which takes over a second."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def run(arguments: list[str]) -> int:
    try:
        if (call := parse(arguments)) is None:
            return 0
        result = _run_job(call)
        _show(result, call.as_json, call.verbose)
        return STATUSES[result.verdict]
    except KeyboardInterrupt:
        return INTERRUPTED
    except BaseException as error:  # a Rust library's panic is no Exception
        return _give_up(_explained(error), as_json="--json" in own_arguments(arguments))


def _run_job(call: Call) -> Result:
    options = dict(call.options)
    runs_model = call.command != "apply" and not options.get("static")
    with ExitStack() as stack:
        if runs_model and not launched_rank():
            from .progress import progress_display

            options["progress"] = stack.enter_context(progress_display())
        stack.enter_context(streams.others_to_stderr())
        result: Result = getattr(kvcalib, call.command)(**options)
    return result


def _explained(error: BaseException) -> KvcalibError:
    """Prints the traceback of a bug, and of any error under KVCALIB_DEBUG."""
    if os.environ.get("KVCALIB_DEBUG") or not isinstance(error, KvcalibError | SystemExit):
        lines = "".join(traceback.format_exception(error)).split("\n")
        sys.stderr.write("\n".join(map(printable, lines)))
    if isinstance(error, KvcalibError):
        return error
    if isinstance(error, SystemExit):
        message = f"The model's own code, or a library, called exit({error.code!r})."
        return UnsupportedError(message, "Set KVCALIB_DEBUG=1 to see where.")
    return KvcalibError(f"{type(error).__name__}: {error}", "Please report this bug.")


def _give_up(error: KvcalibError, as_json: bool) -> int:
    if not launched_rank():
        from .render import render_failure

        render_failure(error.finding)
    if isinstance(error, ReportError):
        _show(error.result, as_json)
    elif as_json:
        _show(Result((error.finding,)), as_json)
    return NO_VERDICT


def _show(result: Result, as_json: bool, verbose: bool = False) -> None:
    if launched_rank():
        return
    if as_json:
        print(json.dumps(result.to_json(), indent=2, allow_nan=False))
    else:
        from .render import render

        render(result, verbose)
