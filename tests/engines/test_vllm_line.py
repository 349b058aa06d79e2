"""A launch line ends as it does in `vllm serve`: by a table, and against the real parser."""

import json
import os
import shlex
from contextlib import suppress
from random import Random

import pytest

import kvcalib
from kvcalib.engines.dialects import DIALECTS
from kvcalib.engines.vllm import surveys
from kvcalib.errors import OptionError
from testkit.models.checkpoints import make_checkpoint
from testkit.models.tiny import edit_json, save_model
from tests.oracles.vllm import vllm_errors
from tests.support.runs import all_codes, calibrated, codes, finding

NGRAM = """'{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 4}'"""
ONLINE_FP8 = """--quantization-config '{"linear": "fp8_per_tensor"}'"""
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}

SOUND = [
    "--enable-auto-tool-choice --tool-call-parser hermes",
    "--enable-prefix-caching --enable-chunked-prefill --max-num-batched-tokens 8k",
    "--async-scheduling -tp 2 --nnodes 2 --node-rank 1 --headless",
    "-dp 4 -dpl 2 --data-parallel-start-rank 2 --data-parallel-hybrid-lb",
    "-pp 2 -dp 2 --gpu-memory-utilization 0.92 --served-model-name chat prod",
    f"--speculative-config {NGRAM} --async-scheduling",
    "-sc.method ngram -sc.num_speculative_tokens=3",
    "-O3",
    "-O 2",
    """--compilation-config '{"cudagraph_mode": "FULL_AND_PIECEWISE"}'""",
    "-cc.cudagraph_mode=PIECEWISE",
    """--limit-mm-per-prompt '{"image": 0}'""",
    "--limit-mm-per-prompt.image 0",
    "--block-size 32",
    "--gpu-mem 0.5 --max-model 256 --dty bfloat16",
    "--no-enable-prefix-caching --disable-log-requests --max_num_seqs=8",
    "--load-format hf --config-format hf --tokenizer-mode auto",
    "--quantization compressed-tensors",
    ONLINE_FP8,
    "--enable-lora --max-lora-rank 32 --max-loras 4",
    "--config=ignored.yaml",
    """-cc '{"pass_config": {"fuse_allreduce_rms": true}, "custom_ops": ["+rms_norm"]}'""",
    """--model-loader-extra-config '{"enable_multithread_load": true, "num_threads": 8}'""",
]
REFUSED = {
    "--kv-cache-dtpye fp8": "no flag --kv-cache-dtpye; it has --kv-cache-dtype",
    "--data-parallel-sise 2": "no flag",
    "--enable-log-everything": "no flag",
    "--calculate-kv-scales": "no flag",
    "--guided-decoding-backend xgrammar": "no flag",
    "--num-scheduler-steps 8": "no flag",
    f"--rope-scaling '{json.dumps(YARN)}'": "no flag",
    "--mem-fraction-static 0.8": "no flag",
    "--tp-size 2": "no flag",
    "--max-num 8": "several flags",
    "--gpu-memory-utilization 90": "at most 1",
    "--max-num-seqs many": "a whole number",
    "--max-num-seqs 0": "at least 1",
    "--max-num-batched-tokens 1.5K": "a count",
    "--scheduling-policy lifo": "one of fcfs, priority",
    "--dtype bf16": "one of",
    "--enable-prefix-caching true": "no value",
    "--port": "one value",
    "--port 1 2": "one value",
    "--served-model-name=a b": "one value after =",
    "--limit-mm-per-prompt image=1": "JSON",
    """--compilation-config '{"level": 3}'""": "no such key",
    "--compilation-config.level 3": "no such key",
    "-cc.pass_config.enable_noop true": "no such key",
    "--enable-auto-tool-choice": "needs --tool-call-parser",
    "--enable-log-outputs": "needs --enable-log-requests",
    "--max-num-batched-tokens 16 --max-num-seqs 64": "less than --max-num-seqs",
    "--no-enable-chunked-prefill --max-num-batched-tokens 256 --max-num-seqs 8": "at least 512",
    "--enable-expert-parallel": "experts",
    "-ep": "experts",
    "-tp 2 --enable-eplb": "needs --enable-expert-parallel",
    "--enable-lora --max-loras 4 --max-cpu-loras 2": "less than --max-loras",
    "-cc.max_cudagraph_capture_size 8 --max-cudagraph-capture-size 8": "--compilation-config too",
    "--nnodes 2": "2 nodes",
    "-dp 2 -dpl 4": "more than --data-parallel-size",
    "-dp 2 --data-parallel-rank 2": "less than --data-parallel-size",
    "--long-prefill-token-threshold 1024": "more than the 512",
    "-tp 2 -dcp 2": "KV heads",
    "--max-model-len 2048": "beyond the 512",
    "--quantization fp8": "differs from the config",
    "--config-format mistral --load-format mistral --tokenizer-mode mistral": "params.json",
}
DOUBTFUL = [
    "-tp 4 -dcp 2",
    """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'""",
    """--speculative-config '{"model": "/no/draft", "num_speculative_tokens": 2}'""",
    """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'""",
    """--compilation-config '{"pass_config": {"fuse_attn_quant": true}}'""",
    "--enable-auto-tool-choice --tool-call-parser hermez",
    "--worker-cls my_plugin.Worker",
    "-sc.method ngram -sc.num_speculative_tokens 2 -sc.prompt_lookup_min 3 -sc.prompt_lookup_max 2",
    "--enable-sleep-mode",
    "--load-format dummy",
    "--block-size 8",
    "-n1",
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return calibrated(save_model(folder / "model"), folder / "out")


@pytest.fixture
def copy(llama, tmp_path):
    return kvcalib.apply(llama, llama, tmp_path / "copy").output


def verify(folder, line, **flags):
    return kvcalib.verify(folder, static=True, engine_args=shlex.split(line), **flags)


@pytest.mark.parametrize("line", [*SOUND, f"{SOUND[0]} --reasoning-parser qwen3"])
def test_a_line_that_leaves_the_cache_alone_raises_no_doubt(llama, line):
    assert verify(llama, line).ok


@pytest.mark.parametrize(("line", "reason"), REFUSED.items())
def test_a_line_that_vllm_refuses_fails_and_says_why(llama, line, reason):
    result = verify(llama, line)
    assert reason in finding(result, "load-failure").message and not result.engines["vllm"].loads


@pytest.mark.parametrize("line", DOUBTFUL)
def test_a_line_that_may_change_the_cache_is_a_doubt_that_can_be_waived(llama, line):
    assert codes(verify(llama, line), "doubt") == {"unmodelled-flag"}
    assert verify(llama, line, allow=["unmodelled-flag"]).ok


def test_each_release_has_its_own_flags_and_an_unknown_release_refuses_none(llama):
    line = "--max-num-partial-prefills 1"
    assert "load-failure" in codes(verify(llama, line))
    assert not codes(verify(llama, line, engine="vllm==0.24.0"))
    assert not codes(verify(llama, line, engine="vllm==0.30.0"))


def test_a_model_with_experts_takes_expert_parallelism(tmp_path):
    folder = make_checkpoint(tmp_path / "model", "qwen3_moe")
    assert verify(folder, "-tp 2 --enable-expert-parallel").ok
    assert verify(folder, "-dp 2 -ep --enable-eplb --eplb-config.window_size 100").ok
    assert codes(verify(folder, "-ep --enable-eplb"), "doubt") == {"unmodelled-flag"}


def test_a_refused_line_is_not_guessed_about(llama):
    result = verify(llama, "--worker-cls my_plugin.Worker --max-num-seqs many", gpu="h100")
    assert codes(result) == {"load-failure"} and not result.doubts


def test_an_abbreviation_is_judged_as_the_flag(llama):
    assert "3 ranks" in finding(verify(llama, "--tensor-par 3"), "load-failure").message
    assert verify(llama, "--max-model 256").subject.served_length == 256


def test_the_advice_for_online_fp8_weights_passes(llama):
    assert ONLINE_FP8 in finding(verify(llama, "-q fp8"), "load-failure").fix


def test_the_advice_for_mistrals_files_removes_the_error(copy):
    (copy / "consolidated.safetensors").write_bytes(b"")
    assert (
        "--load-format hf --config-format hf" in finding(verify(copy, ""), "shadowed-weights").fix
    )
    assert "shadowed-weights" not in all_codes(verify(copy, "--load-format hf --config-format hf"))


def test_the_advice_for_mistrals_flags_passes(llama):
    advice = "--load-format hf --config-format hf"
    assert advice in finding(verify(llama, "--load-format mistral"), "load-failure").fix
    assert verify(llama, advice).ok


def test_yarns_factor_does_not_lengthen_the_context(copy, monkeypatch):
    edit_json(copy / "config.json", lambda config: config["rope_parameters"].update(YARN))
    assert codes(verify(copy, "--max-model-len 2048")) == {"load-failure"}
    assert codes(kvcalib.verify(copy, static=True, context=2048)) == {"load-failure"}
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert verify(copy, "--max-model-len 2048").ok


def config_file(tmp_path, text):
    (tmp_path / "serve.yaml").write_text(text)
    return f"--config {tmp_path / 'serve.yaml'}"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("kv-cache-dtype: fp8_e5m2", "--kv-cache-dtype fp8_e5m2"),
        ("attention-backend: FLEX_ATTENTION", "--attention-backend FLEX_ATTENTION"),
        ("tensor_parallel_size: 3", "-tp 3"),
        ("model: other\nenforce-eager: true\nheadless: false", "--enforce-eager"),
        ("enable-prefix-caching: false", "--no-enable-prefix-caching"),
        ("served-model-name: [a, b]\napi-key: []", "--served-model-name a b"),
        ("compilation-config:\n  mode: 0", """--compilation-config '{"mode": 0}'"""),
        ("\ufeffport: 1\r\n", "--port 1"),
    ],
)
def test_a_config_files_flags_are_judged_as_if_typed(llama, tmp_path, text, line):
    assert verify(llama, config_file(tmp_path, text)).engines == verify(llama, line).engines


