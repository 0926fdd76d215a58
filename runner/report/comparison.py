"""Finds what varied between runs, groups the seeds and ranks the groups."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from runner.report.runs import StoredRun
from runner.report.statistics import ConfidenceInterval, estimate

GroupKey = TypeVar("GroupKey", bound=Hashable)

# Runs that differ only in these top-level keys repeat one experiment.
NOT_COMPARED = {"seed", "name", "resume", "logger", "hydra"}
EVALUATION, TRAINING = "eval/return_mean", "train/return_mean"


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    values: dict[str, str | None]  # of the keys that varied
    runs: list[StoredRun]
    metric: str  # the return that ranks them

    @property
    def label(self) -> str:
        """A group's option explains itself ("multisync"); other values need their key ("lr=0.001")."""
        parts = [
            value
            if "." not in key and value.isidentifier() and value not in ("true", "false", "null")
            else f"{key.removeprefix('algo.')}={value}"
            for key, value in self.values.items()
            if value is not None
        ]
        return " · ".join(parts) or (self.runs[0].name if len(self.runs) == 1 else "defaults")

    @property
    def finished(self) -> list[StoredRun]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def plotted(self) -> list[StoredRun]:
        return [run for run in self.runs if run.status != "failed"]

    @cached_property
    def score(self) -> ConfidenceInterval | None:
        return estimate([run.last(self.metric) for run in self.finished])

    @cached_property
    def throughput(self) -> ConfidenceInterval | None:
        return estimate([run.frames_per_second for run in self.finished or self.plotted])

    @cached_property
    def train_seconds(self) -> float | None:
        return _mean(run.train_seconds for run in self.finished or self.plotted)

    def mean(self, metric: str) -> float | None:
        """Of a cumulative metric. A run that stopped early counts only if none finished."""
        return _mean(run.last(metric) for run in self.finished or self.plotted)


@dataclass(frozen=True)
class Ranking:
    """The groups that share an environment, best first. Returns from different ones cannot be compared."""

    env: str
    keys: list[str]  # that varied among these groups
    groups: list[Group]
    metric: str


@dataclass(frozen=True)
class Problem:
    """Jobs that did not finish, for one reason."""

    status: str
    reason: str
    names: list[str]


@dataclass(frozen=True)
class Comparison:
    title: str
    runs: list[StoredRun]
    varied: list[str]
    fixed: dict[str, str]  # what was chosen on the command line for every job
    rankings: list[Ranking]
    problems: list[Problem]


def compare(title: str, runs: list[StoredRun]) -> Comparison:
    varied = what_varied(runs)
    # A job that was refused before its config was written names no env, and is listed only as a problem.
    by_env = _split(runs, lambda run: run.setting("env.id") or "")
    rankings = [_rank(env, members, varied) for env, members in sorted(by_env.items())]
    stopped = _split(
        [run for run in runs if run.status != "finished"], lambda run: (run.status, _reason(run))
    )
    fixed = {
        key: value
        for key, value in runs[0].overrides.items()
        if _is_compared(key) and all(run.overrides.get(key) == value for run in runs)
    }
    return Comparison(
        title,
        runs,
        varied,
        fixed,
        [ranking for ranking in rankings if ranking.groups],
        [Problem(*why, [run.name for run in members]) for why, members in sorted(stopped.items())],
    )


def what_varied(runs: Sequence[StoredRun]) -> list[str]:
    """The overrides that differ, then any setting that still tells two runs apart.

    Overrides come first because one of them (`algo=sac`) changes many settings, which then add nothing.
    The other settings catch runs that were resumed with changes, or started from edited files.
    """
    typed = dict.fromkeys(key for run in runs for key in run.overrides)
    derived = {key for run in runs for key in run.derived}
    for key in derived & typed.keys():
        if len({run.overrides.get(key) for run in runs}) == 1:  # such as record=data/${seed}
            del typed[key]
    # A sweep over `logger=` asks what logging costs, though the logger's settings are only bookkeeping.
    varied = [key for key in typed if (key == "logger" or _is_compared(key)) and _differs(key, runs)]
    configured = [run for run in runs if run.settings]
    others = {key for run in configured for key in run.settings if _is_compared(key)} - derived
    for key in sorted(others, key=lambda key: (key.count("."), key)):
        groups = _split(configured, lambda run: tuple(map(run.setting, varied)))
        if any(_differs(key, members) for members in groups.values()):
            varied.append(key)
    return varied


def _rank(env: str, runs: list[StoredRun], varied: list[str]) -> Ranking:
    keys = [key for key in varied if _differs(key, runs)]
    finished = [run for run in runs if run.status == "finished"]
    metric = (
        EVALUATION if not finished or any(run.last(EVALUATION) is not None for run in finished) else TRAINING
    )
    groups = [
        Group(dict(zip(keys, map(_rounded, values), strict=True)), members, metric)
        for values, members in _split(runs, lambda run: tuple(map(run.setting, keys))).items()
    ]
    groups = [group for group in groups if group.finished or any(run.metrics for run in group.plotted)]
    # Easy tasks end in ties at the highest return, and then the faster group is the better one.
    groups.sort(
        key=lambda group: (-group.score.value if group.score else math.inf, group.train_seconds or math.inf)
    )
    return Ranking(env, keys, groups, metric)


def _rounded(value: str | None) -> str | None:
    """A sweeper's samples have seventeen digits, and a table has no room for them."""
    return f"{float(value):.5g}" if value and re.fullmatch(r"-?\d+\.\d{11,}(e[-+]\d+)?", value) else value


def _reason(run: StoredRun) -> str:
    unexplained = "Still running, or killed." if run.status == "unfinished" else "Stopped before its end."
    return str(run.summary.get("error") or unexplained)


def _is_compared(key: str) -> bool:
    return key.replace("/", ".").partition(".")[0] not in NOT_COMPARED


def _differs(key: str, runs: Sequence[StoredRun]) -> bool:
    # Of a job without a config, only what was typed is known.
    return len({run.setting(key) for run in runs if run.settings or key in run.overrides}) > 1


def _split(runs: Iterable[StoredRun], by: Callable[[StoredRun], GroupKey]) -> dict[GroupKey, list[StoredRun]]:
    parts: dict[GroupKey, list[StoredRun]] = {}
    for run in runs:
        parts.setdefault(by(run), []).append(run)
    return parts


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
