"""What a check is given: the checkpoint, the text and tasks to try it on, and where it runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.engines.judgement import parse_engines, predict_all
from kvcalib.engines.launch import Launch
from kvcalib.engines.length import longest_context, served_length
from kvcalib.engines.vllm.launch import model_dtype_of
from kvcalib.errors import OptionError
from kvcalib.options import DEFAULT_LENGTH, TESTED_ON_CPU, TESTED_ON_GPU, CheckOptions
from kvcalib.prediction import Prediction
from kvcalib.progress import Progress, silent
from kvcalib.runtime.ranks import ALONE, Ranks
from kvcalib.runtime.start import starting_device

if TYPE_CHECKING:
    from kvcalib.data.encode import Encoder
    from kvcalib.data.held_out import HeldOut
    from kvcalib.runtime.compute import Compute
    from kvcalib.runtime.job import Job

    from .tasks.task_set import TaskSet

_FIX = "Give --reference the model that this checkpoint was made from."


@dataclass(frozen=True)
class CheckInput:
    """Each property is made on first use, so a static check never imports torch.

    The KL is measured from `reference` or, without one, from the checkpoint with a 16-bit cache.
    `calibrate` brings its own held-out `rows`. For the proof of a fit, its `reference` is the
    source, and the gain is over that model at scale 1.0.
    """

    checkpoint: Checkpoint
    launch: Launch
    options: CheckOptions
    reference: Checkpoint | None = None
    ranks: Ranks = ALONE
    progress: Progress = silent
    rows: "HeldOut | None" = None
    is_edit_proof: bool = False

    def served_dtype(self, launch: Prediction) -> str:
        """kvcalib's own command may change it: FlashAttention-3 answers fp8 in bfloat16 alone."""
        return model_dtype_of(self.checkpoint.decoder, launch.command).value

    @cached_property
    def served_length(self) -> int | None:
        engines = (engine.name for engine, _ in parse_engines(self.options.engine))
        return served_length(self.checkpoint, engines, self.launch)

    def length_to_test(self, on_gpu: bool) -> int:
        """The served length, as far as the model's positions and the bound on a check go."""
        asked = self.options.max_length
        bound = asked or (TESTED_ON_GPU if on_gpu else TESTED_ON_CPU)
        served = self.served_length or asked or DEFAULT_LENGTH
        return int(min(bound, served, longest_context(self.checkpoint)))

    @property
    def tested_length(self) -> int:
        return self.length_to_test(self.on_gpu)

    @cached_property
    def compute(self) -> "Compute":
        """In the dtype that is served, unless --dtype names another."""
        options = self.options
        if options.dtype == "auto":
            first, *_ = predict_all(
                self.checkpoint, options.engine, self.launch
            ).predictions.values()
            options = options.model_copy(update={"dtype": self.served_dtype(first)})
        with starting_device(self.checkpoint, options, self.ranks) as compute:
            import kvcalib.runtime.job  # noqa: F401
        return compute

    @property
    def on_gpu(self) -> bool:
        return self.options.run or self.compute.on_gpu

    @property
    def simulates(self) -> bool:
        """Beside an engine on a GPU, simulating on the CPU is too slow to do unasked."""
        options = self.options
        return self.compute.on_gpu or not options.run or options.device != "auto"

    @cached_property
    def encoder(self) -> "Encoder":
        from kvcalib.data.encode import Encoder

        return Encoder(self.checkpoint, self.options.trust_remote_code)

    @cached_property
    def text(self) -> "HeldOut":
        from kvcalib.data.held_out import rows_to_verify_on

        text = self.rows or rows_to_verify_on(
            self.encoder, self.options, self.on_gpu, self.tested_length
        )
        if self.reference:
            _check_reference(self.encoder, self.reference, text)
        return text

    @cached_property
    def simulated_text(self) -> "HeldOut":
        """With a reference, test up to the fitted context: the simulator's positions can jump."""
        from kvcalib.data.held_out import reaching

        fitted = self.checkpoint.decoder.fitted_context
        if not (fitted and self.reference):
            return self.text
        return reaching(self.text, min(fitted, self.served_length or fitted))

    @cached_property
    def tasks(self) -> "TaskSet":
        from .tasks.task_set import TaskSet

        return TaskSet.of(
            self.encoder, self.options, self.on_gpu, self.served_length, self.tested_length
        )

    @cached_property
    def _job(self) -> "Job":
        compute = self.compute
        from kvcalib.runtime.job import Job

        trust = self.options.trust_remote_code
        job = Job.open(self.checkpoint, compute, trust, self.ranks, self.progress)
        return replace(job, encoder=self.encoder)

    @cached_property
    def reference_job(self) -> "Job | None":
        return self._job.on(self.reference) if self.reference else None

    def job_for(self, launch: Prediction | None) -> "Job":
        """The model, caching what this launch caches: for MLA, the latent or its expansion."""
        return replace(self._job, expands_latent=bool(launch and launch.expands_latent))

    def jobs_for(
        self, launches: Sequence[Prediction]
    ) -> Iterator[tuple["Job", dict[int, Prediction]]]:
        """Each job that these launches need, with those that share it, by their number."""
        for expands, one in {each.expands_latent: each for each in launches}.items():
            alike = {n: each for n, each in enumerate(launches) if each.expands_latent == expands}
            yield self.job_for(one), alike


def _check_reference(encoder: "Encoder", reference: Checkpoint, text: "HeldOut") -> None:
    """A token id must mean the same to both models."""
    checkpoint = encoder.checkpoint
    ours, theirs = checkpoint.decoder, reference.decoder
    if ours.vocab_size != theirs.vocab_size:
        raise OptionError(
            f"{reference.name} has another vocabulary: {theirs.vocab_size:,} tokens, where "
            f"{checkpoint.name} has {ours.vocab_size:,}.",
            _FIX,
        )
    encoders = encoder, replace(encoder, checkpoint=reference)
    if all(each.has_tokenizer for each in encoders):
        first, second = (each.tokenizer.get_vocab() for each in encoders)
        # Fine-tuning often names a few spare ids, which the original leaves without a token.
        if not (first.items() <= second.items() or second.items() <= first.items()):
            raise OptionError(
                f"{reference.name} has another vocabulary: its tokenizer gives other ids.", _FIX
            )
    if text.longest > longest_context(reference):
        raise OptionError(
            f"{reference.name} takes {theirs.context:,} tokens, and a row has {text.longest:,}.",
            f"Add `--max-length {theirs.context}`.",
        )
