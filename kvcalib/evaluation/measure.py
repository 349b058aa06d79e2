"""Run held-out text as each engine would, and sum up what its cache cost."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from kvcalib.attention import kernel_for
from kvcalib.data.held_out import HeldOut, reaching
from kvcalib.options import MAX_KL
from kvcalib.prediction import Prediction
from kvcalib.results import Quality
from kvcalib.runtime.job import Job

from .cache import PhaseCaches, QuantisedCache
from .layers import layer_quality
from .parts import Parts
from .scores import UNQUANTISED, Scores, mean
from .streams import LayerSums, Streams, run_streams


@dataclass(frozen=True)
class Trial:
    """What a checkpoint is tried on, and held to. Without a `reference`, it is its own.

    With `unscaled_reference`, the gain is over that model at scale 1.0, not over this one.
    """

    job: Job
    text: HeldOut
    max_kl: float = MAX_KL
    reference: Job | None = None
    unscaled_reference: bool = False

    @staticmethod
    def of(job: Job, text: HeldOut, max_kl: float, reference: Job | None) -> "Trial":
        """Against its source, a fit is tried as far as it claims to hold."""
        fitted = job.checkpoint.decoder.fitted_context
        return Trial(
            job, reaching(text, fitted) if fitted and reference else text, max_kl, reference
        )

    def caching_as(self, prediction: Prediction) -> "Trial":
        return replace(self, job=replace(self.job, expands_latent=prediction.expands_latent))


def measure(trial: Trial, predictions: Mapping[str, Prediction]) -> dict[str, Quality]:
    """Engines share one pass, unless one caches an MLA model's latent and another its K and V."""
    qualities: dict[str, Quality] = {}
    for expands, one in {p.expands_latent: p for p in predictions.values()}.items():
        alike = {name: p for name, p in predictions.items() if p.expands_latent == expands}
        qualities |= _measure(trial.caching_as(one), alike)
    return {name: qualities[name] for name in predictions}


def _measure(trial: Trial, predictions: Mapping[str, Prediction]) -> dict[str, Quality]:
    model = "reference" if trial.unscaled_reference else "checkpoint"
    launches = {name: PhaseCaches.of(prediction, model) for name, prediction in predictions.items()}
    phases = [cache for launch in launches.values() for cache in launch.phases]
    caches = dict.fromkeys([*phases, *(launch.unscaled for launch in launches.values())])
    streams = Streams(
        [cache for cache in caches if cache.model == "checkpoint"],
        trial.reference,
        on_reference=[cache for cache in caches if cache.model == "reference"],
        rounding_probed={launch.coarsest for launch in launches.values()},
        path_probed=set(phases),
    )
    # The unquantised stream costs one more pass, and the probes about as much.
    passes = len(caches) + 2 + bool(trial.reference)
    trial.job.announce("Verifying", trial.text, trial.text.tokens * passes)
    scores, layers = run_streams(trial.job, trial.text, streams, "Verifying")
    return {name: _quality(trial, launch, scores, layers) for name, launch in launches.items()}


def score(trial: Trial, caches: Sequence[QuantisedCache]) -> Scores:
    """Each token's scores alone, for several ways of running the model."""
    streams = Streams(list(dict.fromkeys(caches)), trial.reference)
    return run_streams(trial.job, trial.text, streams, "Comparing")[0]


def _quality(
    trial: Trial, launch: PhaseCaches, scores: Scores, layers: Mapping[int, LayerSums]
) -> Quality:
    text, parts = trial.text, Parts.of(scores, launch)
    prefill, unscaled = scores[launch.prefill], scores[launch.unscaled]
    tokens, kl, kl_decode = parts.figures()
    kl_weights = mean(scores[UNQUANTISED].kl)
    on_reference = any(layers[scales.layer].on_reference for scales in launch.prefill.layers)
    fused = launch.prefill.dtype.is_fp8 and not on_reference
    return Quality(
        tokens=tokens,
        rows=len(text.rows),
        longest_position=text.reach,
        kl=kl,
        kl_decode=kl_decode,
        kl_unscaled=mean(unscaled.kl),
        kl_interval=parts.interval(),
        gain_interval=parts.interval(unscaled.kl - prefill.kl),
        top1_agreement=mean(prefill.agrees),
        kernel=kernel_for(trial.job.compute.device) if fused else "reference",
        layers=tuple(
            layer_quality(s.layer, layers[s.layer], launch) for s in launch.prefill.layers
        ),
        positions=parts.bands(),
        kinds=parts.kinds(),
        bad_positions=parts.bad_bands(trial.max_kl),
        bad_kinds=parts.bad_kinds(trial.max_kl),
        distinct_tokens=text.distinct_tokens,
        perplexity=_perplexity(scores, launch.prefill),
        perplexity_16bit=_perplexity(scores, UNQUANTISED),
        reference_perplexity=_perplexity(scores, scores.truth),
        max_perplexity=scores.max_perplexity(),
        kl_weights=kl_weights if trial.reference else None,
        kl_cache=mean(prefill.own_kl) if trial.reference else None,
        max_kl=trial.max_kl,
        passing_max_kl=parts.lowest_limit(at_least=kl_weights),
        longest_row=text.longest,
        unscaled_reference=trial.unscaled_reference,
    )


def _perplexity(scores: Scores, stream: Hashable) -> float | None:
    losses = scores[stream].loss[scores.followed]
    return float(losses.mean().exp()) if len(losses) else None
