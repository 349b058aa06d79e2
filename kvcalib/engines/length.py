"""How many tokens a launch allows, held against how many are tested, and a fit covers."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeGuard

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.decoder import Decoder, text_config
from kvcalib.findings import Code, Finding, kvcalib_command

from .launch import AUTO_LENGTH, LENGTH_FLAGS, Launch
from .startup import LoadFailure

# Besides the usual two, which give `Decoder.context`.
_LENGTH_KEYS = (
    "max_seq_len",
    "max_seq_length",
    "max_sequence_length",
    "model_max_length",
    "seq_len",
    "seq_length",
)
_ALLOW_LONGER = {
    "vllm": "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    "sglang": "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN",
}
_REFIT = "Or fit the source model again, for a longer context."


def default_length(checkpoint: Checkpoint, engine: str) -> float:
    """The most tokens that an engine may allow when no flag says; infinite if that is not known.

    Engines and their releases differ in which key they read and when they apply RoPE's factor, so
    this is the longest reading (vLLM's config/model.py; SGLang's get_context_length).
    """
    return _longest(checkpoint, engine, ignored=("llama3",))


def engine_limit(checkpoint: Checkpoint, engine: str) -> float:
    """The modelled release refuses to serve more. It takes some factors to be in the context."""
    if engine == "vllm":
        ignored = ("llama3", "su", "longrope", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
        return _longest(checkpoint, engine, ignored)
    ropes = _ropes(text_config(checkpoint.config)) if engine == "sglang" else ()
    own = [_kind(rope) for rope in ropes if "original_max_position_embeddings" in rope]
    return _longest(checkpoint, engine, ("llama3", *own))


def check_limit(checkpoint: Checkpoint, engine: str, asked: int) -> Iterator[LoadFailure]:
    limit = engine_limit(checkpoint, engine)
    if asked > limit and os.environ.get(_ALLOW_LONGER[engine], "").lower() not in ("1", "true"):
        reason = f"a length of {asked:,} is beyond the {limit:,.0f} that it reads from the config"
        fix = "Serve less. With YaRN, max_position_embeddings must hold the stretched length."
        yield LoadFailure(reason, fix)


def _longest(checkpoint: Checkpoint, engine: str, ignored: Collection[object]) -> float:
    """`ignored` are the kinds of RoPE whose factor is not applied."""
    decoder, config = checkpoint.decoder, text_config(checkpoint.config)
    lengths = [decoder.context, *map(config.get, _LENGTH_KEYS)]
    stated = max(filter(_is_positive, lengths), default=math.inf)
    if engine == "vllm" and "gemma3" in decoder.model_type:  # its context includes the factor
        return stated
    return max([stated, *(_stretched(stated, rope, ignored) for rope in _ropes(config))])


def longest_context(checkpoint: Checkpoint) -> float:
    """The most that any engine reads from the config."""
    return max(default_length(checkpoint, engine) for engine in LENGTH_FLAGS)


def served_length(checkpoint: Checkpoint, engines: Iterable[str], launch: Launch) -> int | None:
    """The most tokens that this launch allows in any of these engines, if that is known."""
    longest = max(
        capped(checkpoint, engine, launch).fixed_length or default_length(checkpoint, engine)
        for engine in engines
    )
    return int(longest) if longest < math.inf else None


def capped(checkpoint: Checkpoint, engine: str, launch: Launch) -> Launch:
    """kvcalib's own command stays within the fit. A user's launch line is left as it is."""
    fitted, context = checkpoint.decoder.fitted_context, checkpoint.decoder.context
    if not fitted or launch.line or launch.max_length:
        return launch
    if default_length(checkpoint, engine) <= fitted:
        return launch
    return replace(launch, max_length=min(fitted, context or fitted))


def audit_length(checkpoint: Checkpoint, engine: str, launch: Launch) -> Iterator[Finding]:
    # --context does not reach the user's own command. A live server's length is checked apart.
    if launch.max_length and launch.line and not (launch.line.max_length or launch.checked_live):
        yield from _audit_uncapped_line(checkpoint, engine, launch.max_length)
        launch = replace(launch, max_length=None)
    if (fitted := checkpoint.decoder.fitted_context) is not None:
        yield from _audit_fit(checkpoint, engine, launch, fitted)


def _audit_uncapped_line(checkpoint: Checkpoint, engine: str, context: int) -> Iterator[Finding]:
    if (served := engine_limit(checkpoint, engine)) > context:
        amount = f"{served:,.0f} tokens" if served < math.inf else "any length"
        message = f"The launch line allows {amount}, and --context stops the check at {context:,}."
        fix = f"Put `{LENGTH_FLAGS[engine]} {context}` on the launch line."
        yield Code.LENGTH_UNTESTED.finding(message, fix, engine)


def _audit_fit(
    checkpoint: Checkpoint, engine: str, launch: Launch, fitted: int
) -> Iterator[Finding]:
    flag, given = LENGTH_FLAGS[engine], launch.max_length
    allowed = given if given and given != AUTO_LENGTH else default_length(checkpoint, engine)
    if allowed > fitted:
        amount = f"up to {allowed:,.0f} tokens" if allowed < math.inf else "any length"
        cause = "" if allowed == given else f", since {flag} does not cap it"
        chosen = "" if engine == "vllm" else f"--engine {engine}"
        cap = min(fitted, checkpoint.decoder.context or fitted)
        fix = f"Cap the launch line, as in {kvcalib_command('verify', chosen, '--', flag, cap)}."
        yield _beyond(fitted, f"This launch allows {amount}{cause}", fix, engine)
    if launch.tested_length and launch.tested_length > fitted:
        fix = f"Run {kvcalib_command('verify', '--max-length', fitted)}."
        yield _beyond(fitted, f"--max-length asks for {launch.tested_length:,} tokens", fix, engine)


def check_served_length(
    decoder: Decoder, max_model_len: int | None, engine: str | None = None
) -> list[Finding]:
    """Judge the length that a live server publishes. None, for a server that does not, is no fault.

    `engine` is None where the server does not show which it is.
    """
    fitted = decoder.fitted_context
    if not fitted or not max_model_len or max_model_len <= fitted:
        return []
    limit = f"{LENGTH_FLAGS[engine]} {fitted}" if engine else f"a limit of {fitted:,} tokens"
    fix = f"Start the server again with {limit}."
    return [_beyond(fitted, f"The server allows up to {max_model_len:,} tokens", fix, engine)]


def _beyond(fitted: int, excess: str, fix: str, engine: str | None) -> Finding:
    message = f"{excess}. Q and K were fitted for {fitted:,}, and that edit does harm beyond them."
    return Code.BEYOND_FITTED_CONTEXT.finding(message, f"{fix} {_REFIT}", engine)


def _ropes(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """RoPE's settings, under the old key and the new, for all layers or for each type of layer."""
    for rope in map(config.get, ("rope_scaling", "rope_parameters")):
        if isinstance(rope, dict):
            yield rope
            yield from (inner for inner in rope.values() if isinstance(inner, dict))


def _kind(rope: Mapping[str, Any]) -> object:
    return rope.get("rope_type", rope.get("type"))


def _stretched(stated: float, rope: Mapping[str, Any], ignored: Collection[object]) -> float:
    kind, factor = _kind(rope), rope.get("factor")
    if kind in ignored or not _is_positive(factor):
        return stated
    original = rope.get("original_max_position_embeddings")
    # A linear or dynamic factor multiplies the stated context even beside an original one.
    if _is_positive(original) and kind not in ("linear", "dynamic"):
        return original * factor
    return stated * factor


def _is_positive(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and 0 < value < 2**63
