"""Finds the published curves for each of the report's tasks, and says what it has matched."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from runner.report.baselines import Baseline
from runner.report.comparison import Comparison, Published, Ranking, split
from runner.report.curves import pooled
from runner.report.runs import describe

SAME_BUDGET = 0.95  # a run ends at a whole batch, and a published evaluation is seldom at a round number


def with_published(
    comparison: Comparison, files: Mapping[Path, Sequence[Baseline]], labels: Mapping[str, str]
) -> Comparison:
    rankings, notes = [replace(ranking, published=[]) for ranking in comparison.rankings], []
    files_with = Counter((x.method, x.task, x.metric) for baselines in files.values() for x in baselines)
    for path, baselines in files.items():
        matched: dict[str, str] = {}
        for ranking in rankings:
            alike = [x for x in baselines if x.task == ranking.env or _stem(x.task) == _stem(ranking.env_id)]
            for method, own in split(alike, lambda x: x.method).items():
                if not (usable := [x for x in own if x.metric == ranking.metric]):
                    has, wanted = describe(own[0].metric), describe(ranking.metric)
                    notes.append(f"{path.name} has {has} on {own[0].task}, but no {wanted}; see --metric.")
                    continue
                x = max(usable, key=lambda x: (x.task == ranking.env, x.task == ranking.env_id, x.task))
                name = labels.get(method, method) + f" in {path}" * (files_with[method, x.task, x.metric] > 1)
                ranking.published.append(published := _published(name, x, ranking))
                differs = " (another version, whose returns may differ)" * bool(published.version)
                matched[x.task + f" as {ranking.env}{differs}" * (x.task != ranking.env)] = x.task
        others = ", ".join(sorted({x.task for x in baselines} - {*matched.values()}))
        notes.append(f"{path.name}: matched {'; '.join(matched) or 'no task'}.")
        notes[-1] += f" Not used: {others}." * bool(others)
    if files and (alone := [ranking.env for ranking in rankings if not ranking.published]):
        notes.append(f"No file has a curve for {', '.join(alone)}.")
    return replace(comparison, rankings=rankings, matches=list(dict.fromkeys(notes)))


def _stem(task: str) -> str:
    """`cartpole-swingup`, `shimmy:dm_control/cartpole-swingup-v0` and `CartpoleSwingup-v1` are one."""
    return re.sub(r"^.*[:/]|-v\d+$|[-_]", "", task.lower())


def _published(name: str, baseline: Baseline, ranking: Ranking) -> Published:
    """It ends where our longest run does, or failing that later: an early score would flatter us."""
    repeat, budget = ranking.action_repeat, max(group.env_steps for group in ranking.groups)
    series, scale = [], repeat if baseline.in_frames else 1
    for points in baseline.points.values():
        rows = np.array([[step * scale, *points[step]] for step in sorted(points)])
        late = rows[rows[:, 0] >= SAME_BUDGET * budget, 0]
        series.append(rows[rows[:, 0] <= min(late, key=lambda step: abs(step - budget), default=budget)])
    if None in baseline.points:
        curve, seeds = series[0].T, None
    else:
        end = min(budget, max(rows[-1, 0] for rows in series))
        complete = [rows[-1, 0] >= SAME_BUDGET * end for rows in series]
        curve, seeds = pooled(series, complete), sum(complete)
    theirs, ours = (re.findall(r"(?<=-)v\d+$", task) for task in (baseline.task, ranking.env_id))
    version = theirs[0] if theirs and ours and theirs != ours else ""
    same_budget = SAME_BUDGET * budget <= curve[0, -1] <= budget / SAME_BUDGET
    return Published(name, baseline.metric, curve, repeat, seeds, version, same_budget)
