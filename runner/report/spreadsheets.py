"""The report's numbers as CSV files, in full precision."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from runner.report.aggregate import Aggregate
from runner.report.comparison import Comparison
from runner.report.curves import learning_curve
from runner.report.results import result_rows
from runner.report.statistics import ConfidenceInterval

Row = dict[str, Any]


def spreadsheets(comparison: Comparison, aggregate: Aggregate) -> dict[str, str]:
    """The text of each file that has rows, by its name."""
    files = {
        "runs.csv": result_rows(comparison.runs),
        "scores.csv": _scores(aggregate),
        "curves.csv": _curves(comparison, aggregate),
        "aggregate.csv": [
            {
                "method": x.method.label,
                "tasks": len(aggregate.common_tasks),
                "runs": x.runs,
                "scored": x.scored,
            }
            | _estimate("iqm", x.score, x.has_interval)
            | {"at_worst": x.at_worst}
            for x in aggregate.standings
        ],
        "improvement.csv": [
            {"method": x.method.label, "over": x.over.label, "tasks": len(x.tasks)}
            | _estimate("probability", x.probability, x.has_interval)
            for x in aggregate.improvements
        ],
    }
    return {name: _csv(rows) for name, rows in files.items() if rows}


def _scores(aggregate: Aggregate) -> list[Row]:
    rows = []
    for task in aggregate.tasks:
        zero, one = (aggregate.normalization.anchors or {}).get(task, (None, None))
        for method in aggregate.methods:
            if group := method.groups.get(task):
                row: Row = {"task": task, "method": method.label, "metric": group.metric}
                row |= {"runs": len(group.runs), "scored": len(group.scores)}
                row |= _estimate("iqm", group.score, len(group.scores) > 1)
                rows.append(row | {"counts_as_0": zero, "counts_as_1": one})
    return rows


def _curves(comparison: Comparison, aggregate: Aggregate) -> list[Row]:
    rows = []
    for ranking in comparison.rankings:
        metric = ranking.curve_metric
        for method in aggregate.methods:
            group = method.groups.get(ranking.env)
            if group and (curve := learning_curve(group.plotted, metric, "frames")) is not None:
                rows += [
                    {"task": ranking.env, "method": method.label, "metric": metric, "frames": frames}
                    | _estimate("iqm", ConfidenceInterval(*point), len(group.plotted) > 1)
                    for frames, *point in curve.T.tolist()
                ]
    return rows


def _estimate(name: str, estimate: ConfidenceInterval | None, has_interval: bool) -> Row:
    low, high = estimate[1:] if estimate and has_interval else (None, None)
    return {name: estimate and estimate.value, "low": low, "high": high}


def _csv(rows: Sequence[Mapping[str, Any]]) -> str:
    columns, text = list(dict.fromkeys(name for row in rows for name in row)), io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, quoted or not, unless an apostrophe comes first."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return None if isinstance(value, float) and math.isnan(value) else value
