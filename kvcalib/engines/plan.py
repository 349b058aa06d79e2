"""Choose tensor names and config by asking the engine models that `verify` uses."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from ..checkpoint import edit
from ..checkpoint.contents import Checkpoint
from ..checkpoint.formats import compressed_tensors, format_of, quant_method
from ..checkpoint.names import KINDS, Kind, Spelling
from ..checkpoint.shards import Tensor, new_scale
from ..errors import UnsupportedError
from ..report.findings import Finding
from ..scales import LayerScales
from . import judge, parse_engines
from .prediction import Launch


def place_scales(
    checkpoint: Checkpoint, scales: Sequence[LayerScales], engines: Sequence[str]
) -> tuple[Checkpoint, list[Finding]]:
    """The first way of storing `scales` that satisfies every engine, and any caveats of that way.

    Raises UnsupportedError, with the engines' objections, if there is none.
    """
    objections: list[Finding] = []
    for candidate in _candidates(checkpoint, scales):
        for engine, _ in parse_engines(engines):
            candidate = edit.with_documents(candidate, engine.side_files(candidate, scales))
        judgement = judge(candidate, engines, Launch())
        errors = [finding for finding in judgement.findings if finding.severity == "error"]
        if not errors:
            return candidate, []
        objections = objections or errors
    raise UnsupportedError(
        f"No way of storing scales in {checkpoint.name} satisfies {' and '.join(engines)}: "
        f"{objections[0].message}",
        objections[0].fix,
    )


def check_placeable(checkpoint: Checkpoint, engines: Sequence[str]) -> None:
    """Fail now, on made-up scales, if real ones could not be placed after the model has run."""
    layers = checkpoint.decoder.attention
    place_scales(checkpoint, [LayerScales(i, (0.5,), (0.25,), (0.125,)) for i in layers], engines)


def _candidates(checkpoint: Checkpoint, scales: Sequence[LayerScales]) -> Iterator[Checkpoint]:
    own = format_of(checkpoint) if quant_method(checkpoint) else compressed_tensors.FORMAT
    if own is None:
        return
    declared = own.declare(checkpoint, len(scales[0].k_scale) > 1)
    for kinds in (KINDS, KINDS[1:]):
        for count in (1, 2):
            for spellings in combinations(own.spellings, count):
                tensors = _tensors(checkpoint, scales, kinds, spellings)
                yield edit.with_scale_tensors(declared, tensors)


def _tensors(
    checkpoint: Checkpoint,
    scales: Sequence[LayerScales],
    kinds: Sequence[Kind],
    spellings: Sequence[Spelling],
) -> list[Tensor]:
    modules = checkpoint.decoder.attention
    named = {
        f"{modules[layer.layer]}.{spelling[kind]}": layer.of(kind)
        for layer in scales
        for spelling in spellings
        for kind in kinds
    }
    return [new_scale(name, values) for name, values in named.items()]
