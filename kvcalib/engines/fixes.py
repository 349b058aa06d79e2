"""The remedies that findings of several engines share."""

MEASURE_AT_ONE = "The measured check runs at 1.0, and says whether that is safe for this model."
OTHER_WEIGHTS = "Use unquantised, compressed-tensors, fp8, ModelOpt or Quark weights."
RECALIBRATE = "Run `kvcalib calibrate` on this checkpoint."
REPAIR = "Run `kvcalib apply` with this checkpoint as both SOURCE and MODEL."
CORRECT = "Correct the quantisation config, or export the checkpoint again."
CHECK_LIVE = "Check the running engine with `kvcalib verify --server`."
