"""The exception family: each means that a job could not be done (exit status 2)."""

from kvcalib.findings import OBSERVE, Code, Finding

# Remedies that several faults share.
MATCH_CONFIG = "Use the config.json that belongs to these weights."
CHECK_SHARDS = "Check that the shards are complete and that config.json belongs to them."


class KvcalibError(Exception):
    """Names the fault in its message and the remedy in `fix`."""

    code = Code.INTERNAL_ERROR

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message)
        self.fix = fix

    @property
    def finding(self) -> Finding:
        return self.code.finding(str(self), self.fix)


class OptionError(KvcalibError):
    code = Code.BAD_OPTION


class CheckpointError(KvcalibError):
    code = Code.BAD_CHECKPOINT


class DataError(KvcalibError):
    code = Code.BAD_DATA


class UnsupportedError(KvcalibError):
    code = Code.UNSUPPORTED


class UnreadableWeights(UnsupportedError):
    """Only the engine can run these weights. `calibrate` says where else to get their scales."""

    def __init__(self, message: str, fix: str = OBSERVE) -> None:
        super().__init__(message, fix)


class ActivationError(KvcalibError):
    code = Code.NON_FINITE_ACTIVATION


class DeviceError(KvcalibError):
    code = Code.DEVICE_FAILURE


class OutputError(KvcalibError):
    code = Code.CANNOT_WRITE


class ServerError(KvcalibError):
    code = Code.SERVER_UNUSABLE


class EngineError(KvcalibError):
    code = Code.ENGINE_UNUSABLE
