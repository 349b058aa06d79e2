"""The calls that the live check makes, all to the one server that the user named."""

import json
import os
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import sleep
from typing import Any

import httpx
import tenacity

from kvcalib.errors import OptionError, ServerError

from .replies import Completion, read_completion, read_generated

# Never another tool's variable: its key may be meant for another server than this one.
KEY_VARIABLE = "KVCALIB_API_KEY"
TIMEOUT = httpx.Timeout(300.0, connect=10.0)
MOST_BYTES = 32 << 20
RETRIES = 6
LONGEST_WAIT = 30.0

_PUBLISHED_TIMEOUT = 5.0
_BUSY = (429, 502, 503, 504)
_INVALID = (400, 422)
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
# How many of each step's likeliest tokens to ask for: vLLM's default limit, OpenAI's, and none.
_LISTED = (20, 5, 0)
# A model's generation_config.json may otherwise turn a penalty on.
_PLAIN_DECODING = {"repetition_penalty": 1.0, "ignore_eos": True}
_EXTRA_FIELDS = _PLAIN_DECODING | {"return_token_ids": True, "return_tokens_as_token_ids": True}
# Each is given, or generation_config.json would choose it. SGLang refuses a top_k of 0.
_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0}
_REFUSED = (
    "Check the URL and --served-model. If a prompt is too long, give the server's length with "
    "--context, or in the launch line."
)
_MUST_SUPPORT = (
    "The server must take prompts as token ids, and support logprobs, ignore_eos and "
    "return_token_ids, as vLLM and SGLang do. trtllm-serve does not: leave out --server."
)


@dataclass(frozen=True)
class _Response:
    status: int
    retry_after: str
    body: bytes


@dataclass
class Server:
    """`url` ends in /v1. It learns from refusals how many tokens may be listed."""

    url: str
    client: httpx.Client
    key: str = field(repr=False)
    most_listed: int = _LISTED[0]

    def only_model(self) -> str:
        match self._json("v1/models", self._call("v1/models")):
            case {"data": [{"id": str(name)}]}:
                return name
        raise self._error("does not list exactly one model.", "Name the model with --served-model.")

    def can_generate(self) -> bool:
        """A gateway before SGLang may pass on /v1 alone."""
        return self._call("generate", _generation([0], 1, None)).status == 200

    def generate(self, prompt: Sequence[int], tokens: int, seed: int | None = None) -> Completion:
        """SGLang's own `complete`. Its /v1/completions lists other tokens only by their text."""
        response = self._call("generate", _generation(prompt, tokens, seed))
        return self._read(read_generated, "generate", response)

    def complete(
        self, model: str, prompt: Sequence[int], tokens: int, seed: int | None = None
    ) -> Completion:
        """Greedy without a `seed`. Token ids travel both ways, so no tokenizer can come between."""
        request = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        if seed is not None:
            request |= _SAMPLING | {"seed": seed}
        for listed in _LISTED[_LISTED.index(self.most_listed) :]:
            response = self._call("v1/completions", request | _EXTRA_FIELDS | {"logprobs": listed})
            if response.status not in _INVALID:
                self.most_listed = min(self.most_listed, listed)
                break
        else:
            if refused := [name for name in _EXTRA_FIELDS if name.encode() in response.body]:
                fault = f"refuses a request with {', '.join(refused)}: {_text(response)}"
                raise self._error(fault, _MUST_SUPPORT)
        return self._read(read_completion, "v1/completions", response)

    def _read(
        self, read: Callable[[object], Completion], path: str, response: _Response
    ) -> Completion:
        try:
            return read(self._json(path, response))
        except ValueError as error:
            fault = f"gave no token ids with log-probabilities ({error})."
            raise self._error(fault, _MUST_SUPPORT) from None

    def _address(self, path: str) -> str:
        return f"{self.url.removesuffix('/v1')}/{path}"

    def published(self, path: str) -> str:
        """A page beside /v1 that the server need not have. Empty if it does not."""
        try:
            response = self._send(self._address(path), _PUBLISHED_TIMEOUT)
        except (httpx.HTTPError, ServerError):
            return ""
        return self._hidden(_text(response)) if response.status == 200 else ""

    def _call(self, path: str, body: object = None) -> _Response:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_DROPPED)
            | tenacity.retry_if_result(lambda response: response.status in _BUSY),
            stop=tenacity.stop_after_attempt(1 + RETRIES),
            wait=_wait,
            sleep=sleep,
            retry_error_callback=lambda last: last.outcome and last.outcome.result(),
        )
        try:
            return retrying(self._send, self._address(path), TIMEOUT, body)
        except httpx.HTTPError as error:
            fault = f"did not answer: {type(error).__name__}: {error}"
            raise self._error(fault, "Check the URL, and that the server is ready.") from None

    def _send(self, url: str, timeout: httpx.Timeout | float, body: object = None) -> _Response:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        method, data = "GET" if body is None else "POST", bytearray()
        with self.client.stream(method, url, json=body, headers=headers, timeout=timeout) as reply:
            for chunk in reply.iter_raw():
                data += chunk
                if len(data) > MOST_BYTES:
                    fault = f"sent a reply of more than {MOST_BYTES >> 20} MiB."
                    raise self._error(fault, "Check the URL.")
            return _Response(reply.status_code, reply.headers.get("Retry-After", ""), bytes(data))

    def _json(self, path: str, response: _Response) -> Any:
        status = response.status
        if 300 <= status < 400:
            fault = f"redirects ({status}), which is not followed."
            raise self._error(fault, "Give the final URL.")
        if status in (401, 403):
            raise self._error(f"refused the request ({status}).", f"Set {KEY_VARIABLE}.")
        if status in _BUSY:
            fault = f"still answered {status} after {RETRIES} retries: {_text(response)}"
            raise self._error(fault, "Try again when it is ready, and less busy.")
        if status != 200:
            raise self._error(f"answered {status} to /{path}: {_text(response)}", _REFUSED)
        try:
            return json.loads(response.body)
        except (ValueError, RecursionError):
            raise self._error(f"did not answer /{path} in JSON.", "Check the URL.") from None

    def _error(self, fault: str, fix: str) -> ServerError:
        return ServerError(f"The server at {self.url} {self._hidden(fault)[:400]}", fix)

    def _hidden(self, text: str) -> str:
        """A server's reply may echo the key."""
        return text.replace(self.key, "[key]") if self.key else text


