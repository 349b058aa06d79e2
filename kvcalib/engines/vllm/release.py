"""The vLLM release that is modelled, and releases known to misread a sound checkpoint."""

import re
from collections.abc import Iterator

from kvcalib.engines.versions import check_release
from kvcalib.findings import Code, Finding

NAME = "vllm"
MODELLED = "0.35.0"

_V1_WITHOUT_FP8 = (
    "its V1 engine accepts an fp8 cache that its attention backend cannot read, and answers "
    "with noise, raising nothing"
)
_KNOWN_FAULTS = {"0.7.1": _V1_WITHOUT_FP8, "0.7.2": _V1_WITHOUT_FP8}


def check_version(version: str) -> Iterator[Finding]:
    release = re.match(r"v?(\d+\.\d+\.\d+)", version)
    if release and (fault := _KNOWN_FAULTS.get(release[1])):
        message = f"vLLM {version} has a known fault: {fault}."
        yield Code.KNOWN_ENGINE_FAULT.finding(message, f"Use vLLM {MODELLED}.", NAME)
    else:
        yield from check_release(NAME, version, MODELLED)
