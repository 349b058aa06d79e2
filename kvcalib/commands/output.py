"""What `calibrate` writes: checked and planned before the model runs, and written after."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kvcalib.checkpoint import edit
from kvcalib.checkpoint.contents import Checkpoint, Json, open_checkpoint
from kvcalib.checkpoint.formats import quant_method
from kvcalib.checkpoint.record import alignments, new_record
from kvcalib.checkpoint.write import Destination, bytes_to_write, check_space, writing
from kvcalib.engines import judge
from kvcalib.engines.engine import Launch
from kvcalib.engines.layout import check_placeable, place_scales
from kvcalib.findings import Code, Finding
from kvcalib.results import Plan, Result
from kvcalib.runtime.job import Job

from .recipe import Recipe, check_tokens

if TYPE_CHECKING:
    from kvcalib.calibration.observe import Calibration
    from kvcalib.data.rows import Rows


@dataclass(frozen=True)
class Output:
    source: Checkpoint
    destination: Destination
    recipe: Recipe
    copy: bool

    def check_possible(self) -> None:
        """Fail now if the engines could not be satisfied, or the output would not fit."""
        alignments(self.source)  # a broken record would otherwise stop the write
        check_space(self._bytes_to_write(), self.destination)

    def check_editable(self, job: Job) -> None:
        if self.recipe.align:
            from kvcalib.calibration.align.rewrite import check_alignable

            check_alignable(job)

    def plan(self, job: Job, rows: "Rows") -> Result:
        """The engines' verdicts on made-up scales, which are left out, and the job's sizes."""
        preview, decoder = self._preview, self.source.decoder
        judgement = judge(
            replace(preview, name=self.destination.name), self.recipe.engine, Launch()
        )
        first, width = min(decoder.attention), decoder.hidden_size
        plan = Plan(
            format=quant_method(preview) or "none",
            tensor_names=tuple(s.tensor.name for s in preview.scales if s.layer == first),
            data=str(rows),
            rows=len(rows.rows),
            tokens=rows.tokens,
            device=str(job.runner.compute.device),
            dtype=job.precision,
            weight_bytes=job.runner.resident_bytes,
            hidden_state_bytes=rows.tokens * width * job.runner.compute.dtype.itemsize,
            bytes_to_write=self._bytes_to_write(),
        )
        engines = {name: replace(p, layers=()) for name, p in judgement.predictions.items()}
        findings = (*check_tokens(self.recipe, rows.sha256()), *judgement.findings)
        return Result(findings, engines, plan=plan)

    def write(self, job: Job, rows: "Rows", calibration: "Calibration") -> Result:
        """Write the checkpoint, and judge what is then on disk."""
        from kvcalib.calibration.align.rewrite import check_unchanged, with_turns

        record, kept = self._record(job, rows, calibration), self._kept
        findings = check_tokens(self.recipe, rows.sha256())
        if self.recipe.align:
            kept, alignment = with_turns(kept, calibration.turned)

        edited, caveats = place_scales(kept, calibration.scales, self.recipe.engine)
        with writing(self.source, edited, self.destination, copy=self.copy) as draft:
            if self.recipe.align:
                row = max(rows.rows, key=len)
                alignment |= check_unchanged(job, open_checkpoint(draft.folder), row)
                findings.append(_aligned(alignment))
                record["alignments"] = [*record["alignments"], alignment]
            draft.record = record
        output = Path(self.destination.name)
        judgement = judge(open_checkpoint(output), self.recipe.engine, Launch())
        findings += [*caveats, *draft.findings, *judgement.findings]
        return Result(tuple(findings), judgement.predictions, output=output)

    @cached_property
    def _kept(self) -> Checkpoint:
        return self.source if self.destination.in_place else edit.without_other_weights(self.source)

    @cached_property
    def _preview(self) -> Checkpoint:
        return check_placeable(self._kept, self.recipe.engine, self.recipe.granularity == "head")

    def _bytes_to_write(self) -> int:
        # --align edits Q and K: their projections, fused or not, or their norms.
        parts = ("q", "k", "c_attn") if self.recipe.align else ()
        edited = tuple(f"{m}.{p}" for m in self.source.decoder.attention.values() for p in parts)
        return bytes_to_write(self.source, self._preview, self.destination, self.copy, edited)

    def _record(self, job: Job, rows: "Rows", calibration: "Calibration") -> Json:
        tokens = {"origin": rows.origin, "rows": len(rows.rows), "count": rows.tokens}
        layers = [
            asdict(scales) | {f"{kind}_amax": max(amax) for kind, amax in seen.amax.items()}
            for seen, scales in zip(calibration.ranges, calibration.scales, strict=True)
        ]
        return new_record("calibrate", self.source, ("torch", "transformers")) | {
            "recipe": self.recipe.to_json(),
            "compute_dtype": job.precision,
            "tokens": tokens | {"longest_row": rows.longest, "sha256": rows.sha256()},
            "layers": layers,
        }


def _aligned(alignment: Json) -> Finding:
    message = (
        f"--align edited {len(alignment['tensors'])} tensors. Without fp8, that changes the model "
        f"by a KL of {alignment['kl']:.2g}; its rounding noise is {alignment['rounding_kl']:.2g}."
    )
    return Code.ALIGNED.finding(message, "LoRA adapters of the source no longer fit Q and K.")
