"""Whatever the weights are, following kvcalib's advice comes to an end."""

import random
import re
import shlex

import pytest

import kvcalib
from kvcalib.errors import KvcalibError
from testkit.models.quantise import FORMS, quantise, transformed
from testkit.models.tiny import edit_json, save_model
from tests.support.runs import QUICK, WAIVED, write_rows

pytestmark = pytest.mark.slow

CT, V = "ct-fp8-channel", "re:.*v_proj"
OFFLINE = {"name": "rotation", "r2": True, "r3": False, "r4": False}
FP6 = FORMS["quark-mxfp4"].config["global_quant_config"]["weight"] | {"dtype": "fp6_e2m3"}
# A format, a change to its config, and where the advice must end.
CHANGES = {
    "modelopt-int8": ("modelopt-fp8", {"quant_algo": "INT8_PB_WO", "group_size": 32}, "--run"),
    "quark-mxfp6": ("quark-mxfp4", {"global_quant_config": {"weight": FP6}}, "--run"),
    "quip": (CT, transformed(weight_output="Linear", output="Linear"), "--run"),
    "r4": (CT, transformed(input="re:.*down_proj", weight_input="re:.*down_proj"), "--run"),
    "r2": (CT, transformed(weight_output=V), "passed"),
    "r2-and-r4": (CT, transformed(weight_output=V, input="re:.*down_proj"), "Quantise again"),
    "r3": (CT, transformed(q_attn="re:.*attn", k_cache="re:.*attn"), "Quantise again"),
    "quark-r2": ("quark-tensor", {"algo_config": [OFFLINE]}, "passed"),
    "quark-r4": ("quark-tensor", {"algo_config": [OFFLINE | {"r2": False, "r4": True}]}, "--run"),
    "quark-r3": ("quark-tensor", {"algo_config": [OFFLINE | {"r3": True}]}, "Quantise again"),
    "bitsandbytes": ("fp8-static", {"quant_method": "bitsandbytes"}, "Use unquantised"),
    "awq-gemv": ("awq", {"version": "gemv"}, "--run"),
}
# How the names start of the formats that an engine does not load, or takes no scales with.
STOPPING = {
    "vllm": ("gptq-", "ct-int4-actorder"),
    "sglang": (
        *("gptq-", "modelopt-fp8-", "fp8-block", "ct-int8-static", "ct-int8-offset"),
        *("mxfp8", "modelopt-mxfp8", "ct-mxfp8", "quark-mxfp8"),
    ),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


def advice_of(words, engine, data, measured):
    """Run a command. None means that it passed."""
    command, *paths = (word for word in words if not word.startswith("-") and word != engine)
    text = {"data": data, "samples": 2, "context": 32} | QUICK
    options = {
        "calibrate": text | {"method": "amax", "no_verify": True},
        "verify": text if measured else {"static": True},
        "apply": {},
    }[command]
    try:
        result = getattr(kvcalib, command)(*paths, engine=engine, **options, **WAIVED)
    except KvcalibError as error:
        return error.fix
    return next((f.fix for f in result.findings if f.severity == "error"), None)


def follow(seed, folder, base, engine, scratch, measured):
    """The last advice: `passed`, a command that needs the engine, or words with no command.

    Whatever the advice says, each checkpoint that a command writes last is verified.
    """
    data = write_rows(scratch / "rows.jsonl", [32] * 4)
    places, given = {"CHECKPOINT": folder, "SOURCE": base}, []
    start = random.Random(seed).choice(["verify CHECKPOINT", "calibrate CHECKPOINT -o OUT"])
    waiting = [f"{start} --engine {engine}"]
    while True:
        words = shlex.split(waiting.pop(0))
        if "--run" in words:
            return " ".join(words)
        engine = words[words.index("--engine") + 1] if "--engine" in words else "vllm"
        if output := "-o" in words and words[words.index("-o") + 1]:
            places[output] = scratch / f"{len(given)}-{output}"
        fix = advice_of([str(places.get(word, word)) for word in words], engine, data, measured)
        if fix is None and output == "OUT":
            places["CHECKPOINT"], waiting = places["OUT"], [f"verify OUT --engine {engine}"]
        elif fix is None and not waiting:
            return "passed"
        elif fix is not None:
            assert fix not in given, f"a circle: {[*given, fix]}"
            given.append(fix)
            waiting = re.findall(r"`kvcalib ([^`]*)`", fix)
            if not waiting or "Quantise again" in fix:
                return fix


@pytest.mark.parametrize("name", CHANGES)
def test_weights_that_need_more_than_decoding(name, base, tmp_path):
    form, change, end = CHANGES[name]
    folder = quantise(base, tmp_path, form).folder
    (folder / "hf_quant_config.json").unlink(missing_ok=True)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(change))
    assert end in follow(name, folder, base, "vllm", tmp_path, measured=end != "passed")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("form", FORMS)
def test_every_format_that_is_decoded(form, engine, base, tmp_path):
    """test_quantised.py measures each of these."""
    folder = quantise(base, tmp_path, form).folder
    last = follow(form + engine, folder, base, engine, tmp_path, measured=False)
    assert last == "passed" or form.startswith(STOPPING[engine]), last
