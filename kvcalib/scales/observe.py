"""Run the calibration rows through the unquantised model, and see what each layer would cache."""

from torch import Tensor

from ..data.rows import Rows
from ..job import Job
from ..model.attention import Attention
from ..model.runner import LayerDone
from ..tally import Tally, combine
from .amax import LayerRange


def observe_ranges(job: Job, rows: Rows) -> list[LayerRange]:
    layers = job.runner.checkpoint.decoder.attention

    def work(batch_tokens: int) -> Tally:
        tally = Tally()

        def attend(attention: Attention) -> Tensor:
            tally.note_ranges(attention)
            if attention.layer == max(layers):
                raise LayerDone
            return attention.unquantised()

        job.runner.run(
            job.ranks.share(rows.rows),
            {"unquantised": attend},
            batch_tokens=batch_tokens,
            stage="Calibrating",
            progress=job.progress,
            after_layer=tally.check_finite,
        )
        return tally.on_host()

    job.announce("Calibrating", rows, passes=1)
    totals = combine(job.on_every_rank(work))
    return [LayerRange(layer, *totals["amax", layer].tolist()) for layer in layers]
