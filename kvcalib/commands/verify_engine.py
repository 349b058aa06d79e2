"""The part of `verify` that starts the user's vLLM. It comes first, while the GPU is free."""

import shlex
import sys
from dataclasses import replace

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.checkpoint.record import calibration_record, identify
from kvcalib.data.encode import Encoder
from kvcalib.data.held_out import HeldOut, rows_to_verify_on
from kvcalib.engines import judge
from kvcalib.engines.engine import Launch, is_release
from kvcalib.engines.length import check_served_length
from kvcalib.engines.vllm.observed import Seen, as_failed, as_observed
from kvcalib.evaluation.gates.evidence import judge_content, judge_text
from kvcalib.evaluation.observed.ask import Engine, ask
from kvcalib.evaluation.observed.process import EngineFailure
from kvcalib.evaluation.observed.verdict import observation_of
from kvcalib.evaluation.reference import check_reference
from kvcalib.findings import Code
from kvcalib.options import VerifyOptions
from kvcalib.prediction import Prediction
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
    encoder, predicted = Encoder(checkpoint, options.trust_remote_code), static.engines["vllm"]
    text = rows_to_verify_on(encoder, options, True, calibration_record(checkpoint))
    if reference:
        check_reference(checkpoint, encoder, reference, text)
    evidence = [*judge_text(text, options.max_length), *judge_content(text)]
    # The engine answers with one more token, which has to fit.
    limit = launch.max_length if (launch.max_length or 0) > 0 else checkpoint.decoder.context
    text = replace(text, rows=tuple(row[: limit - 1] if limit else row for row in text.rows))

    def judged(observed: Prediction) -> Result:
        judgement = judge(checkpoint, options.engine, launch, observed)
        return replace(static, findings=judgement.findings, engines=judgement.predictions)

    # The printed command hides a line's secrets. Given again, they count in place of those.
    flags = [*shlex.split(predicted.serve_command)[3:], *(options.engine_args or ())]
    python = str(options.engine_python or sys.executable)
    engine = Engine(python, flags, options.engine_timeout, progress)
    try:
        answers = ask(engine, checkpoint, reference, text, options.seed)
    except EngineFailure as failure:
        finding = Code.ENGINE_FAILURE.finding(
            f"vLLM {failure}", f"Its log is {failure.log}.", "vllm"
        )
        return judged(as_failed(predicted, finding, failure.version)), text

    seen = answers.seen
    there = replace(launch, gpu=seen.known_gpu or launch.gpu)
    expected = judge(checkpoint, [f"vllm=={seen.version}"], there).predictions["vllm"]
    own = expected.findings + tuple(
        check_served_length(checkpoint.decoder, seen.max_length, "vllm")
    )
    expected = replace(expected, serve_command=predicted.serve_command, findings=own)
    observed = as_observed(expected, seen, checkpoint)
    result = judged(replace(observed, guesses=(*observed.guesses, *_not_as_asked(options, seen))))
    subject = result.subject and replace(
        result.subject,
        data=str(text),
        reference=identify(reference)["model"] if reference else None,
    )
    observation = observation_of(answers, text, options.max_kl)
    return replace(result, subject=subject, observation=observation).adding(evidence), text


def _not_as_asked(options: VerifyOptions, seen: Seen) -> list[str]:
    """--engine and --gpu may name another place than the one that was observed."""
    version = options.engine[0].partition("==")[2].strip()
    guesses = []
    if version and version != seen.version and not is_release(version, seen.version):
        guesses.append(f"that vLLM {version} behaves as {seen.version}, which was observed")
    if "gpu" in options.model_fields_set and options.gpu != seen.known_gpu:
        guesses.append(f"that it behaves on {options.gpu.upper()} as on {seen.gpu}")
    return guesses
