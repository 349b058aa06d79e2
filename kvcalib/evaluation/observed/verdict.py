"""Sum up what the engine's cache cost, and judge that as the measured check would."""

from collections.abc import Iterator

import torch

from kvcalib.data.held_out import HeldOut
from kvcalib.evaluation.gates.kl import bad_parts, both_phases
from kvcalib.evaluation.parts import Parts
from kvcalib.evaluation.scores import Scores
from kvcalib.findings import Code, Finding
from kvcalib.results import Observation, ObservedLayer, Quality

from .ask import Reply
from .divergence import estimated_kl

# The engine may lose this many times what our own path does, plus its 16-bit arithmetic's noise.
_MORE, _NOISE = 1.5, 0.005
_OTHER_BACKEND = "Try another `--backend`, or another release."


def observation_of(ours: Reply, reference: Reply, text: HeldOut, max_kl: float) -> Observation:
    tokens = Scores(text, {})
    truth = torch.from_numpy(reference.scores["prefill"])
    prefill = estimated_kl(truth, torch.from_numpy(ours.scores["prefill"]))
    steps = tokens.index_of(*torch.from_numpy(ours.decoded).unbind(1))
    decode, decoded = torch.zeros_like(prefill), torch.zeros_like(prefill, dtype=torch.bool)
    decode[steps] = estimated_kl(truth[steps], torch.from_numpy(ours.scores["decode"]))
    decoded[steps] = True
    parts = Parts(tokens, [(prefill, torch.ones_like(decoded)), (decode, decoded)])
    _, kl, kl_decode = parts.figures()
    perplexity, reference_perplexity = (
        float(torch.from_numpy(-each["following"]).mean().exp())
        for each in (ours.scores, reference.scores)
    )
    return Observation(
        gpu=ours.seen.gpu,
        dtype=ours.seen.dtype,
        layers=tuple(
            ObservedLayer(layer.scales.layer, layer.backend, layer.cache.value)
            for layer in ours.seen.layers
        ),
        tokens=text.tokens,
        rows=len(text.rows),
        distinct_tokens=text.distinct_tokens,
        decode_steps=len(steps),
        longest_position=text.longest,
        kl=kl,
        kl_decode=kl_decode,
        kl_interval=parts.interval(),
        positions=parts.bands(),
        kinds=parts.kinds(),
        bad_positions=parts.bad_bands(max_kl),
        bad_kinds=parts.bad_kinds(max_kl),
        perplexity=perplexity,
        reference_perplexity=reference_perplexity,
        max_perplexity=tokens.max_perplexity(),
        max_kl=max_kl,
        passing_max_kl=parts.lowest_limit(),
    )


def judge_observation(seen: Observation, own: Quality | None) -> Iterator[Finding]:
    """`own` is the measured check of the same scales on the same text, if it could be made."""
    loses_more = own is not None and not (
        seen.kl <= _MORE * own.kl + _NOISE and seen.kl_decode <= _MORE * own.kl_decode + _NOISE
    )
    fix = "A 16-bit cache loses nothing."
    if loses_more:
        fix = f"This cache loses far less on kvcalib's own path. {_OTHER_BACKEND}"
    elif seen.passing_max_kl:
        fix += f" To accept this loss, add `--max-kl {seen.passing_max_kl:g}`."
    faults = [f"{where}, {figure}" for where, figure in _over_limit(seen)]
    for fault in faults:
        message = f"{fault} nats a token in vLLM itself, above the limit of {seen.max_kl:g}."
        yield Code.ENGINE_KL.finding(message, fix, "vllm")
    if own and loses_more and not faults:
        message = (
            f"vLLM's KL is {seen.kl:.3g} in prefill and {seen.kl_decode:.3g} in decode, where "
            f"kvcalib's own path gives {own.kl:.3g} and {own.kl_decode:.3g}."
        )
        fix = f"Give `--dtype {seen.dtype}` to compare in the engine's precision. {_OTHER_BACKEND}"
        yield Code.ENGINE_LOSES_MORE.finding(message, fix, "vllm")
    if seen.is_nonsense:
        message = (
            f"Even with a 16-bit cache, vLLM's perplexity is {seen.reference_perplexity:,.0f}, "
            f"above the {seen.max_perplexity:,.0f} that any model of this text stays under."
        )
        sound = own is not None and not own.is_nonsense
        fix = _OTHER_BACKEND if sound else "Check the weights and the tokenizer."
        yield Code.NONSENSE_MODEL.finding(message, fix, "vllm", severity="error" if sound else None)


def _over_limit(seen: Observation) -> list[tuple[str, str]]:
    """The whole text in either phase or, if that passes, its parts."""
    phases = {"In prefill": seen.kl, "In decode": seen.kl_decode}
    whole = [(name, f"the KL is {kl:.3g}") for name, kl in phases.items() if not kl <= seen.max_kl]
    return whole or [(where, both_phases(part)) for _, where, part in bad_parts(seen)]
