"""How often each of the report's 95% intervals holds the true value, on simulated scores.

    python -m benchmarks.coverage   # about half a CPU minute; it writes its results file and the docs' table

The true value is that of the population: its interquartile mean, or its probability of improvement.
"""

import json
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import stats

from benchmarks.page import ROOT, record
from runner.report.curves import pooled
from runner.report.statistics import estimate, probability_of_improvement, stratified_interquartile_mean

STORE = ROOT / "benchmarks/results/coverage.json"
SEEDS = (2, 3, 5, 10)
EXPERIMENTS = 4000
POPULATION = 200_000  # scores of each task, from which the true value is computed

Draw = Callable[[tuple[int, ...]], np.ndarray]
Experiment = Callable[[int], float]  # from a number of seeds to the share of its intervals that held

SCORES: dict[str, Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]] = {
    "normal": lambda generator, shape: generator.normal(size=shape),
    "skewed": lambda generator, shape: generator.exponential(size=shape) - 1,
    "capped": lambda generator, shape: np.minimum(generator.normal(size=shape), 0),
    "two peaks": lambda generator, shape: generator.normal(2 * (generator.random(shape) < 0.7), 0.2),
}


def true_iqm(population: np.ndarray) -> float:
    return float(stats.trim_mean(population.ravel(), 0.25))


def score(draw: Draw) -> Experiment:
    truth = true_iqm(draw((POPULATION,)))

    def experiment(seeds: int) -> float:
        _, low, high = estimate(draw((seeds,)).tolist())
        return low <= truth <= high

    return experiment


def band(draw: Draw) -> Experiment:
    """A rising curve of five points, whose noise grows as it rises."""
    steps = np.arange(1.0, 6)
    truth = steps * (3 + true_iqm(draw((POPULATION,))))

    def experiment(seeds: int) -> float:
        series = [np.column_stack([steps, steps * (3 + noise)]) for noise in draw((seeds, len(steps)))]
        _, _, low, high = pooled(series, [True] * seeds)
        return float(np.mean((low <= truth) & (truth <= high)))

    return experiment


def across_tasks(draw: Draw, tasks: int, apart: float) -> Experiment:
    """The tasks' means are `apart` standard deviations from each other."""
    means = apart * np.arange(tasks)[:, None]
    truth = true_iqm(means + draw((tasks, POPULATION)))

    def experiment(seeds: int) -> float:
        _, low, high = stratified_interquartile_mean(means + draw((tasks, seeds)))
        return low <= truth <= high

    return experiment


def across_tasks_without_reference(draw: Draw) -> Experiment:
    """Two methods on five tasks, where each task's worst run counts as 0 and its best as 1.

    That scale changes with the runs, so the true value is the population's on each experiment's own scale.
    """
    population = np.quantile(draw((POPULATION,)), (np.arange(1000) + 0.5) / 1000)

    def experiment(seeds: int) -> float:
        ours, theirs = draw((5, seeds)), draw((5, seeds)) - 1
        both = np.hstack([ours, theirs])
        zero, span = both.min(axis=1, keepdims=True), np.ptp(both, axis=1, keepdims=True)
        _, low, high = stratified_interquartile_mean((ours - zero) / span)
        return low <= true_iqm((population - zero) / span) <= high

    return experiment


def improvement(draw: Draw, leads: tuple[float, ...], spread: float = 1) -> Experiment:
    """On each task our method is ahead by one of `leads`, and its scores vary `spread` times as much."""

    def scores(seeds: int) -> tuple[np.ndarray, np.ndarray]:
        shape = len(leads), seeds
        return np.array(leads)[:, None] + spread * draw(shape), draw(shape)

    ours, theirs = scores(POPULATION)
    truth = np.mean(ours > theirs) + np.mean(ours == theirs) / 2

    def experiment(seeds: int) -> float:
        _, low, high = probability_of_improvement(*scores(seeds))
        return low <= truth <= high

    return experiment


INTERVALS: dict[str, Callable[[Draw], Experiment]] = {
    "A task's score": score,
    "A curve's band, at each point": band,
    "IQM of 10 tasks whose scores overlap": partial(across_tasks, tasks=10, apart=0.3),
    "IQM of 3 tasks whose scores lie far apart": partial(across_tasks, tasks=3, apart=10),
    "IQM of 5 tasks, without reference scores": across_tasks_without_reference,
    "Improvement on 1 task": partial(improvement, leads=(1,)),
    "Improvement on 5 tasks, between equal methods": partial(improvement, leads=(0,) * 5),
    "Improvement on 5 tasks, with mixed wins and losses": partial(improvement, leads=(-1, 0, 0.5, 1, 2)),
    "Improvement on 5 tasks, where one method varies 4 times as much": partial(
        improvement, leads=(0,) * 5, spread=4
    ),
}


def coverage(interval: str, scores: str, experiments: int) -> list[float]:
    """For each of `SEEDS`, the share of intervals that held the true value."""
    experiment = INTERVALS[interval](partial(SCORES[scores], np.random.default_rng(0)))
    return [float(np.mean([experiment(seeds) for _ in range(experiments)])) for seeds in SEEDS]


def main() -> None:
    cases = [(interval, scores) for interval in INTERVALS for scores in ("normal", "skewed")]
    cases[2:2] = [("A task's score", "capped"), ("A task's score", "two peaks")]
    rows = [{"interval": x, "scores": y, "coverage": coverage(x, y, EXPERIMENTS)} for x, y in cases]
    STORE.write_text(json.dumps({"experiments": EXPERIMENTS, "seeds": SEEDS, "rows": rows}, indent=1) + "\n")
    lines = [
        f"| Interval | Scores | {' | '.join(f'{seeds} seeds' for seeds in SEEDS)} |",
        "|---|---|" + "--:|" * len(SEEDS),
    ]
    for row in rows:
        shares = " | ".join(f"{share:.1%}" for share in row["coverage"])
        lines.append(f"| {row['interval']} | {row['scores']} | {shares} |")
    record("coverage", lines)
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
