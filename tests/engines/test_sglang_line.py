"""A launch line ends as it does in SGLang's parser."""

import json
import os
import shlex
from contextlib import closing
from pathlib import Path
from random import Random

import pytest

import kvcalib
from kvcalib.engines.line import flags_in
from kvcalib.engines.sglang import engine
from kvcalib.engines.sglang.release import SGLANG_1_0, SURVEY
from survey.loader import Loader
from testkit.models import checkpoints as ck
from tests.support.runs import codes, finding

SOUND = [
    "--tp 2 --dp 2",
    "--tp 2 --attn-dp-size 2 --dtype bfloat16 --page-size 64",
    "--mem-frac 0.8 --max-total-tokens 64Ki",
    "--disable-decode-cuda-graph",
]
REFUSED = {
    "--disable-cuda-graph": "was removed",
    "--mem-fraction-static lots": "a number",
    "--schedule-policy lifo": "one of",
    "--max-model-len 256": "no flag",
    "--tp_size 2": "no flag",
    "--cuda-graph-max-bs 8": "several flags",
}


def verify(tmp_path, line):
    words = ["--kv-cache-dtype", "fp8_e4m3", *shlex.split(line)]
    folder = ck.make_checkpoint(tmp_path / "model")
    return kvcalib.verify(folder, static=True, engine="sglang", engine_args=words)


@pytest.mark.parametrize("line", SOUND)
def test_a_sound_line_is_judged_as_no_line_is(tmp_path, line):
    result = verify(tmp_path, line)
    assert result.engines["sglang"].loads and not codes(result, "doubt")


@pytest.mark.parametrize(
    "line",
    [
        "--dtype float16",
        "--quantization fp8",
        "--tp 2 --ep 2",
        "--tp 2 --attn-dp-size 4",
        "--page-size 24",
        "--moe-a2a-backend pplx",
        "--speculative-algorithm NEXTN",
    ],
)
def test_a_value_that_does_not_suit_the_model_is_a_doubt(tmp_path, line):
    assert codes(verify(tmp_path, line), "doubt") == {"unmodelled-flag"}


def test_lora_needs_adapters_or_their_shapes(tmp_path):
    line = "--enable-lora --max-lora-rank 8"
    assert "needs --lora-paths" in finding(verify(tmp_path / "a", line), "load-failure").message
    assert verify(tmp_path / "b", f"{line} --lora-target-modules all").engines["sglang"].loads


def test_a_length_beyond_the_context_stops_it_unless_a_variable_is_set(tmp_path, monkeypatch):
    assert codes(verify(tmp_path / "a", "--context-length 1024")) == {"load-failure"}
    monkeypatch.setenv("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", "1")
    assert verify(tmp_path / "b", "--context-length 1024").verdict == "UNCONFIRMED"


@pytest.mark.parametrize(("line", "reason"), REFUSED.items())
def test_a_line_that_sglang_refuses_fails_and_says_why(tmp_path, line, reason):
    assert reason in finding(verify(tmp_path, line), "load-failure").message


@pytest.mark.slow
def test_the_real_parser_takes_the_same_lines(tmp_path):
    if not (python := os.environ.get("KVCALIB_SGLANG_PYTHON")):
        pytest.skip("KVCALIB_SGLANG_PYTHON is not set")
    table, random, ours = json.loads(SURVEY.read_text())["flags"], Random(0), engine(SGLANG_1_0)
    lines = [*SOUND, *REFUSED]
    for names, entry in table.items():
        values = [*entry.get("choices", "").split()[:1], "", "1", "1.5", "2k", "word", "1 2"]
        name = random.choice(names.split())[: random.choice([99, 99, -2])]
        is_json = ours.parser.flags[names.split()[0]].type == "json"
        lines += [f"{name} {value}" for value in values if not is_json]
    with closing(Loader(Path(python), "sglang", tmp_path / "log")) as real:
        taken = {line for line in lines if real({"parse": line.split()})}
    faultless = {
        line for line in lines if not any(map(ours.parser.fault, flags_in(line.split(), ours)))
    }
    assert sorted(taken ^ faultless) == []
