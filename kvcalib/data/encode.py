"""Turn one record into token ids, for one checkpoint."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jinja2 import TemplateError

from ..checkpoint import filenames
from ..checkpoint.contents import Checkpoint
from ..errors import DataError
from .records import Record
from .rows import Row

_COLUMNS = {"input_ids": list, "messages": list, "text": str}
_TOKENIZER_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json"}


@dataclass(frozen=True)
class Content:
    where: str
    column: str
    value: Any


def content_of(record: Record, text_column: str | None) -> Content | None:
    """The field that a record is read by; None if it is null or blank."""
    columns = {text_column: str} if text_column else _COLUMNS
    if record.fields and not columns.keys() & record.fields.keys():
        raise DataError(
            f"{record.where} has no {' or '.join(columns)}, only {', '.join(record.fields)}.",
            "Name the field that holds the text with --text-column.",
        )
    for column, kind in columns.items():
        value = record.fields.get(column)
        if value is not None and not isinstance(value, kind):
            due = "text" if kind is str else "a list"
            raise DataError(f"{record.where}: {column} is not {due}.", "Correct that row.")
        if value.strip() if isinstance(value, str) else value:
            return Content(record.where, column, value)
    return None


@dataclass(frozen=True)
class Encoder:
    """Loads the tokenizer only if a row needs it."""

    checkpoint: Checkpoint
    trust_remote_code: bool = False

    def encode(self, content: Content, *, plain_chat: bool = False) -> Row:
        """With `plain_chat`, messages that no chat template takes become a plain transcript."""
        if isinstance(content.value, str):
            ids = self.tokenizer(content.value, verbose=False)["input_ids"]
        elif content.column == "messages":
            ids = self._chat(content, plain_chat)
        else:
            ids = content.value
        vocab_size = self.checkpoint.decoder.vocab_size or 2**31
        for token in ids:
            if type(token) is not int or not 0 <= token < vocab_size:
                raise DataError(
                    f"{content.where}: {token!r} is not one of the model's {vocab_size:,} token ids.",
                    "Tokenise the data with this model's tokenizer.",
                )
        return np.array(ids, np.int32)

    def _chat(self, content: Content, plain_chat: bool) -> Any:
        try:
            if not self.tokenizer.chat_template:
                raise ValueError("the model has none")
            text = self.tokenizer.apply_chat_template(content.value, tokenize=False)
        except (TemplateError, ValueError, TypeError, KeyError) as error:
            if not plain_chat:
                raise DataError(
                    f"{content.where}: cannot apply a chat template to these messages: {error}.",
                    'Give the conversation as "text", or correct its roles and contents.',
                ) from error
            text = "\n\n".join(f"{m['role'].title()}: {m['content']}" for m in content.value)
            return self.tokenizer(text, verbose=False)["input_ids"]
        # The template places the special tokens itself; adding them again would double the BOS.
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        from ..model.skeleton import quiet_transformers

        checkpoint = self.checkpoint
        fix = 'Restore the tokenizer files, or give --data with "input_ids".'
        if not _TOKENIZER_FILES.intersection(checkpoint.other_files) and not self.trust_remote_code:
            raise DataError(f"{checkpoint.name} has no tokenizer to read text with.", fix)
        folder = checkpoint.files.fetch(set(filenames.COMPANIONS) & set(checkpoint.other_files))
        try:
            with quiet_transformers():
                return AutoTokenizer.from_pretrained(
                    folder, trust_remote_code=self.trust_remote_code
                )
        except Exception as error:  # the tokenizers library raises plain Exception
            raise DataError(f"Cannot load {checkpoint.name}'s tokenizer: {error}", fix) from error
