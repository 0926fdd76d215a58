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

    A run with a result keeps it while slower seeds go on. Any other counts only as far as it got.
    """
    columns = [0 if against == "frames" else 1, 2]
    logged = [(run, run.metrics[metric][:, columns]) for run in runs if metric in run.metrics]
    series = [(run, _thin(xy[np.isfinite(xy[:, 0])])) for run, xy in logged if np.isfinite(xy[:, 0]).any()]
    if not series:
        return None
    start, end = max(xy[0, 0] for _, xy in series), max(xy[-1, 0] for _, xy in series)
    x = np.linspace(start, end, POINTS if end > start else 1)
    values = np.stack(
        [
            np.interp(x, xy[:, 0], xy[:, 1], right=np.nan if run.score(metric) is None else None)
            for run, xy in series
        ],
        axis=-1,
    )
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
