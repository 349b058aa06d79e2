"""Whether the release that the user names is the one that an engine's model describes."""

from collections.abc import Iterator

from kvcalib.findings import Code, Finding

from .refusal import TITLES

CHECK_LIVE = "Check the running engine with `kvcalib verify --server`."


def is_release(version: str, modelled: str) -> bool:
    return version.removeprefix("v").partition("+")[0] == modelled


def check_release(engine: str, version: str, modelled: str) -> Iterator[Finding]:
    if not is_release(version, modelled):
        message = (
            f"{TITLES[engine]} {version} is not modelled; this prediction is that of {modelled}."
        )
        yield Code.UNMODELLED_VERSION.finding(message, CHECK_LIVE, engine)
