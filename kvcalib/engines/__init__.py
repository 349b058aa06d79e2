"""What an engine's release does with a checkpoint, predicted without starting it.

`static_check` is the way in. `layout` asks the same models which names and config to write.
"""

from collections.abc import Sequence
from dataclasses import replace

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.prediction import Prediction

from .capacity import capacity_of
from .draft import audit_draft
from .judgement import Judgement, engine_specs, predict_all
from .launch import Launch
from .lora import audit_adapters
from .remedies import with_working_fixes
from .rollback import rollback_of

__all__ = ["Judgement", "engine_specs", "static_check"]


def static_check(
    checkpoint: Checkpoint,
    engines: Sequence[str],
    launch: Launch,
    observed: Prediction | None = None,
) -> Judgement:
    """Predict each engine's launch, and list everything wrong with it and what to do.

    What was `observed` of a lone engine takes the prediction's place.
    """
    judgement = predict_all(checkpoint, engines, launch, observed)
    predictions = {
        name: replace(
            p,
            capacity=p.capacity or capacity_of(checkpoint, p, launch),
            rollback=rollback_of(checkpoint, p, launch),
        )
        for name, p in judgement.predictions.items()
    }
    findings = [*judgement.findings]
    for p in predictions.values():  # these open other models' files
        findings += [*audit_adapters(checkpoint, p), *audit_draft(checkpoint, p, launch)]
    judgement = Judgement(predictions, tuple(findings))
    return replace(judgement, findings=with_working_fixes(judgement, checkpoint, engines, launch))
