"""The exception family: each means that a job could not be done (exit status 2)."""

from .report.findings import Finding

# Remedies that several faults share.
CALIBRATE_UNQUANTISED = (
    "Calibrate the unquantised model, then move its scales with `kvcalib apply`."
)
MATCH_CONFIG = "Use the config.json that belongs to these weights."
CHECK_SHARDS = "Check that the shards are complete and that config.json belongs to them."


class KvcalibError(Exception):
    """Names the fault in its message and the remedy in `fix`."""

    code = "internal-error"

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message)
        self.fix = fix

    @property
    def finding(self) -> Finding:
        return Finding(self.code, "error", str(self), self.fix)


class OptionError(KvcalibError):
    code = "bad-option"


class CheckpointError(KvcalibError):
    code = "bad-checkpoint"


class DataError(KvcalibError):
    code = "bad-data"


class UnsupportedError(KvcalibError):
    code = "unsupported"


class ActivationError(KvcalibError):
    code = "non-finite-activation"


class DeviceError(KvcalibError):
    code = "device-failure"


class OutputError(KvcalibError):
    code = "cannot-write"


class ServerError(KvcalibError):
    code = "server-unusable"
