"""A launch's KL from the same engine with a 16-bit cache: on the text, and as it generates."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from kvcalib.data.held_out import HeldOut
from kvcalib.engines.lora import Adapter
from kvcalib.evaluation.divergence import estimated_kl
from kvcalib.evaluation.figures import Parts, Tokens
from kvcalib.evaluation.generations import KIND, Generations, plan_generations
from kvcalib.options import CheckOptions
from kvcalib.results import KindQuality, Observation, ObservedLayer

from .ask import Reply


def observe(
    ours: Reply, reference: Reply, text: HeldOut, options: CheckOptions, adapters: Sequence[Adapter]
) -> Observation:
    """Each part is kept apart, so that none dilutes another, and `kl` is that of the text."""
    parts, max_kl = _on_text(ours, reference, text), options.max_kl
    adapted = [
        (f"the adapter {adapter.name}", _on_text(ours, reference, text, f"{number}/"))
        for number, adapter in enumerate(adapters)
    ]
    generations = _on_generations(ours, reference, plan_generations(text, options.seed))
    together = generations[0]
    _, kl, kl_decode = parts.figures()
    perplexity, reference_perplexity = (
        float(torch.from_numpy(-each.scores["following"]).double().mean().exp())
        for each in (ours, reference)
    )
    limits = [each.lowest_limit() for each in (parts, *generations, *(p for _, p in adapted))]
    adapter_kinds = tuple(KindQuality(name, *own.figures()) for name, own in adapted)
    bad_adapters = tuple(bad for each in adapted for bad in _bad_parts(*each, max_kl))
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
        decode_steps=len(ours.decoded),
        generated_tokens=ours.scores["generated"].size,
        longest_position=text.longest,
        kl=kl,
        kl_decode=kl_decode,
        kl_interval=parts.interval(),
        positions=parts.bands(),
        kinds=parts.kinds() + adapter_kinds + together.kinds(),
        bad_positions=parts.bad_bands(max_kl),
        bad_kinds=parts.bad_kinds(max_kl) + bad_adapters + together.bad_kinds(max_kl),
        bad_generations=next(filter(None, (each.bad_bands(max_kl) for each in generations)), ()),
        perplexity=perplexity,
        reference_perplexity=reference_perplexity,
        max_perplexity=parts.tokens.max_perplexity(),
        max_kl=max_kl,
        passing_max_kl=max(filter(None, limits)) if all(limits) else None,
        acceptance=_acceptance(ours),
        acceptance_16bit=_acceptance(reference),
    )


def _acceptance(reply: Reply) -> float | None:
    drafted, accepted = reply.scores.get("speculated", (0, 0))
    return float(accepted / drafted) if drafted else None


def _bad_parts(name: str, parts: Parts, limit: float) -> list[KindQuality]:
    """An adapter is held to the model's own limits: on the whole text, and then on each part."""
    whole = KindQuality(name, *parts.figures())
    if not (whole.kl <= limit and whole.kl_decode <= limit):
        return [whole]
    bands = (
        KindQuality(f"positions {b.start:,} to {b.end - 1:,}", b.tokens, b.kl, b.kl_decode)
        for b in parts.bad_bands(limit)
    )
    bad = (*parts.bad_kinds(limit), *bands)
    return [replace(part, kind=f"{part.kind} with {name}") for part in bad]


def _on_text(ours: Reply, reference: Reply, text: HeldOut, adapter: str = "") -> Parts:
    tokens = Tokens(text)
    truth = torch.from_numpy(reference.scores[f"{adapter}prefill"])
    prefill = estimated_kl(truth, torch.from_numpy(ours.scores[f"{adapter}prefill"]))
    steps = tokens.index_of(*torch.from_numpy(ours.decoded).unbind(1))
    decode, decoded = torch.zeros_like(prefill), torch.zeros_like(prefill, dtype=torch.bool)
    decode[steps] = estimated_kl(truth[steps], torch.from_numpy(ours.scores[f"{adapter}decode"]))
    decoded[steps] = True
    return Parts(tokens, [(prefill, torch.ones_like(decoded)), (decode, decoded)])


def _on_generations(ours: Reply, reference: Reply, plan: Generations) -> list[Parts]:
    """All sequences together, and then each alone. In prefill, the launch reads them back."""
    rows = tuple(ours.scores["generated"])
    answers = HeldOut(
        rows,
        KIND,
        positions=tuple(
            len(p) - 1 + np.arange(plan.new_tokens, dtype=np.int32) for p in plan.prompts
        ),
        spans=(((0, plan.new_tokens, KIND),),) * len(rows),
    )
    truth = torch.from_numpy(reference.scores["reread"]).flatten(0, 1)
    kls = [
        estimated_kl(truth, torch.from_numpy(ours.scores[phase]).flatten(0, 1))
        for phase in ("reread", "generating")
    ]
    tokens = Tokens(answers)
    counted = [tokens.rows >= 0, *(tokens.rows == row for row in range(len(rows)))]
    return [Parts(tokens, [(kl, inside) for kl in kls]) for inside in counted]
