"""The typed results of `calibrate`, `verify`, `compare` and `apply`."""

from .candidate import Candidate, Speed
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
from .task import TaskResult, TaskScore

__all__ = [
    "Advice",
    "Candidate",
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
    "Speed",
    "Subject",
    "TaskResult",
    "TaskScore",
    "TensorQuality",
]
