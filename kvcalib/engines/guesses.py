"""What a prediction assumes. Each guess is a doubt, with a way to settle it."""

from collections.abc import Iterator

from kvcalib.findings import Code, Finding, Remedy

from .launch import TITLES, is_release


def doubt(code: Code, engine: str, message: str, instead: str = "") -> Finding:
    """`instead` is a change to the launch that leaves no doubt."""
    allow = f"`--allow {code}`"
    if engine == "trtllm":  # kvcalib can neither start it nor check its live server
        fix = f"{instead} Test trtllm-serve with your own evaluation, then add {allow}.".lstrip()
    else:
        flags = () if engine == "vllm" else (f"--engine {engine}",)
        fix = Remedy("observe", flags, instead, f"Or accept it with {allow}.")
    return code.finding(message, fix, engine)


def guess(code: Code, engine: str, what: str, instead: str = "") -> Finding:
    """`what` completes "kvcalib has to guess ...". It is published: no path, and no secret."""
    return doubt(code, engine, f"kvcalib has to guess {what}.", instead)


def unmodelled_flag(engine: str, flag: str, risk: str) -> Finding:
    message = f"{flag} is not modelled, and {risk}."
    return doubt(Code.UNMODELLED_FLAG, engine, message, "Serve without it, if you can.")


def check_release(engine: str, version: str, modelled: str) -> Iterator[Finding]:
    if not is_release(version, modelled):
        title = TITLES[engine]
        message = f"{title} {version} is not modelled; this prediction is that of {modelled}."
        instead = f"If you will serve with {modelled}, give `--engine {engine}=={modelled}`."
        yield doubt(Code.UNMODELLED_VERSION, engine, message, instead)
