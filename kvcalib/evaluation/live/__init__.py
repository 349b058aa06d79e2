"""The live check: does a running server answer as the unquantised model would?

Faults in an engine's own attention leave the files sound, so only this check can see them.
"""

from .ask import ask_server
from .verdict import check_answers

__all__ = ["ask_server", "check_answers"]
