"""The typed results of `calibrate`, `verify` and `apply`."""

from .quality import (
    Advice,
    HeadQuality,
    KindQuality,
    LayerCost,
    LayerQuality,
    Limits,
    PositionQuality,
    Quality,
    TensorQuality,
)
from .result import Plan, Result, Subject
from .server import ServerGap, ServerInfo

__all__ = [
    "Advice",
    "HeadQuality",
    "KindQuality",
    "LayerCost",
    "LayerQuality",
    "Limits",
    "Plan",
    "PositionQuality",
    "Quality",
    "Result",
    "ServerGap",
    "ServerInfo",
    "Subject",
    "TensorQuality",
]
