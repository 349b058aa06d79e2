"""`--run`: start the user's own vLLM, read what it loaded, and score held-out text through it."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from kvcalib.data.held_out import HeldOut
from kvcalib.engines.vllm.observed import as_failed, as_seen
from kvcalib.evaluation.divergence import estimated_kl
from kvcalib.evaluation.figures import Parts, Tokens
from kvcalib.evaluation.inputs import CheckInput
from kvcalib.evaluation.launches import CheckedLaunch, predict
from kvcalib.findings import Code
from kvcalib.options import CompareOptions
from kvcalib.prediction import Prediction
from kvcalib.results import Observation, ObservedLayer

from .ask import Reply, ask_launch, ask_reference, engine_text, time_launch
from .running import EngineFailure


def score(given: CheckInput, launches: Sequence[CheckedLaunch]) -> list[CheckedLaunch]:
    """The engine has the last word on what it can serve, so each launch is started.

    The 16-bit reference is started once, when the first launch has shown the model's dtype.
    """
    scored, truth = [], None
    for each in launches:
        command = each.prediction.command
        try:
            ours = ask_launch(given, command, clears_scales=each.is_unscaled_baseline)
            truth = truth or ask_reference(given, command, ours.seen)
            if isinstance(given.options, CompareOptions) and not each.is_unscaled_baseline:
                each = replace(each, speed=time_launch(given, command, truth.seen))
            scored.append(_with_replies(given, each, ours, truth))
        except EngineFailure as failure:
            finding = Code.ENGINE_FAILURE.finding(f"vLLM {failure}", failure.where, each.engine)
            failed = as_failed(each.prediction, finding, failure.version)
            scored.append(_corrected(given, each, failed))
    return scored


def _with_replies(
    given: CheckInput, launch: CheckedLaunch, ours: Reply, truth: Reply
) -> CheckedLaunch:
    if not launch.is_unscaled_baseline:
        seen = as_seen(launch.prediction, launch.launch, given.checkpoint, ours.seen, truth.seen)
        launch = _corrected(given, launch, seen)
    if given.options.task:
        mine, theirs = (given.tasks.questions.replies_in(each.scores) for each in (ours, truth))
        launch = replace(launch, tasks=given.tasks.results(mine, theirs, launch.prediction))
    observation = _observation(ours, truth, engine_text(given), given.options.max_kl)
    return replace(launch, observation=observation, served_length=ours.seen.max_length)


def _corrected(given: CheckInput, launch: CheckedLaunch, observed: Prediction) -> CheckedLaunch:
    """The static check again, on what the engine showed."""
    (again,) = predict(given, launch.launch, observed)
    return replace(launch, prediction=again.prediction, findings=again.findings)


def _observation(ours: Reply, reference: Reply, text: HeldOut, max_kl: float) -> Observation:
    tokens = Tokens(text)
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
