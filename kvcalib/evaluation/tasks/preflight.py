"""What can be refused about --task before any model is opened."""

from importlib.util import find_spec
from pathlib import Path

from kvcalib.errors import OptionError
from kvcalib.options import CheckOptions

RETRIEVAL = "retrieval"
INSTALL = "Install kvcalib with its `eval` extra: `pip install '.[eval]'`, in its folder."


def check_tasks(options: CheckOptions) -> None:
    given = sorted({"task_limit", "task_margin"} & options.model_fields_set)
    if given and not options.task:
        raise OptionError(f"--{given[0].replace('_', '-')} is for a task.", "Add --task NAME.")
    for name in options.task:
        if is_file(name) and not Path(name).expanduser().is_file():
            raise OptionError(f"There is no task file {name}.", "Check the path.")
        if name != RETRIEVAL and not find_spec("lm_eval"):
            message = f"--task {name} needs lm-eval, since only {RETRIEVAL} is built in."
            raise OptionError(message, INSTALL)


def is_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml"))
