"""The one place where kvcalib touches the garbage collector.

Reading the headers of a large mixture of experts, and importing torch, each make hundreds of
thousands of objects that all stay alive. The cycle collector would scan them again and again, and
free nothing. The pause holds for the whole process, so it is kept to those two steps.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
