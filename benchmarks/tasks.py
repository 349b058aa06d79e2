"""`--task` on a GPU, on kvcalib's own path and in the real vLLM: sound scales must pass, and bad
ones fail. Those named "half" are half as large as amax / 448.

    python -m benchmarks.tasks SCRATCH [--model MODEL] [--setup '. DIR/env.sh']

The cases share one GPU, and each result is kept in SCRATCH/logs. lm-eval's own Hugging Face
backend runs beside them, and the 16-bit scores of the word problems are held to its scores.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

import kvcalib

from .live import EAGER, shrunk
from .observed import interpreter

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_SHARING = "--gpu-memory-utilization 0.05 --kv-cache-memory-bytes 1500000000 --max-num-seqs 64"
_PEER = "lm-eval"
_PEER_TOLERANCE = 0.03  # two bfloat16 runs differ on a few close calls


@dataclass(frozen=True)
class Case:
    checkpoint: Path
    flags: tuple[object, ...]
    drops: bool = False


def word_problems(count: int, seed: int) -> Iterator[dict[str, Any]]:
    """In GSM8K's form, and easy enough for a small model."""
    generator = random.Random(seed)
    for _ in range(count):
        name = generator.choice(["Ann", "Ben", "Kim", "Lee", "Sam", "Tom"])
        things = generator.choice(["apples", "books", "coins", "eggs", "pens", "stamps"])
        had, more = generator.randrange(10, 90), generator.randrange(2, 30)
        total = had + more
        choices = generator.sample([total, total + 10, total - 1, total + 2], 4)
        yield {
            "question": f"{name} has {had} {things} and buys {more} more. How many are there now?",
            "answer": f"There are {had} + {more} = {total} {things}.\n#### {total}",
            "choices": list(map(str, choices)),
            "label": choices.index(total),
        }


def task_files(folder: Path, count: int) -> list[Path]:
    """The problems as a generative task, and as one of multiple choice."""
    splits = {"train": word_problems(20, seed=0), "test": word_problems(count, seed=1)}
    for split, rows in splits.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {split: str(folder / f"{split}.jsonl") for split in splits}
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
        "fewshot_split": "train",
        "test_split": "test",
        "num_fewshot": 3,
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    last_line = [{"function": "regex", "regex_pattern": r"#### (\d+)"}, {"function": "take_first"}]
    tasks = {
        "sums_written": {
            "output_type": "generate_until",
            "doc_to_target": "answer",
            "generation_kwargs": {"until": ["Question:"], "max_gen_toks": 48},
            "filter_list": [{"name": "last-line", "filter": last_line}],
            "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["(?s).*#### "]}],
        },
        "sums_chosen": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": "label",
            "num_fewshot": 1,
            "metric_list": [{"metric": "acc"}],
        },
    }
    for name, own in tasks.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | shared | own))
    return [folder / f"{name}.yaml" for name in tasks]


def cases_in(options: argparse.Namespace, files: list[Path]) -> dict[str, Case]:
    scratch, sound = options.scratch, options.scratch / "sound"
    if not sound.exists():
        kvcalib.calibrate(options.model, sound, no_verify=True)
    if not (exact := scratch / "amax").exists():
        kvcalib.calibrate(options.model, exact, method="amax", headroom=1, no_verify=True)
    half, small = shrunk(exact, scratch / "half", 2), shrunk(sound, scratch / "small-30", 30)
    # The engine's KL is another benchmark's subject, so it gets little text here.
    (text := scratch / "text.txt").write_text(" ".join(r["answer"] for r in word_problems(8, 2)))
    python = interpreter(scratch / "python", options.setup)
    run = ("--data", text, "--run", "--engine-python", python, "--", EAGER, *_SHARING.split())
    retrieval = ("--task", "retrieval", "--max-length", options.max_length)
    fewer = ("--task-limit", 8)  # an eager engine takes a long row in many slow steps
    written, chosen = (("--task", file) for file in files)
    return {
        "retrieval": Case(sound, retrieval),
        "retrieval-half": Case(half, retrieval, drops=True),
        "retrieval-30x-small": Case(small, retrieval, drops=True),
        "retrieval-run": Case(sound, (*retrieval, *fewer, *run)),
        "retrieval-run-half": Case(half, (*retrieval, *fewer, *run), drops=True),
        "sums": Case(sound, chosen),
        "sums-run": Case(sound, (*written, *chosen, *run)),
        "sums-run-30x-small": Case(small, (*written, *run), drops=True),
    }


