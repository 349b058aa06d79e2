"""A launch's KL from the same engine with a 16-bit cache: on the text, and as it generates."""

import numpy as np
import torch

from kvcalib.data.held_out import HeldOut
from kvcalib.evaluation.divergence import estimated_kl
from kvcalib.evaluation.figures import Parts, Tokens
from kvcalib.evaluation.generations import KIND, Generations, plan_generations
from kvcalib.options import CheckOptions
from kvcalib.results import Observation, ObservedLayer

from .ask import Reply


def observe(ours: Reply, reference: Reply, text: HeldOut, options: CheckOptions) -> Observation:
    """The two are kept apart, so that neither dilutes the other, and `kl` is that of the text."""
    parts, max_kl = _on_text(ours, reference, text), options.max_kl
    generations = _on_generations(ours, reference, plan_generations(text, options.seed))
    together = generations[0]
    _, kl, kl_decode = parts.figures()
    perplexity, reference_perplexity = (
        float(torch.from_numpy(-each.scores["following"]).double().mean().exp())
        for each in (ours, reference)
    )
    limits = [each.lowest_limit() for each in (parts, *generations)]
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
        kinds=parts.kinds() + together.kinds(),
        bad_positions=parts.bad_bands(max_kl),
        bad_kinds=parts.bad_kinds(max_kl) + together.bad_kinds(max_kl),
        bad_generations=next(filter(None, (each.bad_bands(max_kl) for each in generations)), ()),
        perplexity=perplexity,
        reference_perplexity=reference_perplexity,
        max_perplexity=parts.tokens.max_perplexity(),
        max_kl=max_kl,
        passing_max_kl=max(filter(None, limits)) if all(limits) else None,
    )


def _on_text(ours: Reply, reference: Reply, text: HeldOut) -> Parts:
    tokens = Tokens(text)
    truth = torch.from_numpy(reference.scores["prefill"])
    prefill = estimated_kl(truth, torch.from_numpy(ours.scores["prefill"]))
    steps = tokens.index_of(*torch.from_numpy(ours.decoded).unbind(1))
    decode, decoded = torch.zeros_like(prefill), torch.zeros_like(prefill, dtype=torch.bool)
    decode[steps] = estimated_kl(truth[steps], torch.from_numpy(ours.scores["decode"]))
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
