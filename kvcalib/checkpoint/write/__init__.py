"""Putting a checkpoint on disk, whole or not at all.

destination = choose_destination(source.files, output, in_place=False, force=False)
with reserved(destination):
    check_space(bytes_to_write(source, edited, destination, copy), destination)
    with writing(source, edited, destination, copy=copy) as draft:
        draft.record = {...}
"""

from .destination import Destination, check_local_path, choose_destination
from .space import bytes_to_write, check_space
from .staging import reserved
from .verdict import record_card, record_verdict
from .writer import Draft, writing

__all__ = [
    "Destination",
    "Draft",
    "bytes_to_write",
    "check_local_path",
    "check_space",
    "choose_destination",
    "record_card",
    "record_verdict",
    "reserved",
    "writing",
]
