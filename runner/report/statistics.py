"""The interquartile mean and the probability of improvement, with their bootstrap intervals."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
PERCENTILES = (2.5, 97.5)

ScoresByTask = Sequence[Sequence[float]]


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
    kept = _kept_by_resamples(values.shape[-1])
    low, high = np.percentile(np.sort(values, axis=-1) @ kept.T / kept[0].sum(), PERCENTILES, axis=-1)
    return np.stack([interquartile_mean(values), low, high])


@lru_cache(maxsize=16)
def _kept_by_resamples(seeds: int) -> np.ndarray:
    """`[resamples, seeds]`: how often the middle half of each resample holds the seed of each rank.

    That depends on no value, so a whole curve needs one matrix multiplication and no sort per resample.
    """
    draws = np.sort(np.random.default_rng(0).integers(seeds, size=(RESAMPLES, seeds)))
    middle = draws[:, seeds // 4 : seeds - seeds // 4]
    return np.array([np.bincount(ranks, minlength=seeds) for ranks in middle], dtype=float)


def estimate(values: Sequence[float | None]) -> ConfidenceInterval | None:
    """Of the values that are known, in whatever order they come; None if none is."""
    known = [value for value in values if value is not None]
    return ConfidenceInterval(*bootstrap(np.array(known, dtype=float)).tolist()) if known else None


def stratified_interquartile_mean(scores: ScoresByTask) -> ConfidenceInterval:
    """Over the runs of all tasks, each task weighing the same. Runs are resampled within their task.

    With as many runs on each task, it is the plain interquartile mean of them all.
    """
    values = np.concatenate([np.sort(task) for task in scores])
    order, trimmed = np.argsort(values), len(values) // 4 / len(values)
    generator = np.random.default_rng(0)
    weights = np.hstack([_shares(len(task), generator) for task in scores])[:, order] / len(scores)
    kept = np.diff(weights.cumsum(axis=1).clip(trimmed, 1 - trimmed), prepend=trimmed)
    return _interval(kept @ values[order] / (1 - 2 * trimmed))


def probability_of_improvement(ours: ScoresByTask, theirs: ScoresByTask) -> ConfidenceInterval:
    """That a run of ours scores higher than a run of theirs on a task picked at random. A tie counts half."""
    generator, by_task = np.random.default_rng(0), []
    for x, y in zip(ours, theirs, strict=True):
        wins = (1 + np.sign(np.subtract.outer(np.sort(x), np.sort(y)))) / 2
        by_task.append((_shares(len(x), generator) @ wins * _shares(len(y), generator)).sum(axis=1))
    return _interval(np.mean(by_task, axis=0))


def _shares(runs: int, generator: np.random.Generator) -> np.ndarray:
    """`[1 + resamples, runs]`: each run's share of the sample itself, and then of each resample."""
    return np.vstack([np.ones(runs), generator.multinomial(runs, np.full(runs, 1 / runs), RESAMPLES)]) / runs


def _interval(statistics: np.ndarray) -> ConfidenceInterval:
    return ConfidenceInterval(float(statistics[0]), *np.percentile(statistics[1:], PERCENTILES).tolist())