def _generation(prompt: Sequence[int], tokens: int, seed: int | None) -> dict[str, Any]:
    choice = {"temperature": 0} if seed is None else _SAMPLING | {"sampling_seed": seed}
    return {
        "input_ids": prompt,
        "sampling_params": {"max_new_tokens": tokens, **_PLAIN_DECODING, **choice},
        "return_logprob": True,
        "top_logprobs_num": _LISTED[0],
        "logprob_start_len": -1,  # to score the prompt would keep it from the prefix cache
    }


def _wait(state: tenacity.RetryCallState) -> float:
    """At least what the server asks for. Requests turned away together should not return so."""
    asked = "" if not state.outcome or state.outcome.failed else state.outcome.result().retry_after
    backed_off = (tenacity.wait_exponential(multiplier=0.5) + tenacity.wait_random(0, 0.25))(state)
    return min(LONGEST_WAIT, max(float(asked) if asked.isdecimal() else 0.0, backed_off))


def _text(response: _Response) -> str:
    return response.body.decode(errors="replace")


@contextmanager
def connect(address: str) -> Iterator[Server]:
    url = _base_url(address)
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise OptionError("The API key has a character that no header can carry.", "Correct it.")
    with httpx.Client(
        headers={
            "Accept-Encoding": "identity",  # so that a reply's size is what arrives
            # httpx's pool may close an idle connection just as another thread takes it up.
            "Connection": "close",
        },
        follow_redirects=False,
        trust_env=False,  # a proxy would be a second host
        verify=ssl.create_default_context(),
    ) as client:
        yield Server(url, client, key)


def _base_url(address: str) -> str:
    """The address is never echoed here: it may hold a password."""
    fix = "Give one like http://localhost:8000, with any key in KVCALIB_API_KEY."
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL:
        raise OptionError("--server is not a URL.", fix) from None
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
        raise OptionError("--server must be an http(s) URL with no password or query.", fix)
    base = str(url.copy_with(fragment=None)).rstrip("/").removesuffix("/completions")
    return f"{base.removesuffix('/v1')}/v1"
