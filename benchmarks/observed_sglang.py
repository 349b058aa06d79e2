"""`verify --run` and `--server` on the real SGLang, against what kvcalib predicts of it.

    . DIR/env.sh && python -m benchmarks.observed_sglang SCRATCH [--cases NAME ...]

The cases share one GPU, and each result is kept in SCRATCH/logs. A case is right if its verdict is,
if the engine holds the scales that were predicted, and if its KL is near the predicted one.
"""

import argparse
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kvcalib
from testkit.engines.sglang import serving
from testkit.models.tiny import edit_tensors

from .live import MODEL, SOUND_CONTEXT, shrunk
from .observed import watch

SHARING = "--max-total-tokens 49152 --max-running-requests 32 --mem-fraction-static 0.9"
FP8 = "--kv-cache-dtype fp8_e4m3"
ON_TRITON = "--attention-backend triton"
TOLERANCE = 0.15
_QUIETER = 512


@dataclass(frozen=True)
class Case:
    """It must have one of the `codes`. Without any, it must pass."""

    checkpoint: Path
    line: str
    codes: tuple[str, ...] = ()
    is_kl_predicted: bool = True
    is_served: bool = False


def without_config(folder: Path, output: Path) -> Path:
    """SGLang then has nowhere to put the scales, and says nothing."""
    file = shutil.copytree(folder, output) / "config.json"
    config = json.loads(file.read_text())
    del config["quantization_config"]
    file.write_text(json.dumps(config))
    return output


def with_quiet_q(folder: Path, output: Path) -> Path:
    """The same model, with Q smaller and K larger. Only an fp8 Q at scale 1.0 loses by it."""

    def shift(tensors: dict[str, Any]) -> None:
        for name in tensors:
            if name.endswith("q_proj.weight"):
                tensors[name] /= _QUIETER
            elif name.endswith(("k_proj.weight", "k_scale")):
                tensors[name] *= _QUIETER

    for shard in shutil.copytree(folder, output).glob("*.safetensors"):
        edit_tensors(shard, shift)
    return output


def cases_in(scratch: Path, model: str, line: str) -> dict[str, Case]:
    sound, small, dropped, quiet = (scratch / n for n in ("sound", "small", "dropped", "quiet"))
    if not quiet.exists():
        kvcalib.calibrate(model, sound, engine="sglang", no_verify=True)
        shrunk(sound, small, 30)
        without_config(sound, dropped)
        with_quiet_q(sound, quiet)
    # Where a torch build does not clamp, what overflows fp8 is NaN, which may stop the engine.
    bad = ("engine-kl", "engine-failure")
    return {
        "sound": Case(sound, line),
        # It attends to a prompt's current piece in 16 bits, and so loses less than is predicted.
        "sound-triton": Case(sound, f"{FP8} {ON_TRITON}", is_kl_predicted=False),
        "too-small": Case(small, line, bad, is_kl_predicted=False),
        "dropped": Case(dropped, line, ("scale-dropped",)),
        "quiet-q": Case(quiet, line, ("engine-kl",)),
        "triton-16-bits": Case(sound, f"--kv-cache-dtype bf16 {ON_TRITON}", bad, False),
        "server": Case(sound, line, is_kl_predicted=False, is_served=True),
    }


def check(name: str, case: Case, logs: Path, python: str, samples: int) -> bool:
    line = f"{SHARING} --context-length {SOUND_CONTEXT} {case.line}".split()
    command = [sys.executable, "-m", "kvcalib", "verify", case.checkpoint, "--engine", "sglang"]
    server = serving(python, logs, ["--model-path", case.checkpoint, *line])
    with (
        server if case.is_served else nullcontext() as url,
        (logs / f"{name}.json").open("w") as out,
        (logs / f"{name}.err").open("w") as err,
    ):
        command += ["--json", "--samples", samples]
        command += ["--server", url] if url else ["--run", "--engine-python", python]
        process = subprocess.Popen(list(map(str, [*command, "--", *line])), stdout=out, stderr=err)
        addresses, alive = watch(process, kill=False)
    result = json.loads((logs / f"{name}.json").read_text())
    codes = {finding["code"] for finding in result["findings"]}
    right = bool(codes.intersection(case.codes)) if case.codes else process.returncode == 0
    right &= addresses <= {"127.0.0.1", "::1"} and not alive and "prediction-differs" not in codes
    figures = []
    if (seen := result.get("observation")) and (predicted := result.get("quality")):
        for key in ("kl", "kl_decode"):
            theirs, ours = float(seen[key]), float(predicted[key])
            figures.append(f"{key} observed {theirs:.4f}, predicted {ours:.4f}")
        near = abs(float(predicted["kl"]) - float(seen["kl"])) <= TOLERANCE * float(seen["kl"])
        right &= near or not case.is_kl_predicted
    else:
        right &= not case.is_kl_predicted
    contained = f"listened on {sorted(addresses)}, and left {alive} processes"
    words = "right" if right else "WRONG", f"status {process.returncode}", *figures, contained
    print(f"{name}: {'; '.join(words)}; {sorted(codes)}", flush=True)
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--logs", type=Path, help="default: SCRATCH/logs")
    parser.add_argument("--python", default=sys.executable, help="one that has SGLang")
    parser.add_argument("--flags", default="", help="more for SGLang, such as another backend")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--cases", nargs="*", metavar="NAME")
    options = parser.parse_args()
    (logs := options.logs or options.scratch / "logs").mkdir(parents=True, exist_ok=True)
    cases = cases_in(options.scratch, options.model, f"{FP8} {options.flags}")
    names = cases if options.cases is None else options.cases
    with ThreadPoolExecutor(len(cases)) as pool:
        alike = logs, options.python, options.samples
        runs = [pool.submit(check, name, cases[name], *alike) for name in names]
    sys.exit(not all(run.result() for run in runs))


if __name__ == "__main__":
    main()
