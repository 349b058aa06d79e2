"""No secret on a launch line is shown, however it is spelled, and the engine still gets it."""

import json
import random
import shlex
import string
import traceback
from dataclasses import asdict
from urllib.parse import quote

import pytest

import kvcalib
from kvcalib.cli import main
from kvcalib.errors import KvcalibError
from testkit.models.checkpoints import make_checkpoint
from tests.evaluation.test_run import Stage

FLAGS = shlex.split("""
    --api-key --api_key --api-k --admin-api-key --hf-token --ssl-keyfile-pass
    --ssl-keyfile-password --model-loader-extra-config.secretAccessKey
    --speculative-config.hf_token --hf-overrides.a.model --flag-of-a-later-release -k
    --additional-config --allowed-origins
""")
# These are shown with their usual values, so a secret has to come wrapped.
LISTED_FLAGS = shlex.split("""
    --speculative-config --kv-transfer-config --hf-overrides --speculative-config.model --tokenizer
    --otlp-traces-endpoint --chat-template --served-model-name --lora-modules --host --port -tp
    --max-model-len --kv-cache-dtype --attention-backend --revision --kv-cache-dtype-skip-layers
    --enforce-eager --trust-remote-code --model
""")
WRAPPINGS = [
    '{"secretAccessKey": "X"}',
    '{"method": "ngram", "accessToken": "X"}',
    '{"text_config": {"credentials": {"model": "X"}}}',
    '{"headers": ["Bearer X"]}',
    '["Bearer X"]',
    '{"X": 1}',
    '{"method": "a:X", "method": "ngram"}',
    '{"num_speculative_tokens": "X"}',
    '{"model": "s3://bucket/draft?X-Amz-Signature=X"}',
    '{"unclosed": "X"',
    "https://me:a/X@host",
    "https://host/hook/X",
    "https://host/?sig=X",
    "me:X@host",
    "a=https://X@host/a",
    "Authorization: X",
    "--api-key X",
]


def planted(chance):
    """A marker, and a launch line that holds it."""
    letters = chance.choice([string.ascii_lowercase, string.ascii_letters + string.digits, "12345"])
    marker, flag = "".join(chance.choices(letters, k=14)), chance.choice(FLAGS + LISTED_FLAGS)
    wrapped = marker.join(chance.choice(WRAPPINGS).replace("X-Amz", "x-amz").split("X"))
    if marker.isdigit():  # a number is what some keys and flags are known to take
        flag = chance.choice(FLAGS)
    forms = [[flag, wrapped], [f"{flag}={wrapped}"], [flag, "first", wrapped]]
    if flag in FLAGS:
        dashed = chance.choice(["-", "--"]) + marker
        forms += [[flag, marker], [f"{flag}={marker}"], [flag, dashed], [flag, "first", dashed]]
        forms += [[flag, f"{dashed}=="], [flag, "-first", dashed], [flag, "a", "--", marker]]
    before, after = (chance.choice([[], ["--seed", "1"], ["--enforce-eager"]]) for _ in "ab")
    return marker, [*before, *chance.choice(forms), *after]


def everything_in(result):
    return f"{result!r} {json.dumps([result.to_json(), asdict(result)], default=repr)}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("secrets") / "model")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_a_planted_marker_is_in_no_result_and_no_error(folder, engine):
    chance, judged = random.Random(engine), 0
    for _ in range(200):
        marker, line = planted(chance)
        try:
            result = kvcalib.verify(folder, static=True, engine=engine, engine_args=line)
        except KvcalibError as error:
            assert marker not in f"{traceback.format_exception(error)} {error.finding}", line
            continue
        judged, command = judged + 1, result.engines[engine].command
        assert marker not in everything_in(result), line
        assert [word for word in command.argv() if marker in word] == [
            word for word in line if marker in word
        ]
        assert marker not in command.redact(f"{line} {shlex.join(line)} {marker}"), line
    assert judged > 120


