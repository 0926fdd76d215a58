"""Interleaved measurement: contenders take turns, and a ratio is the median over rounds."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import psutil

Figure = TypeVar("Figure")
Rounds = Mapping[str, list[float]]


@dataclass(frozen=True)
class Result:
    work: str
    versus: str
    unit: str
    ours: float
    theirs: float
    ratio: float
    target: float | None = None
    at_most: bool = False  # the target is a ceiling, as for memory
    rounds: Rounds | None = None  # each contender's figure in each round

    @property
    def met(self) -> bool:
        return self.target is None or (
            self.ratio <= self.target if self.at_most else self.ratio >= self.target
        )


def rate(work: Callable[[], float], seconds: float = 0.5) -> Callable[[], float]:
    """A contender that repeats `work`, which returns how much it did, and gives the amount per second."""

    def measure() -> float:
        amount, start = 0.0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            amount += work()
        return amount / elapsed

    return measure


def interleave(
    contenders: Mapping[str, Callable[[], Figure]], rounds: int = 7, warm_up: bool = True
) -> dict[str, list[Figure]]:
    """Each contender's figure in each round. The order flips every round, so that drift favours nobody."""
    names = list(contenders)
    figures: dict[str, list[Figure]] = {name: [] for name in names}
    for name in names if warm_up else ():
        contenders[name]()
    for _ in range(rounds):
        for name in names:
            figures[name].append(contenders[name]())
        names.reverse()
    return figures


def column(records: Mapping[str, list[Mapping[str, float]]], key: str) -> Rounds:
    """One figure, from contenders that each give several."""
    return {name: [record[key] for record in rounds] for name, rounds in records.items()}


def best(figures: Rounds, prefix: str) -> str:
    """The fastest of the contenders whose names start with `prefix`: a peer gets its best set-up."""
    return max(
        (name for name in figures if name.startswith(prefix)), key=lambda n: statistics.median(figures[n])
    )


def compare(
    work: str,
    figures: Rounds,
    ours: str,
    theirs: str,
    unit: str,
    target: float | None = None,
    at_most: bool = False,
) -> Result:
    ratio = statistics.median(a / b for a, b in zip(figures[ours], figures[theirs], strict=True))
    medians = statistics.median(figures[ours]), statistics.median(figures[theirs])
    return Result(work, theirs, unit, *medians, ratio, target, at_most, figures)


def family_megabytes(pid: int) -> float:
    """The proportional set size of a process and its descendants, which counts a shared page once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in [parent := psutil.Process(pid), *parent.children(recursive=True)]:
            total += process.memory_full_info().pss
    return total / 1e6
