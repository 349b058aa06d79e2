"""lm-eval's tasks from local files, against lm-eval's own Hugging Face backend."""

import json
import logging
import math
import os
import random
import subprocess
import sys
from importlib import import_module

import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from kvcalib.errors import DataError, OptionError
from kvcalib.evaluation import tasks
from kvcalib.evaluation.simulator.cache import QuantisedCache
from tests.support.runs import finding, rescaled
from tests.support.tasks import (
    documents,
    engine,
    save_retrieving_model,
    saved,
    task_codes,
    task_config,
    with_tasks,
)

pytestmark = pytest.mark.slow

CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
GENERATION = {
    "output_type": "generate_until",
    "generation_kwargs": {"until": ["a1", "", "a2", "a3", "a4", " stop"], "max_gen_toks": 4},
    "filter_list": [
        {"name": "plain", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}
    ],
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """`datasets` would report each load to the hub."""
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def retriever(tmp_path_factory):
    return save_retrieving_model(tmp_path_factory.mktemp("retriever"))


def metrics(*names):
    return {"metric_list": [{"metric": name} for name in names]}


def their_scores(checkpoint, names, limit=None, folder=None):
    model = HFLM(str(checkpoint), device="cpu", dtype="float32")
    loaded = TaskManager(include_path=folder, include_defaults=False).load(names)
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(1234)
    results = lm_eval.evaluate(model, loaded, limit=limit, bootstrap_iters=0)["results"]
    return {
        (name, metric.removesuffix(",none")): score
        for name, scores in results.items()
        for metric, score in scores.items()
        if "," in metric and "_stderr" not in metric
    }


def our_scores(result):
    scores = (each for task in result.tasks for each in (task, *task.parts))
    return {(each.name, each.metric): each.reference_score for each in scores}


def test_16_bit_scores_equal_those_of_lm_evals_own_backend(sound, tiny_llama, tmp_path):
    """With a token a byte, some texts are longer than the context, and have to be cut alike."""
    rows = list(documents(6))
    rows[0]["text"] *= 5
    odd = [{"text": text, "answer": "ab é"} for text in ("", "<s>x", "space ", "long " * 120)]
    configs = [
        task_config(tmp_path, "few", rows, **CHOICE, num_fewshot=2, fewshot_split="test"),
        task_config(tmp_path, "odd", odd, output_type="loglikelihood"),
        task_config(
            tmp_path, "rolling", odd[1:], output_type="loglikelihood_rolling", doc_to_target="text"
        ),
    ]
    configs[0] |= metrics("acc_norm", "acc", "acc_mutual_info", "brier_score", "mcc")
    files = [saved(tmp_path, config) for config in configs]
    result = with_tasks(sound, tmp_path, *files, dtype="float32")
    assert our_scores(result) == pytest.approx(their_scores(tiny_llama, files), rel=1e-4)
    few, _, rolling = result.tasks
    assert (few.metric, few.outcome) == ("acc_norm", "unable")
    assert rolling.score != rolling.reference_score and not rolling.higher_is_better


@pytest.mark.parametrize("weighted", [True, False])
def test_a_group_scores_as_in_lm_eval_and_bad_scales_fail_it(
    retriever, tmp_path, weighted, monkeypatch
):
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(tmp_path / "no_others/manager.py"))
    members = [
        task_config(tmp_path, name, documents(count, seed=count), **CHOICE, **metrics("acc"))
        for name, count in (("small", 12), ("large", 90))
    ]
    mean = [{"metric": "acc", "weight_by_size": weighted}]
    group = {"group": "both", "task": ["small", members[1]], "aggregate_metric_list": mean}
    _, file = saved(tmp_path, members[0]), saved(tmp_path, group)
    checkpoint = retriever if weighted else rescaled(retriever, tmp_path / "bad", 1e7, "k_scale")
    result = with_tasks(checkpoint, tmp_path, file, task_limit=60)
    theirs = their_scores(retriever.with_name("source"), ["both"], limit=60, folder=tmp_path)
    assert our_scores(result) == pytest.approx(theirs) and 0.6 < theirs["both", "acc"] < 1
    assert [(task.name, task.questions) for task in result.tasks] == [("both", 72)]
    assert task_codes(result) == ([] if weighted else ["task-drop"])


def test_equal_questions_count_once(retriever, tmp_path, monkeypatch):
    """Though their ids, their examples and the order of their choices differ."""
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(tmp_path / "no_others/manager.py"))
    five = [row for row in documents(12) if row["label"] != 1][:5]
    turned = [row | {"choices": row["choices"][::-1], "label": 2 - row["label"]} for row in five]
    copies = [row | {"id": n} for n, row in enumerate((five + turned) * 30)]
    how = CHOICE | metrics("acc")
    configs = [
        task_config(tmp_path, "once", five, **how),
        task_config(tmp_path, "copies", copies, **how),
        task_config(tmp_path, "shots", copies, **how, num_fewshot=1, fewshot_split="test"),
        {
            "group": "twins",
            "task": [task_config(tmp_path, f"twin{n}", five, **how) for n in range(3)],
            "aggregate_metric_list": [{"metric": "acc"}],
        },
    ]
    tasks = with_tasks(retriever, tmp_path, *(saved(tmp_path, each) for each in configs)).tasks
    assert [task.questions for task in tasks] == [5] * 4
    assert tasks[0].interval == tasks[1].interval == tasks[3].interval
    assert "held" not in {task.outcome for task in tasks}


