"""Factors that scale a setting as the run goes from progress 0 to progress 1."""

from __future__ import annotations

import math
from collections.abc import Callable

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: 0.5 * (1.0 + math.cos(math.pi * progress)),
}


def progress(frames: int, total_frames: int) -> float:
    """From 0 to 1. An endless run stays at 0."""
    return min(max(frames / total_frames, 0.0), 1.0) if total_frames > 0 else 0.0
