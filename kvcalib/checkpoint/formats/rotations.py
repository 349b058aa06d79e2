"""Rotations, as in SpinQuant and QuIP, which spread outliers before weights are quantised.

A rotation is either folded into the weights, or applied to activations at inference.
"""

import re
from collections.abc import Iterator

from kvcalib.checkpoint import names
from kvcalib.checkpoint.contents import Checkpoint, Json

from .base import quantization_config

# compressed_tensors 0.20, transform/transform_args.py: TransformLocation.
_FOLDED = ("weight_input", "weight_output")
_BEFORE_ATTENTION = (names.Q, names.K, names.V, names.LATENT_DOWN, *names.FUSED_QKV)


def rotates_at_inference(checkpoint: Checkpoint) -> bool:
    steps = (step for scheme in _schemes(checkpoint) for step in _objects(scheme.get("apply")))
    return any(step.get("location") not in _FOLDED for step in steps) or any(
        rotation.get("online_r1_rotation") or _may_use(rotation, "r3", "r4")
        for rotation in _quark_rotations(checkpoint)
    )


def cache_rotations(checkpoint: Checkpoint) -> list[Json]:
    """Those that change Q, K or V, so that the unrotated model's scales do not suit them."""
    attention = checkpoint.decoder.attention.values()
    modules = [f"{module}.{name}" for module in attention for name in _BEFORE_ATTENTION]

    def changes(scheme: Json) -> bool:
        steps = _objects(scheme.get("apply"))
        # Rotating the rows of a weight, and then its outputs back, changes nothing.
        rows, outputs = (
            {m for s in steps if s.get("location") == at for m in modules if _targets(s, m)}
            for at in ("weight_output", "output")
        )
        return rows != outputs or any(s.get("location") in ("q_attn", "k_cache") for s in steps)

    quark = [r for r in _quark_rotations(checkpoint) if _may_use(r, "r2", "r3")]
    return [*filter(changes, _schemes(checkpoint)), *quark]


def _schemes(checkpoint: Checkpoint) -> Iterator[Json]:
    for config in _objects((quantization_config(checkpoint.config) or {}).get("transform_config")):
        for groups in _objects(config.get("config_groups")):
            yield from _objects(list(groups.values()))


def _quark_rotations(checkpoint: Checkpoint) -> list[Json]:
    algorithms = _objects((quantization_config(checkpoint.config) or {}).get("algo_config"))
    return [each for each in algorithms if each.get("name") in ("rotation", "quarot")]


def _may_use(rotation: Json, *parts: str) -> bool:
    """Unless Quark's config turns each off. Under its older name, quarot, it has other keys."""
    return any(rotation.get(part) is not False for part in parts)


def _targets(step: Json, module: str) -> bool:
    """A target is a class, a name, or a pattern after `re:`. A broken one may mean anything."""
    targets = step.get("targets")
    try:
        return any(
            re.match(target[3:], module) if target[:3] == "re:" else target in ("Linear", module)
            for target in map(str, targets if isinstance(targets, list) else [targets])
        )
    except re.error:
        return True


def _objects(value: object) -> list[Json]:
    """Configs hold one object or a list of them."""
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is dict]
