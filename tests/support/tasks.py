"""A tiny model that can do retrieval, an engine that answers as it does, and lm-eval task files."""

import json
import random
import re
import sys
from pathlib import Path

import transformers
import yaml
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

import kvcalib
from kvcalib.data.phrases import material
from testkit import engines
from testkit.models.copying import save_copying_model
from tests.support.runs import calibrated, write_rows

BLANKS = re.findall(r"\{(\w+)\}", material()["note"])
KEYS, *_OTHERS = (material()["words"][blank].split(", ") for blank in BLANKS)
VALUES = [word for words in _OTHERS for word in words]


def save_retrieving_model(folder):
    """The copying model, calibrated. Its tokenizer cuts a note to its key and its values."""
    source = save_copying_model(folder / "source")
    words = ["?", *KEYS, *VALUES, "stop"]
    words += [f"word{n}" for n in range(len(words), 256)] + ["<s>", "</s>"]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    wording = set(re.findall(r"\w+", re.sub(r"\{.*?\}", "", material()["note"])))
    core.normalizer = normalizers.Sequence(
        [
            normalizers.Replace(Regex(r"\A(?!Delivery note).*\.\n"), "? ? ? ? ?"),
            normalizers.Replace(Regex(rf"\b({'|'.join(sorted(wording))})\b|[:,]|\b\d+"), ""),
        ]
    )
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(source)
    data = write_rows(folder / "rows.jsonl", [512] * 2)
    return calibrated(source, folder / "sound", data=data, max_length=512)


def with_tasks(checkpoint, folder, *tasks, **options):
    """The measured check has one short row, and no limit that it could fail."""
    usual = {"data": write_rows(folder / "row.jsonl", [16]), "max_kl": 1000, "device": "cpu"}
    return kvcalib.verify(checkpoint, task=tasks, **usual | options)


def task_codes(result):
    return [finding.code for finding in result.findings if finding.code.startswith("task-")]


def engine(folder, reach=512, **faults):
    """The options of --run, with an engine whose cache holds only the last `reach` tokens."""
    support, python = Path(engines.__file__).parent, folder / "python"
    settings = json.dumps(faults | {"notes": str(folder / "notes.jsonl")})
    variables = f"STAND_IN='{settings}' PYTHONPATH='{support / 'stand_in'}'"
    script = f"{sys.executable} {support / 'task_engine.py'} {reach}"
    python.write_text(f'#!/bin/sh\n{variables} exec {script} "$@"\n')
    python.chmod(0o755)
    return {"run": True, "engine_python": python}


def documents(count, seed=0):
    """Keys with values, and then one key again. A fifth of the answers on file are wrong."""
    generator = random.Random(seed)
    for _ in range(count):
        keys, values = generator.sample(KEYS, 6), generator.sample(VALUES, 6)
        asked = generator.randrange(3)
        label = asked if generator.random() < 0.8 else (asked + 1) % 3
        text = " ".join(f"{key} {value} stop" for key, value in zip(keys, values, strict=True))
        yield {
            "text": f"{text} {keys[asked]}",
            "choices": values[:3],
            "label": label,
            "answer": values[label],
        }


def task_config(folder, name, rows, **config):
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    usual = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    return usual | {"doc_to_text": "text", "doc_to_target": "answer"} | config


def saved(folder, config):
    file = folder / f"{config.get('group') or config['task']}.yaml"
    file.write_text(yaml.safe_dump(config))
    return str(file)
