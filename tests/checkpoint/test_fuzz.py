"""Seeded damage to every file that kvcalib parses gives a verdict or a refusal, never a crash.

KVCALIB_FUZZ_RUNS sets the number of cases for each format.
"""

import json
import os
import random
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import kvcalib
from testkit.models.checkpoints import formats, write_json
from tests.checkpoint import folders

pytestmark = pytest.mark.slow

RUNS = int(os.environ.get("KVCALIB_FUZZ_RUNS", "20"))
ENGINES = ["vllm", "sglang", "trtllm"]
VALUES = [None, True, False, 0, 1, 3, -1, 0.5, 9999, 10**30, 10**400, float("nan"), float("inf")]
VALUES += ["", "x", "FP8", "fp8", "re:(", "re:.*", "*[", "\ud800", "\0", "../x", "F32", "U8"]
VALUES += [[], [None], [[]], [{}], [1, 2], ["x"], ["re:("], {}, {"x": None}, {"x": {}}, {"0": []}]
ARCHITECTURES = [
    "Llama",
    "Qwen2",
    "Qwen3Moe",
    "Gemma3n",
    "Gemma4",
    "GptOss",
    "DeepseekV3",
    "Llama4",
]


def words_of_the_source():
    """Every key and value that the readers look for, so that a new one is fuzzed unasked."""
    package = Path(kvcalib.__file__).parent
    files = [*package.glob("engines/**/*.py"), *package.glob("checkpoint/**/*.py")]
    text = "".join(file.read_text() for file in files)
    return sorted(set(re.findall(r'"([A-Za-z][\w-]+)"', text)))


WORDS = words_of_the_source()
KEYS = [word for word in WORDS if word.islower()]


def containers(node):
    if isinstance(node, dict | list):
        yield node
        for child in node.values() if isinstance(node, dict) else node:
            yield from containers(child)


def damaged(document, rng):
    document = json.loads(json.dumps(document))
    for _ in range(rng.randint(1, 3)):
        node = rng.choice(list(containers(document)))
        value = json.loads(json.dumps(rng.choice(rng.choice([VALUES, VALUES, WORDS]))))
        keys, action = list(node) if isinstance(node, dict) else range(len(node)), rng.random()
        if keys and action < 0.15:
            del node[rng.choice(keys)]
        elif keys and action < 0.6:
            node[rng.choice(keys)] = value
        elif isinstance(node, list):
            node.append(value)
        elif keys and action < 0.7:
            key = rng.choice(keys)
            node[re.sub(r"\d+|[a-z]+$", str(value)[:40].replace("\\", ""), key)] = node.pop(key)
        else:
            node.update({key: value for key in rng.sample(KEYS, 20) if key not in node})
    return document


def damage(folder, rng):
    configs = [path for path in sorted(folder.glob("*.json")) if path.name != "tokenizer.json"]
    shard = folder / folders.SECOND
    path = rng.choice([*configs, *[folder / "config.json"] * 4, shard, shard])
    if rng.random() < 0.1:
        data = bytearray(path.read_bytes())
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data)
    elif path == shard:
        header, data = folders.read_raw(path)
        folders.save_raw(path, damaged(header, rng), rng.choice([data, rng.randbytes(len(data))]))
    else:
        write_json(path, damaged(json.loads(path.read_text()), rng))


def build(folder, form, rng):
    block, side = formats([name.rpartition(".")[0] for n in (0, 1) for name in folders.weights(n)])[
        form
    ]
    config = folders.CONFIG | {"architectures": [f"{rng.choice(ARCHITECTURES)}ForCausalLM"]}
    if rng.random() < 0.2:
        config = config | {"text_config": config}
    if block:
        config |= {"quantization_config": block}
    if form.startswith("ct") and rng.random() < 0.5:
        weights = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True}
        group = {"targets": ["Linear"], "weights": weights, "input_activations": weights}
        config["quantization_config"] = block | {"config_groups": {"group_0": group}}
    shards = {
        folders.FIRST: folders.weights(0),
        folders.SECOND: folders.weights(1) | folders.scales(0.25),
    }
    folders.save(folder, shards, config)
    if side:
        write_json(folder / "hf_quant_config.json", side)
    write_json(folder / "kvcalib.json", {"command": "calibrate", "alignments": [{"id": "a"}]})
    if rng.random() < 0.3:
        table = {"dtype": "float8_e4m3fn", "scaling_factor": {"0": {"0": 0.25, "1": 0.25}}}
        write_json(folder / "kv_cache_scales.tp1.json", {"model_type": "llama", "kv_cache": table})


def exercise(model, output, rng):
    """Returns how many engines gave a verdict."""
    verdicts = 0
    for engine in ENGINES:
        launch = {"kv_cache_dtype": rng.choice([None, "auto", "fp8"]), "tp": rng.choice([1, 2])}
        with suppress(kvcalib.KvcalibError):
            result = kvcalib.verify(model, static=True, engine=engine, **launch)
            json.dumps(result.to_json(), allow_nan=False)
            verdicts += 1
    with suppress(kvcalib.KvcalibError):
        result = kvcalib.apply(model, model, output, engine=rng.sample(ENGINES, rng.randint(1, 2)))
        json.dumps(result.to_json(), allow_nan=False)
    return verdicts


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", formats())
def test_damage_gives_no_traceback(tmp_path, form):
    verdicts = []
    for seed in range(RUNS):
        rng, case = random.Random(f"{form} {seed}"), tmp_path / str(seed)
        build(case / "model", form, rng)
        damage(case / "model", rng)
        verdicts.append(exercise(case / "model", case / "out", rng))
        shutil.rmtree(case)
    assert any(verdicts) and not all(verdicts)
