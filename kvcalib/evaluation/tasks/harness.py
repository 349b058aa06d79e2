"""Load tasks from lm-eval, the `eval` extra."""

import io
import logging
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from difflib import get_close_matches
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from kvcalib.errors import DataError, KvcalibError, OptionError

from .preflight import INSTALL, RETRIEVAL, is_file

_FIX = "Check that lm-eval itself runs this task: its file, its data, and the network."
# lm-eval's own defaults, which decide the few-shot examples and some tasks' order of choices.
_PYTHON_SEED, _OTHER_SEED = 0, 1234


def load(name: str, model: str, limit: int | None) -> tuple[dict[str, Any], Any]:
    """The tasks that a name or a YAML file stands for, with their requests built.

    If it is a group that has scores of its own, that comes too.
    """
    try:  # first, or the libraries that it imports would keep the streams of `contained`
        import_module("lm_eval.tasks")
    except ImportError as error:
        raise OptionError(f"--task {name} needs lm-eval: {error}.", INSTALL) from error
    with contained(name):
        loaded = _loaded(name, model)
        for task in loaded["tasks"].values():
            _check(task)
            task.set_fewshot_seed(_OTHER_SEED)
            task.build_all_requests(limit=limit)
    if not loaded["tasks"]:
        raise DataError(f"{name} holds no task.", _FIX)
    group = next(iter(loaded["groups"].values()), None)
    return loaded["tasks"], group if group is not None and group.aggregate_metric_list else None


def _loaded(name: str, model: str) -> Any:
    """lm-eval's index of its own tasks takes seconds to build, and a lone file needs none."""
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._yaml_loader import load_yaml

    # Some tasks write their text for the model's tokenizer.
    manager = partial(TaskManager, metadata={"pretrained": model})
    if is_file(name):
        file = Path(name).expanduser()
        config = load_yaml(file, resolve_func=False)
        if isinstance(config.get("task"), list):  # a group, whose members may lie beside it
            return manager(include_path=file.parent).load([config["group"]])
        return manager(include_defaults=False).load([name])
    known = manager()
    if name not in known.all_tasks:
        close = ", ".join(get_close_matches(name, [RETRIEVAL, *known.all_tasks]))
        raise OptionError(
            f"There is no task named {name!r}." + (f" The closest: {close}." if close else ""),
            f"Give {RETRIEVAL}, a name from `lm-eval ls tasks`, or a task's YAML file.",
        )
    return known.load([name])


def _check(task: Any) -> None:
    if getattr(task, "MULTIMODAL", False):
        raise OptionError(f"{task.task_name} needs images or sound.", "Choose a task of text.")
    if getattr(task, "UNSAFE_CODE", False) and os.environ.get("HF_ALLOW_CODE_EVAL") != "1":
        raise OptionError(
            f"{task.task_name} runs code that the model writes.",
            "To allow that, in a sandbox, set HF_ALLOW_CODE_EVAL=1.",
        )


@contextmanager
def contained(name: str) -> Iterator[None]:
    """lm-eval and its tasks print, log, draw on the global generators, and may raise anything."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        logging.disable()
        random.seed(_PYTHON_SEED)
        np.random.seed(_OTHER_SEED)
        try:
            yield
        except KvcalibError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split()).strip('.'):.500}"
            raise DataError(f"lm-eval fails on {name}: {cause}.", _FIX) from error
