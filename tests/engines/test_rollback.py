"""The way back to a 16-bit cache is itself a sound launch."""

import shlex

import pytest

import kvcalib
from cli import main
from kvcalib.options import GPUS
from testkit.engines import vllm_cases
from testkit.engines.sglang_cases import Case, build
from testkit.models import checkpoints as ck
from testkit.models.tiny import edit_json, save_model
from tests.support.runs import calibrated, codes, finding

ON_B200 = "--kv-cache-dtype bfloat16 --attention-backend FLASH_ATTN"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), head_dim=64)


@pytest.fixture
def folder(base, tmp_path):
    return ck.make_checkpoint(tmp_path / "out", base=base)


def judged(folder, line=None, **flags):
    return kvcalib.verify(folder, static=True, engine_args=line and shlex.split(line), **flags)


def way_back(folder, line=None, **flags):
    """The flags of the rollback command, which are then judged as a launch line."""
    (engine,) = judged(folder, line, **flags).to_json()["engines"].values()
    if command := engine["rollback_command"]:
        return command.partition(f"{folder} ")[2]


@pytest.mark.parametrize("engine", ["vllm", "vllm==0.24.0", "sglang"])
def test_it_is_sound_on_every_gpu_that_is_modelled(folder, engine):
    for gpu in ["h100"] if engine == "sglang" else GPUS:
        back = way_back(folder, engine=engine, gpu=gpu)
        assert back and codes(judged(folder, back, engine=engine, gpu=gpu)) == {"cache-unquantised"}


def test_a_misread_16_bit_launch_is_led_to_it(folder):
    misread = finding(judged(folder, "--kv-cache-dtype bfloat16", gpu="b200"), "cache-misread")
    assert misread.fix.endswith(f"`vllm serve {folder} {ON_B200}`.")
    line = "--kv-cache-dtype bfloat16 --attention-backend triton"
    misread = finding(judged(folder, line, engine="sglang"), "cache-misread")
    assert misread.fix.endswith(f"{folder} --kv-cache-dtype bfloat16`.")


def test_it_keeps_the_rest_of_the_line_and_hides_its_secrets(folder):
    line = "--api-key hunter2 -tp 2 --max-model-len 256 --kv-cache-dtype-skip-layers 0"
    rest = '--tensor-parallel-size 2 --max-model-len 256 --api-key "${API_KEY:?}"'
    for backend, kept in (("TRITON_ATTN", " --attention-backend TRITON_ATTN"), ("FLASHINFER", "")):
        back = way_back(folder, f"{line} --attention-backend {backend}")
        assert back == f"--kv-cache-dtype bfloat16{kept} {rest}"


def test_it_keeps_what_the_model_needs(folder, tmp_path):
    edit_json(folder / "config.json", lambda config: config.update(kvcalib_fitted_context=16))
    assert way_back(folder).endswith("--max-model-len 16")
    vllm_cases.build(vllm_cases.Case("gemma3_mm", fault="flat-tower"), tmp_path / "tower")
    assert way_back(tmp_path / "tower").endswith("--language-model-only")


def test_it_drops_sglangs_scale_file(tmp_path):
    folder = build(Case("qwen3", side="sound"), tmp_path / "model")
    assert way_back(folder, engine="sglang") == "--kv-cache-dtype bfloat16"


def test_there_is_none_where_no_16_bit_launch_works(base, tmp_path):
    declared = ck.make_checkpoint(tmp_path / "declared", form="modelopt")
    assert way_back(declared, engine="trtllm") is None
    assert way_back(base, engine="trtllm") == "--kv_cache_dtype auto"
    assert way_back(declared, "-tp 3") is None


def test_none_is_guessed_for_sglang_on_another_gpu(folder):
    assert way_back(folder, engine="sglang", gpu="a100") is None


def test_the_terminal_the_page_and_the_card_give_it(base, tmp_path, capfd):
    output, page = calibrated(base, tmp_path / "out", gpu="b200"), tmp_path / "page.html"
    assert (
        f"Roll back with:\n\n    vllm serve MODEL {ON_B200}" in (output / "README.md").read_text()
    )
    main.run(["verify", str(output), "--static", "--gpu", "b200", "--report", str(page)])
    assert f"{output} {ON_B200}" in capfd.readouterr().out.partition("Roll back with:")[2]
    assert "FLASH_ATTN" in page.read_text().partition("Roll back with")[2]
