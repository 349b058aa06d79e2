"""Read a completion. Nothing in a server's reply is taken on trust."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

_SPELLED_ID = re.compile(r"token_id:([0-9]{1,9})")


@dataclass(frozen=True)
class Completion:
    """For each step: the chosen token, its log-probability, and those of all listed tokens."""

    token_ids: list[int]
    logprobs: list[float]
    listed: list[dict[int, float]]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _Logprobs(_Strict):
    token_logprobs: list[float | None]
    tokens: list[str] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(_Strict):
    logprobs: _Logprobs
    token_ids: list[int] | None = None


class _Reply(_Strict):
    choices: Annotated[list[_Choice], Field(min_length=1, max_length=1)]


# A log-probability, an id and a text. JSON has no tuples, so a list has to do.
_Entry = Annotated[tuple[float | None, int, str | None], Field(strict=False)]


class _MetaInfo(_Strict):
    output_token_logprobs: list[_Entry]
    output_top_logprobs: list[list[_Entry]]


class _Generated(_Strict):
    meta_info: _MetaInfo


_Shape = TypeVar("_Shape", bound=_Strict)


def _validated(shape: type[_Shape], reply: object) -> _Shape:
    try:
        return shape.model_validate(reply)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc'])) or 'reply'}: {first['msg']}") from None


def read_generated(reply: object) -> Completion:
    """From SGLang's /generate. Raises ValueError, which says what is wrong."""
    info = _validated(_Generated, reply).meta_info
    chosen, tops = info.output_token_logprobs, info.output_top_logprobs
    if len(chosen) != len(tops):
        raise ValueError(f"{len(tops)} lists for {len(chosen)} tokens")
    listed = [
        {token: _logprob(logprob) for logprob, token, _ in (*top, own)}
        for own, top in zip(chosen, tops, strict=True)
    ]
    return Completion([own[1] for own in chosen], [_logprob(own[0]) for own in chosen], listed)


def read_completion(reply: object) -> Completion:
    """From /v1/completions. Raises ValueError, which says what is wrong."""
    (choice,) = _validated(_Reply, reply).choices
    scores = choice.logprobs
    spelled = [_spelled_id(token) for token in scores.tokens or ()]
    ids = [*(choice.token_ids or spelled)]
    known = [token for token in ids if token is not None]
    logprobs = list(map(_logprob, scores.token_logprobs))
    tops = scores.top_logprobs or [None] * len(logprobs)
    if not len(known) == len(ids) == len(logprobs) == len(tops):
        raise ValueError(f"{len(known)} ids for {len(logprobs)} log-probabilities")
    listed = [
        _by_id(top or {}) | {token: logprob}
        for token, logprob, top in zip(known, logprobs, tops, strict=True)
    ]
    return Completion(known, logprobs, listed)


def _by_id(top: dict[str, float | None]) -> dict[int, float]:
    """A list of tokens by their text is unused: several ids may share one text."""
    ids = {name: token for name in top if (token := _spelled_id(name)) is not None}
    return {ids[name]: _logprob(p) for name, p in top.items()} if len(ids) == len(top) else {}


def _spelled_id(token: str) -> int | None:
    match = _SPELLED_ID.fullmatch(token)
    return int(match[1]) if match else None


def _logprob(value: float | None) -> float:
    """A server that computes NaN may have to send it as null. That is an answer, and it fails."""
    if value is not None and value > 1e-3:
        raise ValueError(f"{value:.3g} is above zero, so it is no log-probability")
    return math.nan if value is None else value
