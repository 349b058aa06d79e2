"""The remedies that findings of several engines share.

`calibrate`, `verify` and `apply` all print these, so a flag always comes with its command.
"""

# `remedies` completes these two for the chosen engines, or replaces one that would not work.
RECALIBRATE = "Run `kvcalib calibrate CHECKPOINT -o OUT`."
REPAIR = "Run `kvcalib apply CHECKPOINT CHECKPOINT -o OUT`."

CHECK_LIVE = "Check the running engine with `kvcalib verify CHECKPOINT --server URL`."
OBSERVE = "Let your own vLLM answer, with `kvcalib verify CHECKPOINT --run`."
CORRECT = "Correct the quantisation config, or export the checkpoint again."
DEFAULT_CACHE = (
    "Run `kvcalib verify` without --kv-cache-dtype, and serve with the command that it prints."
)
MEASURE_AT_ONE = "The measured check runs at 1.0, and says whether that is safe for this model."
OTHER_WEIGHTS = "Use unquantised, compressed-tensors, fp8, ModelOpt or Quark weights."


def verify_with(flag: str, value: object) -> str:
    """The remedy for a launch that fails, where this value of a flag is known to work."""
    return f"Run `kvcalib verify CHECKPOINT {flag} {value}`, and serve with its command."
