"""lm-eval's requests as token ids, cut as its Hugging Face backend cuts them."""

from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from kvcalib.data.rows import Row
from kvcalib.errors import DataError, OptionError

from .questions import Forced, Prompt

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Tokens(TemplateLM):  # type: ignore[misc]
    """A model only in name: lm-eval's base class knows where a continuation's tokens start.

    `longest` is the most tokens that a forced question may have, its answer included.
    """

    def __init__(self, tokenizer: Any, context: int, longest: int) -> None:
        super().__init__()
        self.tokenizer, self._context, self._longest = tokenizer, context, longest

    def forced(self, request: Any) -> list[Forced]:
        """A long text comes in several windows."""
        if request.request_type == "loglikelihood":
            pairs = self.loglikelihood([request], disable_tqdm=True)
        else:
            ids, width = self.tok_encode(request.args[0]), self._longest - 1
            windows = get_rolling_token_windows(ids, self.prefix_token_id, width, 1)
            pairs = map(make_disjoint_window, windows)
        return [self._cut(request, context, answer) for context, answer in pairs]

    def _cut(self, request: Any, context: list[int], answer: list[int]) -> Forced:
        if not (context and 0 < len(answer) < self._longest):
            raise DataError(
                f"{request.task_name}, document {request.doc_id}: its context has "
                f"{len(context):,} tokens and its answer {len(answer):,}.",
                f"Each needs at least one, and the answer fewer than {self._longest:,}.",
            )
        ids = np.array((context + answer)[-self._longest :], np.int32)
        return Forced(ids, len(ids) - len(answer))

    def prompt(self, request: Any, seed: int) -> Prompt:
        text, settings = request.args[0], normalize_gen_kwargs(request.args[1])
        most = settings["max_gen_toks"]
        if most >= self._context:
            raise OptionError(
                f"{request.task_name} generates up to {most:,} tokens, and the context has only "
                f"{self._context:,}.",
                "Raise any --max-model-len, or lower max_gen_toks in the task's file.",
            )
        ids = (self.tok_encode(text) or [self.prefix_token_id])[most - self._context :]
        sampling = {"temperature": 0, "seed": seed}
        sampling |= {name: settings[name] for name in _SAMPLING if settings.get(name) is not None}
        stop = tuple(filter(None, settings["until"]))
        return Prompt(np.array(ids, np.int32), most, stop, sampling)

    def text(self, prompt: Prompt, generated: Row) -> str:
        whole = self.tokenizer.decode(generated.tolist(), skip_special_tokens=True)
        return str(postprocess_generated_text(whole, list(prompt.stop), None))

    @property
    def eot_token_id(self) -> Any:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> Any:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Any:
        if add_special_tokens is None:  # a text may bring its own BOS
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> Any:
        return [(context, answer) for _, context, answer in requests]

    loglikelihood_rolling = generate_until = None  # abstract in the base class, and never called
