"""The two calls of the OpenAI protocol that the live check needs."""

import os
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx

from kvcalib.errors import OptionError, ServerError

KEY_VARIABLES = ("KVCALIB_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY")
TIMEOUT = httpx.Timeout(300.0, connect=10.0)


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Server:
    url: str
    client: httpx.Client
    key: str = field(repr=False)

    def only_model(self) -> str:
        reply = self._call("GET", "models")
        try:
            (model,) = reply["data"]
            return str(model["id"])
        except (KeyError, TypeError, ValueError):
            fix = "Name the model with --served-model."
            raise self._error("does not list exactly one model.", fix) from None

    def complete(self, model: str, prompt: Sequence[int], tokens: int) -> Completion:
        """Generate greedily. Token ids travel both ways, so no tokenizer can come between."""
        request = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        # A model's generation_config.json may otherwise turn on a penalty.
        request |= {"repetition_penalty": 1.0, "ignore_eos": True, "logprobs": 0}
        request |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        reply = self._call("POST", "completions", request)
        try:
            choice = reply["choices"][0]
            spelled = choice["logprobs"].get("tokens") or ()
            ids = choice.get("token_ids") or [t.partition("token_id:")[2] for t in spelled]
            # A server that computes NaN may have to send it as null.
            pairs = zip(ids, choice["logprobs"]["token_logprobs"], strict=True)
            scored = [(int(token), float("nan" if p is None else p)) for token, p in pairs]
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            fix = "The server must honour logprobs, and return_token_ids as vLLM does."
            raise self._error("gave no token ids with log-probabilities.", fix) from None
        return Completion([token for token, _ in scored], [p for _, p in scored])

    def _call(self, method: str, path: str, body: object = None) -> Any:
        try:
            response = self.client.request(method, f"{self.url}/{path}", json=body)
        except httpx.HTTPError as error:
            fault = f"did not answer: {type(error).__name__}: {error}"
            raise self._error(fault, "Check the URL, and that the server is ready.") from None
        status = response.status_code
        if 300 <= status < 400:
            raise self._error(
                f"redirects ({status}), which is not followed.", "Give the final URL."
            )
        if status in (401, 403):
            raise self._error(f"refused the request ({status}).", f"Set {KEY_VARIABLES[0]}.")
        if status != 200:
            fix = "Check the URL and --served-model. If a prompt is too long, lower --max-length."
            raise self._error(f"answered {status} to /{path}: {response.text}", fix)
        try:
            return response.json()
        except ValueError:
            raise self._error(f"did not answer /{path} in JSON.", "Check the URL.") from None

    def _error(self, fault: str, fix: str) -> ServerError:
        """A server's reply may echo the key."""
        hidden = fault.replace(self.key, "[key]") if self.key else fault
        return ServerError(f"The server at {self.url} {hidden[:400]}", fix)


@contextmanager
def connect(address: str) -> Iterator[Server]:
    url = _base_url(address)
    key = next(filter(None, map(os.environ.get, KEY_VARIABLES)), "").strip()
    if not (key.isascii() and key.isprintable()):
        raise OptionError("The API key has a character that no header can carry.", "Correct it.")
    with httpx.Client(
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=TIMEOUT,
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
