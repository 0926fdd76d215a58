"""Brings the seeds of a group, which logged at different moments, onto one learning curve."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from runner.report.runs import StoredRun
from runner.report.statistics import bootstrap

POINTS = 100

Axis = Literal["frames", "env_steps", "seconds"]


def learning_curve(runs: Sequence[StoredRun], metric: str, against: Axis) -> np.ndarray | None:
    """As `pooled`, where a run with a result is complete. None if nothing was logged."""
    series, complete = [], []
    for run in (run for run in runs if metric in run.metrics):
        frames, seconds, values = run.metrics[metric].T
        x = {"frames": frames, "env_steps": frames * run.action_repeat, "seconds": seconds}[against]
        if (known := np.isfinite(x)).any():
            series.append(np.column_stack([x, values])[known])
            complete.append(run.score(metric) is not None)
    return pooled(series, complete) if series else None


def pooled(series: Sequence[np.ndarray], complete: Sequence[bool]) -> np.ndarray:
    """From each seed's `[rows, 2]` to `[4, points]`: x, the interquartile mean, and the ends of its interval.

    Each seed gives its nearest measurement: trimming values that were interpolated would draw returns that
    no seeds had. A complete seed keeps its last value while others go on. Any other counts only as far as
    it got.
    """
    series = [_thin(xy) for xy in series]
    start = max(xy[0, 0] for xy in series)
    furthest = max((xy[:, 0] for xy in series), key=lambda x: (x[-1], len(x)))
    x = np.array([start, *furthest[furthest > start]])
    values = np.empty((len(x), len(series)))
    for seed, xy in enumerate(series):
        values[:, seed] = xy[np.abs(xy[:, 0] - x[:, None]).argmin(axis=1), 1]
        if not complete[seed]:
            values[x > xy[-1, 0], seed] = np.nan
    present = ~np.isnan(values)
    curve = np.empty((3, len(x)))
    for seeds in np.unique(present, axis=0):
        points = (present == seeds).all(axis=-1)
        curve[:, points] = bootstrap(values[points][:, seeds])
    return np.vstack([x, curve])


def _thin(xy: np.ndarray) -> np.ndarray:
    """Average neighbouring rows of a long history, as picking some of them would draw only its noise."""
    if len(xy) <= 2 * POINTS:
        return xy
    return np.array([xy[0], *(part.mean(axis=0) for part in np.array_split(xy[1:-1], POINTS)), xy[-1]])
