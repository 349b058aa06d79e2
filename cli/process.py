"""Settings that change the whole process. Only the `kvcalib` program makes them: the process is
its own, whereas the library is a guest in someone else's."""

import atexit
import gc
import os
import sys

# transformers imports each of these wherever it is installed, which takes seconds, and offers no
# switch. A text model needs none of them, but a checkpoint's own code or a task might.
_UNUSED_BY_TEXT_MODELS = ("accelerate", "scipy", "sklearn", "torchaudio", "torchvision")
_RUN_OTHER_CODE = {"--trust-remote-code", "--task"}


def speed_up(arguments: list[str]) -> None:
    atexit.register(_skip_last_collection)
    if "--static" in arguments:
        gc.disable()  # the job is short, and holds no tensors
    # Otherwise pydantic reads the metadata of every installed package, to look for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    if _RUN_OTHER_CODE.isdisjoint(argument.partition("=")[0] for argument in arguments):
        for name in _UNUSED_BY_TEXT_MODELS:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def _skip_last_collection() -> None:
    """Scanning torch's objects takes a second. Triton would then list its own as leaks."""
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
