"""Putting a checkpoint on disk, whole or not at all.

destination = choose_destination(source.files, options)
with reserved(destination):
    check_space(source, edited, destination)
    draft = Draft(source, destination)
    staged = draft.write(edited, record)
    if passes(staged):
        draft.put_in_place(record, card_section)
"""

from .destination import Destination, check_local_path, choose_destination
from .space import check_space
from .staging import reserved
from .writer import Draft

__all__ = [
    "Destination",
    "Draft",
    "check_local_path",
    "check_space",
    "choose_destination",
    "reserved",
]