def test_a_planted_marker_is_in_no_stream_and_no_file(folder, capfd, tmp_path):
    chance, page = random.Random(0), tmp_path / "page.html"
    for n in range(40):
        marker, line = planted(chance)
        shown = [["--json"], [], ["--report", str(page)]][n % 3]
        main.run(["verify", str(folder), "--static", *shown, "--", *line])
        files = [file for file in (page, *folder.iterdir()) if file.exists()]
        assert (printed := "".join(capfd.readouterr())) and marker not in printed, line
        assert not any(marker.encode() in file.read_bytes() for file in files), line
    assert page.exists()


@pytest.mark.parametrize(
    "line",
    [
        "--enable-auto-tool-choice --tool-call-parser hermes --served-model-name chat org/prod",
        "--host 0.0.0.0 --port=8001 -pp 2 -dp 2 --gpu-memory-utilization 0.92 -O3 -q fp8",
        "--api-server-count 4 --no-enable-prefix-caching --max-num-batched-tokens 8k --new-switch",
        """--speculative-config '{"method": "ngram", "num_speculative_tokens": 4}'""",
        """--compilation-config '{"cudagraph_mode": "PIECEWISE", "compile_sizes": [1, 2]}'""",
        """--hf-overrides '{"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}'""",
        "--limit-mm-per-prompt.image 0 --enable-lora --lora-modules sql=/adapters/sql b=org/b",
        "--otlp-traces-endpoint http://collector:4317 --ssl-keyfile /etc/tls/key.pem",
    ],
)
def test_an_ordinary_line_is_shown_as_it_was_typed(folder, line):
    result = kvcalib.verify(folder, static=True, engine_args=shlex.split(line))
    assert result.engines["vllm"].serve_command.endswith(line)


def test_a_hidden_flag_is_still_a_guess_and_a_known_one_is_still_judged(folder):
    line = ["--api-key", "first", "--later-flag", "--api-key", "second", "-tp", "2"]
    later = {"static": True, "engine": "vllm==9.0.0"}
    engine = kvcalib.verify(folder, engine_args=line, **later).engines["vllm"]
    assert engine.serve_command.endswith(
        '--tensor-parallel-size 2 --api-key "${API_KEY:?}" "${API_KEY_2:?}" '
        '--api-key "${API_KEY_3:?}"'
    )
    assert any("API_KEY_2" in guess for guess in engine.guesses)
    assert "later" not in str([(f.message, f.fix) for f in engine.findings])


def test_an_engines_output_loses_a_secret_in_any_form_and_keeps_the_rest(folder):
    secret = "hf_Zk93jdQ\\Lm20xPw7"
    config = json.dumps({"method": "ngram", "hf_token": secret})
    line = ["--speculative-config", config, "--api-key", "k9", "--host", "me:pw12@host"]
    command = kvcalib.verify(folder, static=True, engine_args=line).engines["vllm"].command
    for form in (secret, repr(secret), quote(secret), secret.upper(), f"...{secret[-7:]}"):
        left = command.redact(f"method ngram got {form}").lower()
        assert left.startswith("method ngram got") and "zk93" not in left and "xpw7" not in left
    assert command.redact("k9 and pw12 on rank9") == "*** and *** on rank9"


@pytest.fixture
def stage(tmp_path, sound, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return Stage(tmp_path, sound)


@pytest.mark.slow
def test_the_engine_gets_each_secret_once_and_as_typed(stage, capfd):
    config = '{"method": "ngram", "hf_token": "marker-one"}'
    line = ["--speculative-config", config, "--hf-token=marker-two", "--api-key", "a", "--marker3"]
    result = stage.engine().verify(engine_args=line)
    assert stage.starts[0]["args"]["words"] == ["--kv-cache-dtype", "auto", *line]
    assert stage.starts[0]["args"]["hf_token"] == "marker-two"
    assert result.observation and "marker" not in "".join(capfd.readouterr()) + repr(result)
    assert not any(word in everything_in(result) for word in ("-one", "marker-two", "marker3"))


def test_a_secret_that_the_engine_quotes_in_its_error_is_not_shown(stage):
    result = stage.engine().verify(engine_args=["--max-num-seqs", "Zk93jdQLm20x"])
    (failure,) = (finding for finding in result.findings if finding.code == "engine-failure")
    assert "invalid int value: '***'" in failure.message
    assert "Zk93jd" not in everything_in(result)
