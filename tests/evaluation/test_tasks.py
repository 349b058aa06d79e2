"""`--task retrieval`, and the comparison that every task's scores go through."""

import json
import math
import re

import numpy as np
import pytest
import transformers
from scipy import stats

import kvcalib
from kvcalib.errors import OptionError
from kvcalib.evaluation.figures import student_t
from kvcalib.evaluation.gates.tasks import judge_tasks
from kvcalib.evaluation.simulator import tasks as forward
from kvcalib.evaluation.tasks.paired import Marks, compared
from kvcalib.evaluation.tasks.questions import Replies
from kvcalib.evaluation.tasks.retrieval import DEPTHS, Retrieval
from kvcalib.report.document import render_page
from kvcalib.report.tasks import task_table
from tests.support.runs import codes, enough_rows, finding, rescaled
from tests.support.tasks import VALUES, engine, save_retrieving_model, task_codes, with_tasks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def retriever(tmp_path_factory):
    return save_retrieving_model(tmp_path_factory.mktemp("retriever"))


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return transformers.AutoTokenizer.from_pretrained(tiny_llama)


def test_sound_scales_pass(retriever, tmp_path):
    result = with_tasks(retriever, tmp_path, "retrieval", task_limit=4)
    (task,) = json.loads(json.dumps(result.to_json()))["tasks"]
    assert not task_codes(result) and not task["observed"]
    assert (task["name"], task["questions"], task["outcome"]) == ("retrieval", 440, "held")
    low, high = task["interval"]
    assert low < task["score"] - task["reference_score"] < high and task["score"] > 0.9
    assert {part["length"] for part in task["parts"]} == {None, 256, 512}
    assert "Retrieval by depth and length" in render_page(result, "model")


def test_bad_scales_fail_and_are_paired_with_the_same_16_bit_answers(
    retriever, tmp_path, monkeypatch
):
    bad = rescaled(retriever, tmp_path / "bad", 1e7, "k_scale")
    options = {"task_limit": 3, "max_length": 128}
    (sound,) = with_tasks(retriever, tmp_path, "retrieval", **options).tasks
    monkeypatch.setattr(forward, "_BATCHES_A_PASS", 0)  # a pass for each row
    result = with_tasks(bad, tmp_path, "retrieval", reference=retriever, **options)
    assert "task-drop" in codes(result) and result.tasks[0].score < 0.3
    assert result.tasks[0].reference_score == sound.reference_score > 0.9


def test_a_model_that_cannot_retrieve_is_never_confirmed(sound, tmp_path):
    options = {"data": enough_rows(tmp_path / "rows.jsonl"), "task_limit": 1}
    result = with_tasks(sound, tmp_path, "retrieval", **options)
    assert "tells nothing" in finding(result, "task-inconclusive").message
    assert result.verdict == "UNCONFIRMED" and "task-inconclusive" in codes(result, "doubt")


def test_a_task_that_could_not_run_is_never_confirmed(sound, tmp_path):
    result = with_tasks(sound, tmp_path, "retrieval", **engine(tmp_path, start="raise"))
    assert result.tasks is None and "No task" in finding(result, "task-inconclusive").message


def test_an_engine_that_forgets_the_start_of_long_rows_fails_there_only(retriever, tmp_path):
    options = engine(tmp_path, reach=400) | {"task_margin": 0.2}
    result = with_tasks(retriever, tmp_path, "retrieval", **options)
    (task,) = result.tasks
    assert task.observed and task.reference_score == 1 and task.outcome == "held"
    assert "(511 tokens, depth 0-20%)" in finding(result, "task-drop").message
    assert {part.score for part in task.parts if part.length == 256} == {1}
    assert task_table(result.tasks).failed == [1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"task": "retrieval", "static": True}, "--task"),
        ({"task_margin": 0.1}, "--task-margin is for a task"),
        ({"task": "retrieval", "task_margin": 0}, "task-margin is 0"),
        ({"task": "absent.yaml"}, "no task file"),
        ({"task": "retrieval", "max_length": 16, "device": "cpu"}, "no room for a note"),
    ],
    ids=str,
)
def test_bad_options_are_refused(sound, options, cause):
    with pytest.raises(OptionError, match=cause):
        kvcalib.verify(sound, **options)


@pytest.mark.parametrize("longest", [400, 497, 1023, 5000])
def test_each_answer_is_a_value_of_a_note_that_stands_once_at_its_depth(tokenizer, longest):
    """With a token a byte, a note takes 180."""
    task = Retrieval.of(tokenizer, longest, rows=5, seed=longest)
    assert max(len(row.ids) for row in task.questions.forced) == longest
    assert {answer.depth for answer in task.answers} == set(DEPTHS)
    for answer in task.answers:
        row = task.questions.forced[answer.row]
        text, asked = map(tokenizer.decode, np.split(row.ids, [row.start]))
        value = tokenizer.decode(row.ids[row.start :][answer.tokens])
        (note,) = re.findall(rf"Delivery note .*{value}\b.*\n", asked)
        assert (value[1:] in VALUES or value[1:].isdigit()) and text.count(note) == 1
        assert len(row.ids) == answer.length and text.startswith("<s>")
        if answer.length == 5000:
            middle = (DEPTHS.index(answer.depth) + 0.5) / len(DEPTHS)
            assert text.index(note) / len(text) == pytest.approx(middle, abs=0.15)
            assert len(set(re.findall(r"Delivery note for \w+", text))) == len(DEPTHS)


