"""Start an engine, and score rows of tokens or time it.

It reads job.json and job.npz in its own folder. There it leaves started.json and scores.npz, or
failed.json. Once its input closes, for whatever reason, its whole process group is killed.
"""

import json
import os
import shutil
import signal
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent


def watch_parent() -> None:
    """In a process of its own, which acts even if this one hangs inside a kernel."""
    if os.fork() == 0:
        sys.stdin.buffer.read()
        shutil.rmtree(FOLDER, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


def leave(name: str, document: object) -> None:
    draft = FOLDER / f"draft-{os.getpid()}"
    draft.write_text(json.dumps(document))
    draft.rename(FOLDER / name)


def _first_error(error: BaseException) -> BaseException:
    """An error in cleaning up hides the one before, as when a CUDA graph runs out of memory."""
    while error.__context__ and not error.__suppress_context__:
        error = error.__context__
    return error


def leave_failure(stage: str, version: str | None, error: BaseException) -> None:
    traceback.print_exception(error)
    sys.stderr.flush()
    cause = f"{type(error).__name__}: {error}"
    if isinstance(error, FloatingPointError):
        stage, cause = "numbers", str(error)
    elif str(first := _first_error(error)) not in cause:
        cause = f"{type(first).__name__}: {str(first).partition(os.linesep)[0]}. Then {cause}"
    leave("failed.json", {"stage": stage, "version": version, "cause": cause})


def answer(engine: Any, job: dict[str, Any]) -> None:
    import kvcalib_tasks
    import numpy as np
    from kvcalib_scores import score_generations, score_text

    arrays = np.load(FOLDER / "job.npz")
    if "new_tokens" in job:  # only `compare` times an engine, and only vLLM
        scores = {"seconds": engine.seconds(arrays["prompts"], job["new_tokens"])}
    else:
        scores = score_text(engine, arrays) | score_generations(engine, job["generations"], arrays)
        scores |= kvcalib_tasks.answer(engine, arrays)
    np.savez(FOLDER / "draft.npz", **scores)  # type: ignore[arg-type]
    (FOLDER / "draft.npz").rename(FOLDER / "scores.npz")


def main() -> None:
    watch_parent()
    job, stage, version = json.loads((FOLDER / "job.json").read_text()), "import", None
    try:
        package = import_module(job["engine"])
        stage, version = "read", package.__version__
        start = import_module(f"kvcalib_{job['engine']}").start
        stage = "start"
        engine = start(job)
        stage = "read"
        leave("started.json", {"version": version, **engine.describe()})
        stage = "score"
        answer(engine, job)
    except BaseException as error:
        leave_failure(stage, version, error)


if __name__ == "__main__":
    main()
