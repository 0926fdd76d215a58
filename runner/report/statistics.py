"""The interquartile mean over seeds, and its bootstrap interval."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000


class ConfidenceInterval(NamedTuple):
    value: float
    low: float
    high: float


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean along the last axis, less the lowest and the highest quarter, each rounded down."""
    count = values.shape[-1]
    return np.sort(values, axis=-1)[..., count // 4 : count - count // 4].mean(axis=-1)


def bootstrap(values: np.ndarray) -> np.ndarray:
    """`[..., seeds]` to `[3, ...]`: the interquartile mean and the ends of its 95% percentile interval."""
    seeds = values.shape[-1]
    draws = np.random.default_rng(0).integers(seeds, size=(RESAMPLES, seeds))
    low, high = np.percentile(interquartile_mean(values[..., draws]), [2.5, 97.5], axis=-1)
    return np.stack([interquartile_mean(values), low, high])


def estimate(values: Sequence[float | None]) -> ConfidenceInterval | None:
    """Of the values that are known, in whatever order they come; None if none is."""
    known = sorted(value for value in values if value is not None)
    return ConfidenceInterval(*bootstrap(np.array(known, dtype=float)).tolist()) if known else None
