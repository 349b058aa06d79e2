"""Score the server's tokens with the unquantised model, and with our own fp8 path beside it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvcalib.cache_format import CacheDtype
from kvcalib.evaluation.cache import Fp8Cache
from kvcalib.findings import Code, Finding
from kvcalib.results import Result, ServerGap
from kvcalib.runtime.job import Job
from kvcalib.scales import LayerScales

from .ask import Answer

# docs/verify.md gives the measurements behind these.
OWN_GAP_FACTOR = 3.0
SLACK = 0.05  # a server's 16-bit logits and its own kernels differ from ours even without fp8
CEILING = 0.5  # no excuse where the checkpoint is so bad that our own path gives noise too


def check_answers(job: Job, result: Result, answers: Sequence[Answer]) -> Result:
    truth, own = job.within_memory(_logprobs, _own_cache(job, result), answers)
    served = torch.tensor([p for answer in answers for p in answer.completion.logprobs])
    kinds = np.array([answer.kind for answer in answers for _ in answer.completion.logprobs])
    gaps = []
    for kind in dict.fromkeys(answer.kind for answer in answers):
        mine = torch.from_numpy(kinds == kind)
        gap, own_gap = ((x - truth)[mine].abs().mean().item() for x in (served, own))
        # A few dozen tokens can give a small own gap by luck, so the mean of all is its floor.
        usual = max(own_gap, (own - truth).abs().mean().item())
        longest = max(len(answer.prompt) for answer in answers if answer.kind == kind)
        limit = min(CEILING, OWN_GAP_FACTOR * usual + SLACK)
        gaps.append(ServerGap(kind, longest, int(mine.sum()), gap, own_gap, limit))
    return replace(result, server=tuple(gaps)).adding(_findings(gaps))


def _findings(gaps: Sequence[ServerGap]) -> list[Finding]:
    fix = "Check that it serves this checkpoint; then try another backend, or a 16-bit cache."
    failures = [
        Code.SERVER_MISMATCH.finding(
            f"After {gap.prompts} prompts, the server's log-probabilities are {gap.gap:.3g} nats "
            f"from the model's. Our own fp8 path is {gap.own_gap:.3g} away; the limit is "
            f"{gap.limit:.3g}.",
            fix,
        )
        for gap in gaps
        if not gap.gap <= gap.limit
    ]
    message = "The server's answers are sound. That does not show that its cache is fp8."
    return failures or [Code.SERVER_SOUND.finding(message, "")]


def _own_cache(job: Job, result: Result) -> Fp8Cache:
    """The predicted launch if it gives a working fp8 cache, else e4m3 at scale 1.0."""
    if prediction := next(iter(result.measurable.values()), None):
        return Fp8Cache.of(prediction, "prefill")
    layers = tuple(map(LayerScales, job.checkpoint.decoder.attention))
    return Fp8Cache(CacheDtype.FP8_E4M3, layers, "prefill", fp8_query=True)


def _logprobs(job: Job, cache: Fp8Cache, answers: Sequence[Answer]) -> tuple[Tensor, Tensor]:
    """Teacher-forced, for every generated token in order: unquantised, and through `cache`."""
    rows = [np.append(a.prompt, a.completion.token_ids).astype(np.int32) for a in answers]
    following = torch.nn.utils.rnn.pad_sequence([torch.tensor(row[1:]) for row in rows], True)
    scores = {stream: torch.full(following.shape, torch.nan) for stream in (None, cache)}
    batches = job.batches([row[:-1] for row in rows])
    with job.forward(batches, list(scores), stage="Scoring the server", logits=True) as forward:
        for layer in forward.layers():
            for step in layer.steps():
                step.advance(None)
                step.advance(cache, cache.run)
        for logits in forward.logits():
            place = (logits.rows, logits.positions)
            for name, values in logits.streams.items():
                chosen = following[place].to(values.device, torch.long)[:, None]
                scores[name][place] = values.float().log_softmax(-1).gather(1, chosen)[:, 0].cpu()
    spans = [slice(len(a.prompt) - 1, len(row) - 1) for a, row in zip(answers, rows, strict=True)]
    truth, own = (torch.cat([s[n, span] for n, span in enumerate(spans)]) for s in scores.values())
    return truth, own