def peer(model: str, files: list[Path], device: str) -> None:
    """Print each task's score by lm-eval's own backend."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    loaded = TaskManager(include_defaults=False).load(list(map(str, files)))
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(1234)
    results = lm_eval.evaluate(HFLM(model, device=device, batch_size=64), loaded)["results"]
    scores = {name: next(v for k, v in own.items() if "," in k) for name, own in results.items()}
    print(json.dumps(scores))


def output_of(name: str, command: list[object], logs: Path, seconds: int) -> tuple[Any, float]:
    """Its JSON, or nothing if it gave none, and how long it took."""
    start, file = time.monotonic(), logs / f"{name}.json"
    with file.open("w") as out, file.with_suffix(".err").open("w") as err:
        try:
            subprocess.run(list(map(str, command)), stdout=out, stderr=err, timeout=seconds)
            return json.loads(file.read_text()), time.monotonic() - start
        except (subprocess.TimeoutExpired, ValueError):
            return {}, time.monotonic() - start


def report(name: str, case: Case, result: Any, seconds: float, theirs: dict[str, float]) -> bool:
    tasks, codes = result.get("tasks") or [], {f["code"] for f in result.get("findings", ())}
    found = {code for code in codes if code.startswith("task-")}
    right = bool(tasks) and (found == {"task-drop"} if case.drops else not found)
    lines = []
    for task in tasks:
        low, high = task["interval"] or (float("nan"),) * 2
        line = (
            f"{task['name']}: {task['score']:.3f}, 16-bit {task['reference_score']:.3f}, "
            f"{low:+.3f} to {high:+.3f}, {task['questions']} questions, {task['outcome']}"
        )
        if task["name"] != "retrieval":
            other = theirs.get(task["name"], float("nan"))
            right &= abs(task["reference_score"] - other) <= _PEER_TOLERANCE
            line += f"; lm-eval's own {other:.3f}"
        lines.append(line)
        lines += (
            f"  {part['name']}: {part['score']:.3f}, 16-bit {part['reference_score']:.3f}"
            for part in task["parts"]
            if not (case.drops or (part["length"] and part["depth"]))
        )
    verdict = f"ok {result.get('ok')}, confirmed {result.get('confirmed')}"
    print(f"{name}: {'right' if right else 'WRONG'} in {seconds:.0f} s; {verdict}; {sorted(codes)}")
    print(*(f"    {line}" for line in lines), sep="\n", flush=True)
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=lambda path: Path(path).resolve())
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--setup", default="", help="shell code that puts vLLM on python3's path")
    parser.add_argument("--max-length", type=int, default=8192)
    parser.add_argument("--problems", type=int, default=400)
    parser.add_argument("--seconds", type=int, default=300, help="the most that a case may take")
    parser.add_argument("--cases", nargs="+", metavar="NAME")
    parser.add_argument("--peer-device", default="cuda")
    parser.add_argument("--peer", nargs="+", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return peer(options.model, options.peer, options.peer_device)
    (logs := options.scratch / "logs").mkdir(parents=True, exist_ok=True)
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or `datasets` reports each local file's load
    files = task_files(options.scratch, options.problems)
    with ThreadPoolExecutor(16) as pool:
        again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--peer", *files]
        theirs = pool.submit(output_of, _PEER, again, logs, options.seconds)
        cases, runs = cases_in(options, files), {}
        for name in options.cases or cases:
            command = [sys.executable, "-m", "kvcalib", "verify", cases[name].checkpoint, "--json"]
            command += ["--report", logs / f"{name}.html", *cases[name].flags]
            runs[name] = pool.submit(output_of, name, command, logs, options.seconds)
        right = [report(n, cases[n], *run.result(), theirs.result()[0]) for n, run in runs.items()]
    sys.exit(not all(right))


if __name__ == "__main__":
    main()
