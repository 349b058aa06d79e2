"""The part of `verify` that starts the user's vLLM. It comes first, while the GPU is free."""

import sys
from dataclasses import replace

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.record import calibration_record, identify
from kvcalib.data.encode import Encoder
from kvcalib.data.held_out import HeldOut, rows_to_verify_on
from kvcalib.engines import Judgement, static_check
from kvcalib.engines.launch import Launch, is_release
from kvcalib.engines.length import check_served_length
from kvcalib.engines.vllm.observed import EngineState, as_failed, as_observed
from kvcalib.evaluation.gates.evidence import judge_content, judge_text
from kvcalib.evaluation.observed.ask import Asked, Engine, ask_launch, ask_reference
from kvcalib.evaluation.observed.process import EngineFailure
from kvcalib.evaluation.observed.verdict import observation_of
from kvcalib.evaluation.reference import check_reference
from kvcalib.evaluation.tasks.exam import TaskSet
from kvcalib.findings import Code, Finding
from kvcalib.options import CheckOptions, VerifyOptions
from kvcalib.prediction import Capacity, Prediction
from kvcalib.progress import Progress
from kvcalib.results import Result


def verify_engine(
    checkpoint: Checkpoint,
    reference: Checkpoint | None,
    static: Result,
    launch: Launch,
    options: VerifyOptions,
    progress: Progress,
) -> tuple[Result, HeldOut]:
    """The static result, with what was observed in the prediction's place, and the text used."""
    asked, exam, evidence = what_to_ask(checkpoint, reference, launch, options)
    predicted, text = static.engines["vllm"], asked.text
    engine = engine_of(predicted, options, progress)

    def with_judgement(judgement: Judgement) -> Result:
        return replace(static, findings=judgement.findings, engines=judgement.predictions)

    try:
        ours = ask_launch(engine, checkpoint, asked)
    except EngineFailure as failure:
        finding = Code.ENGINE_FAILURE.finding(f"vLLM {failure}", failure.where, "vllm")
        failed = as_failed(predicted, finding, failure.version)
        return with_judgement(static_check(checkpoint, options.engine, launch, failed)), text

    truth = ask_reference(engine, checkpoint, reference, asked, ours.seen)
    result = with_judgement(as_seen(checkpoint, launch, predicted, ours.seen, truth.seen, options))
    result = replace(result, observation=observation_of(ours, truth, text, options.max_kl))
    if exam.tasks:
        result = replace(result, tasks=exam.observed(ours.scores, truth.scores))
    return with_text(result, text, reference).adding(evidence), text


def what_to_ask(
    checkpoint: Checkpoint, reference: Checkpoint | None, launch: Launch, options: CheckOptions
) -> tuple[Asked, TaskSet, list[Finding]]:
    """The held-out rows and the tasks, and the findings on those rows."""
    encoder = Encoder(checkpoint, options.trust_remote_code)
    text = rows_to_verify_on(encoder, options, True, calibration_record(checkpoint))
    if reference:
        check_reference(checkpoint, encoder, reference, text)
    evidence = [*judge_text(text, options.max_length), *judge_content(text)]
    # The engine answers with one more token, which has to fit.
    limit = launch.fixed_length or checkpoint.decoder.context
    rows = tuple(row[: limit - 1] if limit else row for row in text.rows)
    exam = TaskSet.of(encoder, options, True, launch.fixed_length)
    questions = exam.questions if exam.tasks else None
    return Asked(replace(text, rows=rows), options.seed, questions), exam, evidence


def engine_of(predicted: Prediction, options: CheckOptions, progress: Progress) -> Engine:
    python = str(options.engine_python or sys.executable)
    return Engine(python, predicted.command.arguments(), options.engine_timeout, progress)


def as_seen(
    checkpoint: Checkpoint,
    launch: Launch,
    predicted: Prediction,
    seen: EngineState,
    in_16_bits: EngineState,
    options: CheckOptions,
) -> Judgement:
    """The static check again, on what the engine showed."""
    there = replace(launch, gpu=seen.known_gpu or launch.gpu)
    expected = static_check(checkpoint, [f"vllm=={seen.version}"], there).predictions["vllm"]
    own = expected.findings + tuple(
        check_served_length(checkpoint.decoder, seen.max_length, "vllm")
    )
    expected = replace(expected, command=predicted.command, findings=own)
    capacity = Capacity.of(seen.caches, in_16_bits.caches, seen.max_length)
    observed = as_observed(expected, seen, checkpoint)
    observed = replace(
        observed,
        guesses=(*observed.guesses, *_not_as_asked(options, seen)),
        capacity=capacity and replace(capacity, observed=True),
    )
    return static_check(checkpoint, options.engine, launch, observed)


def with_text(result: Result, text: HeldOut, reference: Checkpoint | None) -> Result:
    name = identify(reference)["model"] if reference else None
    subject = result.subject and replace(result.subject, data=str(text), reference=name)
    return replace(result, subject=subject)


def _not_as_asked(options: CheckOptions, seen: EngineState) -> list[str]:
    """--engine and --gpu may name another place than the one that was observed."""
    version = options.engine[0].partition("==")[2].strip()
    guesses = []
    if version and version != seen.version and not is_release(version, seen.version):
        guesses.append(f"that vLLM {version} behaves as {seen.version}, which was observed")
    if "gpu" in options.model_fields_set and options.gpu != seen.known_gpu:
        guesses.append(f"that it behaves on {options.gpu.upper()} as on {seen.gpu}")
    return guesses
