"""What the compressed-tensors library accepts in a config group, for engines that parse with it.

The rules are those of quantization/quant_args.py: QuantizationArgs, in 0.18.0 and 0.20.1.
"""

import re
from typing import Any

from kvcalib.checkpoint.contents import Json
from kvcalib.findings import CORRECT

from .startup import LoadFailure, json_object

# Formats whose groups describe the rounding of inputs too.
ACTIVATION_FORMATS = ("naive-quantized", "int-quantized", "float-quantized", "nvfp4-pack-quantized")
_KEYS = frozenset(
    """num_bits type symmetric group_size strategy block_structure dynamic actorder scale_dtype
    zp_dtype observer observer_kwargs""".split()  # noqa: SIM905
)
_GROUPED = ("group", "tensor_group")
_STRATEGIES = ("tensor", "channel", "block", "token", "attn_head", *_GROUPED)


def matches(entry: str, name: str) -> bool:
    """An entry of `targets` or `ignore` is a name, or a pattern after `re:`."""
    return bool(re.match(entry[3:], name)) if entry.startswith("re:") else entry == name


def patterns(value: Any, what: str) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise LoadFailure(f"{what} must be a list of names", CORRECT)
    for name in value:
        try:
            matches(name, "")
        except (re.error, OverflowError, RecursionError) as error:
            raise LoadFailure(f"{what} holds a broken pattern, {name!r}", CORRECT) from error
    return tuple(value)


def check_scheme(value: Any, what: str, *, takes_group_order: bool) -> None:
    """`takes_group_order`: the library predates the removal of `actorder: group`."""
    scheme = json_object(value, what)
    if _orders_by_group(scheme) and not takes_group_order:
        raise LoadFailure(
            f"its compressed-tensors no longer takes actorder {scheme['actorder']!r} in {what}",
            "Quantise the weights again with `actorder: weight`, or serve with SGLang.",
        )
    if fault := _fault(scheme):
        raise LoadFailure(f"{what} {fault}", CORRECT)


def _orders_by_group(scheme: Json) -> bool:
    return _lowered(scheme.get("actorder")) in (True, "group", "dynamic")


def _fault(scheme: Json) -> str | None:
    if unknown := sorted(scheme.keys() - _KEYS):
        return f"has a key that compressed-tensors does not know, {unknown[0]!r:.80}"
    size, dynamic = scheme.get("group_size"), _lowered(scheme.get("dynamic", False))
    if type(scheme.get("num_bits", 8)) is not int or not isinstance(size, int | None):
        return "needs whole numbers for num_bits and group_size"
    implied = "tensor" if size is None else "group" if size > 0 else "channel"
    strategy = _lowered(scheme.get("strategy") or implied)
    choices = {
        "type": (_lowered(scheme.get("type", "int")), ("int", "float")),
        "strategy": (strategy, _STRATEGIES),
        "dynamic": (dynamic, (True, False, "local")),
        "actorder": (
            _lowered(scheme.get("actorder")),
            (None, True, False, "weight", "static", "group", "dynamic"),
        ),
    }
    for key, (found, known) in choices.items():
        if found not in known:
            return f"has an unknown {key}, {found!r:.80}"
    needs = {
        "group_size": (strategy in _GROUPED) == ((size or 0) > 0) and (size or 0) >= -1,
        "block_structure": (strategy == "block") == (scheme.get("block_structure") is not None),
        "dynamic": strategy in ("token", "tensor", *_GROUPED) if dynamic else strategy != "token",
        "actorder": strategy in _GROUPED or not _orders_by_group(scheme),
    }
    needs["dynamic"] &= dynamic != "local" or strategy == "tensor_group"
    unmet = next((key for key, met in needs.items() if not met), None)
    return unmet and f"has strategy {strategy}, which its {unmet} does not suit"


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
