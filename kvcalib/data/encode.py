"""Turn one row's content into token ids, for one checkpoint."""

import json
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import transformers

from kvcalib.checkpoint import filenames
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.errors import DataError

from .content import Content
from .left_out import dropped_by, unused_columns
from .messages import Chat
from .model_config import model_config
from .quiet import quiet_transformers
from .rows import Row
from .template import render, transcript

_TOKENIZER_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json"}
# Where a model with a processor may keep its template. The tokenizer reads neither file.
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
_CHARACTERS_A_TOKEN = 8
_MARGIN = 512  # tokens next to a cut may differ from those of the whole text


@dataclass(frozen=True)
class Encoder:
    """Loads the tokenizer only if a row needs it."""

    checkpoint: Checkpoint
    trust_remote_code: bool = False

    def encode(self, content: Content, *, plain_chat: bool = False) -> Row:
        """With `plain_chat`, messages that no chat template takes become a plain transcript."""
        return self._encode(content, None, plain_chat)

    def encode_start(self, content: Content, length: int) -> Row:
        """The row's first ids: all of them, or more than `length`."""
        return self._encode(content, length, plain_chat=False)

    def left_out(self, content: Content) -> frozenset[str]:
        """The kinds of content, such as "tool calls", that the row has and its ids would lack."""
        kinds = unused_columns(content)
        if isinstance(content.value, Chat):
            as_text = partial(self.chat_text, content.where, plain_chat=True)
            kinds |= content.value.left_out | dropped_by(
                lambda chat: as_text(chat)[0], content.value
            )
        return frozenset(kinds)

    def _encode(self, content: Content, length: int | None, plain_chat: bool) -> Row:
        where, value = content.where, content.value
        if isinstance(value, str):
            ids = self._start(where, value, length, special=True)
        elif isinstance(value, Chat):
            # The whole chat is rendered, since a template may write its start from its end.
            text, templated = self.chat_text(where, value, plain_chat)
            ids = self._start(where, text, length, special=not templated)
        else:
            ids = value
        if not len(ids):
            raise DataError(f"{where} gives no tokens.", "Remove that row.")
        vocab_size = self.checkpoint.decoder.vocab_size or 2**31 - 1
        if len(wrong := ids[(ids < 0) | (ids >= vocab_size)]):
            raise DataError(
                f"{where}: {wrong[0]} is not one of the model's {vocab_size:,} token ids.",
                "Tokenise the data with this model's tokenizer.",
            )
        return ids

    def chat_text(self, where: str, chat: Chat, plain_chat: bool) -> tuple[str, bool]:
        """The text, and whether a template wrote it, with its own special tokens."""
        tokenizer = self.tokenizer
        try:
            if tokenizer.chat_template:
                return render(where, chat, tokenizer), True
            if self._processor_template:
                return render(where, chat, tokenizer, self._processor_template), True
        except DataError:
            if not plain_chat:
                raise
        if not (plain_chat or chat.is_pair):
            raise DataError(
                f"{where} holds messages, and {self.checkpoint.name} has no chat template.",
                'Give the conversation as "text", or add the template to the checkpoint.',
            )
        return transcript(chat), False

    def _start(self, where: str, text: str, length: int | None, *, special: bool) -> Row:
        """A tokenizer needs 200 bytes of memory a character, so it gets no more than is wanted."""
        if length is not None:
            reach = _CHARACTERS_A_TOKEN * (length + _MARGIN)
            while reach < len(text):
                ids = self.tokenise(where, text[:reach], special=special)
                if len(ids) > length + _MARGIN:
                    return ids
                reach *= 2
        return self.tokenise(where, text, special=special)

    def tokenise(self, where: str, text: str, *, special: bool) -> Row:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DataError(
                f"{where} has half of a surrogate pair, {text[error.start]!a}.", "Correct that row."
            ) from error
        ids = self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        # Text that has been through a chat template brings its own BOS.
        doubled = special and ids[:2] == [self.tokenizer.bos_token_id] * 2
        return np.array(ids[1:] if doubled else ids, np.int32)

    @cached_property
    def _processor_template(self) -> str | None:
        checkpoint, fix = self.checkpoint, "Restore that file from the original model."
        for name in (name for name in _PROCESSOR_FILES if name in checkpoint.other_files):
            try:
                document = json.loads((checkpoint.files.fetch([name]) / name).read_bytes())
            except (OSError, ValueError, RecursionError) as error:
                raise DataError(f"Cannot read {checkpoint.name}'s {name}: {error}.", fix) from error
            match document:
                case {"chat_template": str(template)} if template:
                    return template
        return None

    @property
    def has_tokenizer(self) -> bool:
        return not _TOKENIZER_FILES.isdisjoint(self.checkpoint.other_files)

    @cached_property
    def tokenizer(self) -> Any:
        checkpoint = self.checkpoint
        # Where there are tokenizer files, the check adds built-in text even to rows of ids.
        or_ids = "" if self.has_tokenizer else ', or give --data with "input_ids"'
        fix = f"Restore the tokenizer files{or_ids}."
        if not self.has_tokenizer and not self.trust_remote_code:
            raise DataError(f"{checkpoint.name} has no tokenizer to read text with.", fix)
        folder = checkpoint.files.fetch(set(filenames.COMPANIONS) & set(checkpoint.other_files))
        try:
            with quiet_transformers():
                config = self._config()
                config.name_or_path = folder  # transformers knows some tokenizers by their name
                return transformers.AutoTokenizer.from_pretrained(
                    folder, config=config, trust_remote_code=self.trust_remote_code
                )
        except Exception as error:  # the tokenizers library raises plain Exception
            raise DataError(f"Cannot load {checkpoint.name}'s tokenizer: {error}", fix) from error

    def _config(self) -> Any:
        """An engine can be checked on a model that transformers lacks, and still needs its text."""
        try:
            return model_config(self.checkpoint, self.trust_remote_code)
        except Exception:  # a config can upset its class in any way
            named = ("model_type", "tokenizer_class")
            config = self.checkpoint.config
            return transformers.PreTrainedConfig(**{k: config[k] for k in named if k in config})