def test_an_engine_generates_as_lm_evals_own_backend_does(retriever, tmp_path):
    """The engine's cache loses the first of the three keys that may be asked for."""
    rows = list(documents(30))
    configs = [
        task_config(tmp_path, "written", rows, **GENERATION),
        task_config(tmp_path, "chosen", rows, **CHOICE, **metrics("acc")),
    ]
    files = [saved(tmp_path, config) for config in configs]
    options = engine(tmp_path, reach=14) | {"max_length": 32}
    result = with_tasks(retriever, tmp_path, files[0], "retrieval", files[1], **options)
    written, retrieval, chosen = result.tasks
    configs[0]["generation_kwargs"] = {"until": [" stop"], "max_gen_toks": 4}
    theirs = their_scores(retriever.with_name("source"), configs[:1])
    assert 0.6 < written.reference_score == theirs["written", "exact_match,plain"] < 1
    assert chosen.reference_score == written.reference_score and retrieval.reference_score == 1
    assert written.observed and written.outcome == "dropped" and not result.ok


def test_a_cache_that_gives_nan_fails_where_the_first_choice_is_always_right(
    retriever, tmp_path, monkeypatch
):
    monkeypatch.setattr(QuantisedCache, "run", lambda _, attention: attention.q * math.nan)
    rows = (row for row in documents(30) if row["label"] == 0)
    file = saved(tmp_path, task_config(tmp_path, "first", rows, **CHOICE))
    assert task_codes(with_tasks(retriever, tmp_path, file)) == ["task-drop"]


def test_lm_eval_prints_nothing_and_leaves_the_process_as_it_was(retriever, tmp_path, capfd):
    file = saved(tmp_path, task_config(tmp_path, "tiny", documents(20), **CHOICE))
    capfd.readouterr()
    state = random.getstate()
    result = with_tasks(retriever, tmp_path, file)
    assert capfd.readouterr() == ("", "")
    assert random.getstate() == state and not logging.root.manager.disable
    assert "20 questions are too few" in finding(result, "task-inconclusive").message


@pytest.mark.parametrize(
    ("config", "error", "cause"),
    [
        (GENERATION, OptionError, "generates text"),
        (CHOICE | {"unsafe_code": True}, OptionError, "runs code"),
        (CHOICE | {"doc_to_text": "{{absent}}"}, DataError, "'absent' is undefined"),
        (CHOICE | {"test_split": "other"}, DataError, "KeyError: 'other'"),
        ({"output_type": "loglikelihood", "doc_to_target": "{{''}}"}, DataError, "its answer 0"),
    ],
    ids=["generative", "unsafe", "template", "split", "no answer"],
)
def test_a_task_that_cannot_be_run_is_refused(retriever, tmp_path, config, error, cause):
    file = saved(tmp_path, task_config(tmp_path, "faulty", documents(3), **config))
    with pytest.raises(error, match=cause):
        with_tasks(retriever, tmp_path, file)


def test_a_misspelt_name_gets_the_closest(retriever, tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(tmp_path / "manager.py"))
    saved(tmp_path, task_config(tmp_path, "known", documents(3), **CHOICE))
    assert with_tasks(retriever, tmp_path, "known").tasks[0].name == "known"
    with pytest.raises(OptionError, match="The closest: retrieval"):
        with_tasks(retriever, tmp_path, "retreival")


def test_without_lm_eval_only_its_tasks_are_refused(retriever, tmp_path, monkeypatch):
    for name in list(sys.modules):
        if name.partition(".")[0] == "lm_eval":
            monkeypatch.setitem(sys.modules, name, None)
        elif name.startswith(f"{tasks.__name__}."):
            monkeypatch.delitem(sys.modules, name)
            monkeypatch.delattr(tasks, name.rpartition(".")[2])
    import_module(f"{tasks.__name__}.task_set")
    assert with_tasks(retriever, tmp_path, "retrieval", max_length=32, task_limit=1).tasks
    with pytest.raises(OptionError, match="needs lm-eval") as refusal:
        with_tasks(retriever, tmp_path, "gsm8k")
    assert "[eval]" in refusal.value.fix


def test_the_program_does_not_hide_what_a_metric_imports(sound, tmp_path):
    config = task_config(tmp_path, "few", documents(3), **CHOICE) | metrics("mcc")
    flags = ["--task", saved(tmp_path, config), "--samples", "1", "--max-length", "32", "--json"]
    command = [sys.executable, "-m", "kvcalib", "verify", sound, *flags]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert json.loads(done.stdout)["tasks"][0]["metric"] == "mcc"
