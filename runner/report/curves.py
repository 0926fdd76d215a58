"""Brings the seeds of a group, which logged at different moments, onto one learning curve."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from runner.report.runs import StoredRun
from runner.report.statistics import bootstrap

POINTS = 100


def learning_curve(
    runs: Sequence[StoredRun], metric: str, against: Literal["frames", "seconds"]
) -> np.ndarray | None:
    """`[4, points]`: x, the interquartile mean, and the ends of its interval. None if nothing was logged.

    Each seed gives its nearest measurement: trimming values that were interpolated would draw returns that
    no seeds had. A run with a result keeps it while slower seeds go on. Any other counts only as far as
    it got.
    """
    columns = [0 if against == "frames" else 1, 2]
    logged = [(run, run.metrics[metric][:, columns]) for run in runs if metric in run.metrics]
    series = [(run, _thin(xy[np.isfinite(xy[:, 0])])) for run, xy in logged if np.isfinite(xy[:, 0]).any()]
    if not series:
        return None
    start = max(xy[0, 0] for _, xy in series)
    furthest = max((xy[:, 0] for _, xy in series), key=lambda x: (x[-1], len(x)))
    x = np.array([start, *furthest[furthest > start]])
    values = np.empty((len(x), len(series)))
    for seed, (run, xy) in enumerate(series):
        values[:, seed] = xy[np.abs(xy[:, 0] - x[:, None]).argmin(axis=1), 1]
        if run.score(metric) is None:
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
