"""The typed results of `calibrate`, `verify` and `apply`."""

from .observation import Observation, ObservedLayer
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
    "Observation",
    "ObservedLayer",
    "Plan",
    "PositionQuality",
    "Quality",
    "Result",
    "ServerGap",
    "ServerInfo",
    "Subject",
    "TensorQuality",
]