def test_the_lines_own_flags_win_wherever_the_file_stands(llama, tmp_path):
    flag = config_file(tmp_path, "tensor-parallel-size: 3")
    assert verify(llama, f"-tp 2 {flag}").ok and verify(llama, f"{flag} -tp 2").ok


@pytest.mark.parametrize("text", ["api-key: hunter2", "api-key: [hunter2", "hunter2", "1: hunter2"])
def test_a_key_in_a_config_file_is_never_shown(llama, tmp_path, text):
    try:
        said = repr(verify(llama, config_file(tmp_path, text)))
    except OptionError as error:
        said = str(error)
    assert "hunter2" not in said and ("API_KEY" in said or "after --config" in said)


@pytest.mark.parametrize(
    "line", ["--config no.yaml", "--config a.json", "--config", "--config a.yml --config b.yml"]
)
def test_a_config_file_that_vllm_cannot_read_is_refused(llama, line):
    with pytest.raises(OptionError, match="--config"):
        verify(llama, line)


def random_lines(count):
    """Of flags that raise no doubt, with values mostly of the right kind, but no free text."""
    table = json.loads((surveys.FOLDER / "0.36.json").read_text())["parser"]["flags"]
    names = [names for names in table if DIALECTS["vllm"].passes(names.split()[0])]
    names = [n for n in names if table[n].get("type") != "text" or "choices" in table[n]]
    usual = {"int": ["0", "1", "2", "64", "8192"], "float": ["0", "0.5", "2"], "json": ["{}"]}
    usual |= {"size": ["8", "2k", "16K"]}
    random = Random(0)

    def flag():
        entry = table[spellings := random.choice(names)]
        name = random.choice([*spellings.split(), *entry.get("off", "").split()])
        values = entry.get("choices", "").split() or usual.get(entry.get("type"), [""])
        odd = ["", "a b", *["-1", "1.5"] * (entry.get("type") != "json")]
        value = random.choice(values if random.random() < 0.9 else odd)
        switch = "--enable-lora" * ("lora" in name)  # or vLLM does not check the value
        return f"{name[: random.choice([99] * 5 + [-2])]} {value} {switch}"

    return [" ".join(flag() for _ in range(random.randint(1, 2))) for _ in range(count)]


def test_where_no_parser_vouches_for_a_value_it_still_raises_nothing(llama):
    for line in (*random_lines(60), "--max-num-seqs many", "-dpn 1 -dp x", "-sc '[1]'"):
        with suppress(OptionError):
            assert not verify(llama, line, engine="vllm==0.30.0").ok


@pytest.mark.slow
def test_the_real_vllm_takes_each_line_that_passes_and_none_that_fails(llama):
    count = 2000 if os.environ.get("KVCALIB_DIFFERENTIAL") == "all" else 200
    verdicts = {}
    for line in (*SOUND, *REFUSED, *random_lines(count)):
        try:
            verdicts[line] = verify(llama, line).verdict
        except OptionError:
            verdicts[line] = "FAILED"
    judged = [line for line, verdict in verdicts.items() if verdict != "UNCONFIRMED"]
    errors = vllm_errors([llama, *shlex.split(line)] for line in judged)
    wrong = {
        line: error
        for line, error in zip(judged, errors, strict=True)
        if bool(error) != (verdicts[line] == "FAILED")
    }
    assert not wrong, "\n".join(
        f"{line} => {error!s:.330}".replace("\n", " ") for line, error in wrong.items()
    )
