"""Turn one row's content into token ids, for one checkpoint."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import transformers

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.errors import DataError

from .content import Content
from .messages import Chat
from .quiet import quiet_transformers
from .rows import Row
from .template import render, transcript

_TOKENIZER_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json"}
_CHARACTERS_A_TOKEN = 8
_MARGIN = 512  # tokens next to a cut may differ from those of the whole text


@dataclass(frozen=True)
class Encoder:
    """Loads the tokenizer only if a row needs it."""

    checkpoint: Checkpoint
    trust_remote_code: bool = False

    def encode(self, content: Content, *, plain_chat: bool = False) -> Row:
        """With `plain_chat`, messages that no chat template takes become a plain transcript."""
        where, value = content.where, content.value
        if isinstance(value, str):
            ids = self._text(where, value)
        elif isinstance(value, Chat):
            ids = self._chat(where, value, plain_chat)
        else:
            ids = value
        vocab_size = self.checkpoint.decoder.vocab_size or 2**31 - 1
        if len(wrong := ids[(ids < 0) | (ids >= vocab_size)]):
            raise DataError(
                f"{where}: {wrong[0]} is not one of the model's {vocab_size:,} token ids.",
                "Tokenise the data with this model's tokenizer.",
            )
        return ids

    def encode_start(self, content: Content, length: int) -> Row:
        """The row's first ids: all of them, or more than `length`. A megabyte takes a second."""
        reach = _CHARACTERS_A_TOKEN * (length + _MARGIN)
        if isinstance(content.value, str) and len(content.value) > reach:
            ids = self.encode(replace(content, value=content.value[:reach]))
            if len(ids) > length + _MARGIN:
                return ids
        return self.encode(content)

    def _text(self, where: str, text: str) -> Row:
        ids = self._tokenise(where, text, special=True)
        # Text that has been through a chat template brings its own BOS.
        return ids[1:] if ids[:2].tolist() == [self.tokenizer.bos_token_id] * 2 else ids

    def _chat(self, where: str, chat: Chat, plain_chat: bool) -> Row:
        if self.tokenizer.chat_template:
            try:
                # The template places the special tokens itself.
                return self._tokenise(where, render(where, chat, self.tokenizer), special=False)
            except DataError:
                if not plain_chat:
                    raise
        elif not (plain_chat or chat.is_pair):
            raise DataError(
                f"{where} holds messages, and {self.checkpoint.name} has no chat template.",
                'Give the conversation as "text", or add the template to the checkpoint.',
            )
        return self._text(where, transcript(chat))

    def _tokenise(self, where: str, text: str, *, special: bool) -> Row:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DataError(
                f"{where} has half of a surrogate pair, {text[error.start]!a}.", "Correct that row."
            ) from error
        ids = self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        if not ids:
            raise DataError(f"{where} gives no tokens.", "Remove that row.")
        return np.array(ids, np.int32)

    @cached_property
    def tokenizer(self) -> Any:
        checkpoint = self.checkpoint
        fix = 'Restore the tokenizer files, or give --data with "input_ids".'
        if not _TOKENIZER_FILES.intersection(checkpoint.other_files) and not self.trust_remote_code:
            raise DataError(f"{checkpoint.name} has no tokenizer to read text with.", fix)
        folder = checkpoint.files.fetch(set(filenames.COMPANIONS) & set(checkpoint.other_files))
        try:
            with quiet_transformers():
                return transformers.AutoTokenizer.from_pretrained(
                    folder, trust_remote_code=self.trust_remote_code
                )
        except Exception as error:  # the tokenizers library raises plain Exception
            raise DataError(f"Cannot load {checkpoint.name}'s tokenizer: {error}", fix) from error
