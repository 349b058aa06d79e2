"""The cache of the model that drafts for vLLM's speculative decoding.

The target checks each drafted token, so a bad cache here costs speed and never answers.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from kvcalib.checkpoint.contents import Checkpoint, open_checkpoint
from kvcalib.checkpoint.decoder import text_config
from kvcalib.errors import KvcalibError
from kvcalib.findings import Code, Finding, kvcalib_command
from kvcalib.options import GPUS
from kvcalib.prediction import Prediction
from kvcalib.serve_command import LineFlag

from . import vllm
from .audit import audit_checkpoint, audit_prediction
from .guesses import guess
from .launch import CORRECT_LINE, Launch, LaunchLine
from .target import target_gpu
from .vllm.launch import cache_dtype, model_dtype_of
from .vllm.release import NAME

# Those that give an EAGLE head their hidden states in every modelled release (SupportsEagle3).
_TAKE_A_HEAD = ("LlamaForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "GptOssForCausalLM")
_ONLY_SPEED = "That can lower the acceptance rate, and does not change the answers."
_IN_16_BITS = 'give it a 16-bit cache with `"kv_cache_dtype": "bfloat16"` in --speculative-config'


def audit_draft(checkpoint: Checkpoint, target: Prediction, launch: Launch) -> Iterator[Finding]:
    """For the `target` that was observed, the scales are those that its draft holds."""
    settings = target.command.settings_of("--speculative-config")
    if target.engine != NAME or not target.loads:
        return
    name, method = settings.get("model"), settings.get("method")
    if not isinstance(name, str) or "ngram" in (method, name):  # any draft is the model's own MTP
        stored = any(scale.module in checkpoint.decoder.draft for scale in checkpoint.scales)
        if stored and _holds_ones(target):
            yield _at_one(stored=True)
        return
    try:
        draft = open_checkpoint(name, settings.get("revision"))
        # With no method, vLLM goes by the draft's name.
        is_whole = method == "draft_model" if method else "eagle" not in name.lower()
        if is_whole:
            findings = list(_audit_model(checkpoint, draft, target, launch, settings))
        else:
            findings = list(_audit_head(checkpoint, draft, target, settings))
    except KvcalibError:
        findings = [_guess("whether the draft model loads, since it cannot read it here")]
        findings += [_at_one(stored=False)] if _holds_ones(target) else []
    yield from (f for f in findings if not (target.observed and f.severity == "doubt"))


def _audit_model(
    checkpoint: Checkpoint,
    draft: Checkpoint,
    target: Prediction,
    launch: Launch,
    settings: Mapping[str, Any],
) -> Iterator[Finding]:
    """A whole model, which vLLM loads as it does any other, in the target's dtype."""
    ours, theirs = draft.decoder.vocab_size, checkpoint.decoder.vocab_size
    if ours != theirs and not target.observed:
        message = f"vLLM stops: the draft has a vocabulary of {ours:,}, and the model {theirs:,}."
        yield Code.LOAD_FAILURE.finding(message, CORRECT_LINE, NAME)
        return
    dtype = LineFlag("--dtype", (model_dtype_of(checkpoint.decoder, target.command).value,))
    alone = Launch(
        version=target.version,
        kv_cache_dtype=str(settings.get("kv_cache_dtype") or target.kv_cache_dtype.value),
        backend=launch.backend,
        tp=1 if settings.get("draft_tensor_parallel_size") == 1 else launch.tp,
        trust_remote_code=launch.trust_remote_code,
        line=LaunchLine((dtype,), (), (), None),
        gpu=target.gpu if target.gpu in GPUS else target_gpu(launch.gpu).modelled,
    )
    own = _as_held(vllm.engine(target.version).predict(draft, alone), draft, target)
    errors = [finding for finding in own.findings if finding.severity == "error"]
    if causes := [f for f in errors if not own.loads or f.code == Code.BACKEND_UNSUPPORTED]:
        message = f"vLLM stops on the draft model. {causes[0].message}"
        yield Code.LOAD_FAILURE.finding(message, "Serve with another draft, or with none.", NAME)
        return
    if any(finding.code == Code.UNMODELLED_ARCHITECTURE for finding in own.findings):
        yield _guess("whether it can load the draft model")
    findings = [*audit_prediction(draft, own), *own.findings, *audit_checkpoint(draft)]
    faults = [finding for finding in findings if finding.severity in ("error", "warning")]
    if faults and own.layers and own.kv_cache_dtype.is_calibrated:
        message = f"In the draft model: {faults[0].message} {_ONLY_SPEED}"
        fix = f"Run {kvcalib_command('calibrate', on='DRAFT -o OUT')}, or {_IN_16_BITS}."
        yield Code.DRAFT_LAYER.finding(message, fix, NAME, severity="warning")


def _as_held(predicted: Prediction, draft: Checkpoint, target: Prediction) -> Prediction:
    if not target.observed:
        return predicted
    held = {scales.layer for scales in target.draft_layers}
    return replace(
        predicted,
        loads=True,
        layers=target.draft_layers,
        skip_layers=tuple(draft.decoder.attention.keys() - held),
        scale_route="tensors",
        findings=(),
    )


def _audit_head(
    checkpoint: Checkpoint, head: Checkpoint, target: Prediction, settings: Mapping[str, Any]
) -> Iterator[Finding]:
    """A few layers on the target's hidden states, such as EAGLE's. kvcalib cannot calibrate one."""
    config = head.config.get("transformer_layer_config") or head.config
    width = head.config.get("target_hidden_size") or config.get("hidden_size")
    fits = width == text_config(checkpoint.config).get("hidden_size")
    if not (fits and checkpoint.decoder.architecture in _TAKE_A_HEAD):
        yield _guess("whether this draft suits the model")
    names = (tensor.name for file in head.listed for tensor in head.shards[file])
    stored = any(name.endswith("k_scale") for name in names)
    cache = cache_dtype(str(settings.get("kv_cache_dtype") or "auto"), target.kv_cache_dtype)
    if _holds_ones(target) if target.observed else cache.is_calibrated and not stored:
        yield _at_one(stored)


def _holds_ones(target: Prediction) -> bool:
    return any({*scales.k_scale, *scales.v_scale} == {1.0} for scales in target.draft_layers)


def _at_one(stored: bool) -> Finding:
    why = "does not use the draft's scales, and" if stored else "has no scales for the draft, so it"
    message = f"vLLM {why} runs that cache at 1.0. {_ONLY_SPEED}"
    fix = f"`--run` measures the rate. If it falls, {_IN_16_BITS}."
    return Code.DRAFT_LAYER.finding(message, fix, NAME, severity="warning" if stored else "info")


def _guess(what: str) -> Finding:
    return guess(Code.UNMODELLED_FLAG, NAME, what)