def test_retrieval_needs_no_text_of_its_length(tokenizer):
    task = Retrieval.of(tokenizer, 131_072, rows=1, seed=0)
    assert [len(row.ids) for row in task.questions.forced] == [16_384, 32_768, 65_536, 131_072]


def judged(task, ours, reference):
    """Each is a function that says whether an answer is found."""

    def marks(finds):
        rows = [np.ones(len(row.ids) - row.start, bool) for row in task.questions.forced]
        for answer in task.answers:
            rows[answer.row][answer.tokens.stop - 1] = finds(answer)
        return task.mark(Replies([], rows))[0]

    result = compared(marks(ours), marks(reference), 0.05, "vllm", False)
    return result, list(judge_tasks(["retrieval"], [result]))


@pytest.fixture(scope="module")
def long_task(tokenizer):
    return Retrieval.of(tokenizer, 8192, rows=16, seed=0)


def test_a_length_that_the_16_bit_model_cannot_do_is_named(long_task):
    result, (doubt,) = judged(long_task, *[lambda answer: answer.length < 8192] * 2)
    assert result.outcome == "held" and doubt.code == "task-inconclusive"
    assert "nothing at 8,192 tokens" in doubt.message and "--max-length 4096" in doubt.fix


def test_a_drop_fails_even_where_the_16_bit_model_is_weak(long_task):
    _, (error,) = judged(long_task, lambda _: False, lambda answer: answer.depth == DEPTHS[0])
    assert error.code == "task-drop"


def test_a_part_that_falls_within_the_noise_is_not_said_to_hold(long_task):
    def finds(answer):
        return (answer.length, answer.depth) != (8192, DEPTHS[0]) or answer.row % 8

    result, findings = judged(long_task, finds, lambda _: True)
    fallen = [(part.name, part.outcome) for part in result.parts if part.outcome != "held"]
    assert fallen == [("8,192 tokens, depth 0-20%", "noisy")] and not findings


def test_chance_seldom_fails_one_of_many_parts(long_task):
    random = np.random.default_rng(0)
    trials = (judged(long_task, *[lambda _: random.random() < 0.8] * 2) for _ in range(20))
    assert sum(each.code == "task-drop" for _, found in trials for each in found) <= 1


def one(ours, reference, margin=0.05, metric="acc", **how):
    marks = ([Marks("task", metric, items, **how)] for items in (ours, reference))
    return compared(*marks, margin, "vllm", False)


@pytest.mark.parametrize(
    ("count", "lost", "gained", "outcome"),
    [
        (1, 0, 0, "unclear"),
        (1, 1, 0, "unclear"),
        (10, 0, 0, "unclear"),
        (10, 10, 0, "dropped"),
        (40, 4, 1, "unclear"),
        (100, 0, 0, "held"),
        (100, 0, 30, "held"),
        (1000, 30, 0, "held"),
        (1000, 80, 10, "dropped"),
    ],
)
def test_a_drop_has_to_be_beyond_both_noise_and_margin(count, lost, gained, outcome):
    reference = [1] * (count - gained) + [0] * gained
    assert one([0] * lost + [1] * (count - lost), reference).outcome == outcome


def test_the_interval_of_an_accuracy_stays_within_what_is_possible():
    assert one([0, 1], [1, 1]).interval == (-1, 1)


def test_the_advised_margin_accepts_the_drop():
    runs = [0] * 70 + [1] * 930, [1] * 1000
    (error,) = judge_tasks(["task"], [one(*runs)])
    assert one(*runs, float(re.search(r"--task-margin ([\d.]+)", error.fix)[1])).outcome == "held"


@pytest.mark.parametrize("worse", [3.0, 1000.0, math.nan])
def test_a_ruined_perplexity_fails(worse):
    losses = np.random.default_rng(0).exponential(size=(2, 20))
    how = {"aggregate": lambda own: math.exp(np.mean(own)), "higher_is_better": False}
    runs = (losses[0] + worse * (1 + losses[1])).tolist(), losses[0].tolist()
    assert one(*runs, metric="perplexity", **how).outcome == "dropped"
    assert one(runs[1], runs[1], metric="perplexity", **how).outcome == "held"


def test_the_interval_covers_the_true_change_when_rows_fail_together():
    random, rows, covered = np.random.default_rng(0), np.arange(200) // 10, 0
    for _ in range(200):
        ours = random.random(200) > random.uniform(0, 0.6, 20)[rows]
        low, high = one(ours.tolist(), [1] * 200, rows=rows.tolist()).interval
        covered += low < -0.3 < high
    assert 184 <= covered <= 198


@pytest.mark.parametrize("freedom", [1, 2, 7, 63])
@pytest.mark.parametrize("risk", [0.05, 0.0005])
def test_students_t_is_scipys(freedom, risk):
    assert student_t(risk, freedom) == pytest.approx(stats.t.isf(risk / 2, freedom), rel=1e-3)
