"""Write the table of one release of an engine, from that release's own code. It needs no GPU.

    python -m survey vllm==0.36.0 SCRATCH [--with REQUIREMENT]...
    python -m survey sglang SCRATCH

Or try kvcalib on every model type in the installed transformers:

    python -m survey transformers SCRATCH

SCRATCH takes about 15 GB. The environment and the tiny models in it are used again.
"""

import argparse
import os
from contextlib import ExitStack, closing
from pathlib import Path

from . import environment, sglang, vllm
from .loader import WORKERS, Loader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("release", metavar="vllm==VERSION | sglang | transformers")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--with", dest="pins", action="append", default=[], metavar="REQUIREMENT")
    options = parser.parse_args()
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an engine is imported a dozen times
    if options.release == "transformers":
        return _sweep(options.scratch / "transformers")
    name, _, version = options.release.partition("==")
    if (name, bool(version)) not in (("vllm", True), ("sglang", False)):
        parser.error("give vllm==VERSION, or sglang for the release that its loader is built for")
    scratch = options.scratch.resolve() / options.release.replace("==", "-")
    if name == "vllm":
        python = environment.build_vllm(scratch, version, options.pins)
    else:
        python = environment.build_sglang(scratch)
    with ExitStack() as stack:
        started = (Loader(python, name, scratch / "loader.log") for _ in range(WORKERS))
        loaders = [stack.enter_context(closing(loader)) for loader in started]
        table = (vllm if name == "vllm" else sglang).survey(python, scratch, loaders)
    own = table["own"]
    surveyed = {name for alike in own["loaders"] for name in alike["architectures"]}
    confirmed, unconfirmed = surveyed - own["unconfirmed"].keys(), own["unconfirmed"]
    print(f"{len(confirmed)} architectures are confirmed, and {len(unconfirmed)} are not.")
    for name in sorted(surveyed - confirmed):
        print(f"{name}: {unconfirmed[name]}")


def _sweep(scratch: Path) -> None:
    from . import models

    outcomes = []
    for outcome in models.sweep(scratch):
        outcomes.append(outcome)
        served = " (served)" * outcome.served
        print(f"{outcome.model_type}{served}: {outcome.result}. {outcome.reason}", flush=True)
    print(*models.summary(outcomes), sep="\n")
    raise SystemExit(any(outcome.result == models.FAULT for outcome in outcomes))


if __name__ == "__main__":
    main()
