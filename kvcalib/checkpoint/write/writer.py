"""Write an edited checkpoint beside its destination, where it is checked before it moves in."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.card import with_section, without_section
from kvcalib.checkpoint.contents import Checkpoint, Json, open_checkpoint
from kvcalib.checkpoint.documents import encode_document
from kvcalib.checkpoint.files import check_not_pointer, escaped
from kvcalib.checkpoint.record import encode_record, fingerprints
from kvcalib.errors import CheckpointError
from kvcalib.findings import Code, Finding

from .copier import Copier, companions
from .destination import Destination, as_output_error
from .replaced import carry_late_files, carry_over, inventory, kept_entries
from .staging import new_folder, put_in_place, remove_tree, working_folder_in


class Draft:
    """An output in the stage of a `reserved` destination. Without `put_in_place`, it is dropped."""

    def __init__(self, source: Checkpoint, destination: Destination) -> None:
        self.source, self.destination = source, destination
        self._outcomes: Counter[str] = Counter()
        self._used: list[str] = []
        self._stand_ins: list[Path] = []
        self._fingerprints: Json = {}

    @cached_property
    def folder(self) -> Path:
        """As private as the source's."""
        return new_folder(self.destination.stage, self._old.stat().st_mode | 0o700)

    @cached_property
    def _copier(self) -> Copier:
        with as_output_error(self.destination.name):
            return Copier(self.source, self.destination, self.folder)

    def new_scratch(self) -> Path:
        """A folder for data that would not fit in memory. It goes when the run ends."""
        with as_output_error(self.destination.name):
            return new_folder(self.destination.stage)

    @property
    def _old(self) -> Path:
        return self.source.files.fetch(())

    @contextmanager
    def copying(self, plan: Checkpoint, edited_prefixes: tuple[str, ...] = ()) -> Iterator[None]:
        """See `Copier.copying_ahead`. The folder is made only once the block is entered."""
        with self._copier.copying_ahead(plan, edited_prefixes):
            yield

    def write(self, edited: Checkpoint, record: Json) -> Checkpoint:
        """Returns what was written. It has the destination's name, and can be checked and run."""
        others = [] if self.destination.in_place else companions(edited)
        origins = [tensors[0].origin for tensors in edited.shards.values() if tensors]
        self._used = [*others, *filter(None, origins)]
        self.source.files.fetch(self._used)
        with as_output_error(self.destination.name):
            self._check_source_unchanged()
            self._outcomes = self._copier.write_shards(edited)
            for file, document in edited.documents.items():
                self._save(file, encode_document(document))
            for file in others:
                self._copy_companion(file)
            self._check_source_unchanged()
            # What the replaced folder keeps bears on the check. It is carried over last.
            for entry in kept_entries(self.source, self.destination, self.folder):
                (self.folder / entry.name).symlink_to(entry)
                self._stand_ins.append(self.folder / entry.name)
            self._fingerprints = fingerprints(open_checkpoint(self.folder))
            self._save_record(record)
        return replace(open_checkpoint(self.folder), name=self.destination.name)

    def put_in_place(self, record: Json, card_section: str | None = None) -> Finding:
        """With its final record and card, in one step. Says what became of each file."""
        source, destination = self.source, self.destination
        with as_output_error(destination.name):
            for link in self._stand_ins:
                link.unlink()
            self._save_record(record)
            self._save_card(card_section)
            known = inventory(destination.path)
            notes = [*carry_over(source, destination, self.folder), *self._notes()]
            self._check_source_unchanged()
            put_in_place(self.folder, destination)
            carry_late_files(self.folder, destination.path, known)
        with suppress(OSError):  # now, before a shell that is still inside it saves anything there
            remove_tree(self.folder)
        counts = ", ".join(f"{count} {how}" for how, count in self._outcomes.items())
        message = escaped(" ".join([f"Weight files: {counts}.", *notes]))
        fix = "A hard link shares its bytes with the source: editing either file edits both."
        return Code.WEIGHT_FILES.finding(message, fix if self._outcomes["hard-linked"] else "")

    def _copy_companion(self, file: str) -> None:
        files = self.source.files
        if file in filenames.COMPANIONS:
            check_not_pointer(files, file, files.read(file, 0, min(files.size(file), 64)))
        (self.folder / file).parent.mkdir(exist_ok=True)
        self._copier.copy(file, self.folder / file)

    def _save_card(self, section: str | None) -> None:
        """An earlier run's section is about other scales."""
        is_ours = self.destination.in_place or filenames.CARD in self._used
        path = self._old / filenames.CARD
        old = path.read_bytes() if is_ours and path.exists() else b""
        if (new := with_section(old, section) if section else without_section(old)) != old:
            self._save(filenames.CARD, new)

    def _save_record(self, record: Json) -> None:
        self._save(filenames.RECORD, encode_record(record | self._fingerprints))

    def _save(self, file: str, content: bytes) -> None:
        (self.folder / file).unlink(missing_ok=True)
        if content:
            with self._copier.create(self.folder / file, file) as stream:
                stream.write(content)

    def _check_source_unchanged(self) -> None:
        """Offsets that were read from one version of a shard give garbage in another."""
        if changed := self.source.files.changed():
            raise CheckpointError(
                f"{self.source.name}/{changed[0]} changed during this run. Nothing was written.",
                "Run it again when nothing else is writing that folder.",
            )

    def _notes(self) -> Iterator[str]:
        source, destination = self.source, self.destination
        if not destination.in_place:
            folders = (path for path in self._old.iterdir() if path.is_dir())
            entries = {*source.shards, *source.other_files}
            entries |= {f"{path.name}/" for path in folders if path != destination.path}
            entries -= {*source.listed, *self._used, filenames.RECORD}
            entries -= {f"{filenames.CHAT_TEMPLATES}/"}
            if left_out := sorted(entry for entry in entries if not entry.startswith(".")):
                yield f"Left out: {', '.join(left_out)}."
        if source.files.caveat:
            yield source.files.caveat
        if working_folder_in(destination.path):
            yield 'The working folder was replaced: in a shell, run `cd "$PWD"`.'
