"""Where a launch line stops SGLang, and the flags that are modelled at some values only."""

from collections.abc import Iterator

from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.engines.guesses import unmodelled_flag
from kvcalib.engines.launch import CORRECT_LINE, Launch, is_release
from kvcalib.engines.length import check_limit
from kvcalib.engines.overrides import Overrides
from kvcalib.engines.startup import LoadFailure, has_experts
from kvcalib.findings import Finding

from .launch import SCALE_FILE_FLAG
from .release import NAME, Backend, Release, parser

_DRAFT_SIZES = (
    "--speculative-num-steps",
    "--speculative-eagle-topk",
    "--speculative-num-draft-tokens",
)


def line_failure(release: Release, checkpoint: Checkpoint, launch: Launch) -> LoadFailure | None:
    """Another release may have other flags."""
    if not is_release(launch.version or release.version, release.version):
        return None
    for fault in filter(None, map(parser().fault, launch.line.typed if launch.line else ())):
        return LoadFailure(fault, CORRECT_LINE)
    knows_shapes = launch.is_on("--max-lora-rank") and launch.is_on("--lora-target-modules")
    if launch.is_on("--enable-lora") and not (launch.is_on("--lora-paths") or knows_shapes):
        reason = "--enable-lora needs --lora-paths, or --max-lora-rank and --lora-target-modules"
        return LoadFailure(reason, CORRECT_LINE)
    if Overrides(checkpoint, NAME, launch).is_known:
        return next(check_limit(checkpoint, NAME, launch.max_length or 0), None)
    return None


def line_doubts(
    checkpoint: Checkpoint, launch: Launch, method: str | None, backend: Backend
) -> Iterator[Finding]:
    """`method` is SGLang's name for the checkpoint's format."""
    for name, flag in {flag.name: flag for flag in launch.flags}.items():
        if not _is_modelled(name, checkpoint, launch, method, backend):
            yield unmodelled_flag(NAME, flag.shell(), "may stop SGLang or change the cache")


def _is_modelled(
    name: str, checkpoint: Checkpoint, launch: Launch, method: str | None, backend: Backend
) -> bool:
    decoder, value = checkpoint.decoder, " ".join(launch.texts_of(name))
    splits_ranks = value.isdecimal() and int(value) > 0 and launch.tp % int(value) == 0
    match name:
        case "--dtype":
            return value in ("auto", decoder.dtype)
        case "--quantization":
            return value == method
        case "--ep-size":
            return value == "1" or (splits_ranks and has_experts(checkpoint))
        case "--attn-dp-size":  # it changes which ranks read a scale file, and for which size
            return splits_ranks and not launch.is_on(SCALE_FILE_FLAG)
        case "--page-size":
            return value == "1" or (backend.name == "fa3" and value in ("16", "32", "64"))
        case "--speculative-algorithm":
            return value.upper() in ("EAGLE", "NEXTN") and _checks_mtp(checkpoint, launch, backend)
    return True


def _checks_mtp(checkpoint: Checkpoint, launch: Launch, backend: Backend) -> bool:
    """fa3 checks a chain of drafted tokens as it does a prompt, with the same scales.

    The draft would read a scale file too. arg_groups/speculative_hook.py takes all sizes or none.
    """
    steps, width, tokens = map(launch.texts_of, _DRAFT_SIZES)
    is_chain = bool(steps and tokens and width == ["1"]) or not (steps or width or tokens)
    is_own = bool(checkpoint.decoder.draft) and not launch.is_on(SCALE_FILE_FLAG)
    return is_chain and is_own and backend.name == "fa3"
