"""The charts that compare methods, each complete enough to stand alone in a paper."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from runner.report import charts
from runner.report.aggregate import Aggregate
from runner.report.aggregate_tables import score_name
from runner.report.comparison import Comparison, Ranking
from runner.report.runs import describe
from runner.report.statistics import ConfidenceInterval
from runner.report.table import printable


def method_colours(aggregate: Aggregate, ranking: Ranking) -> list[str]:
    """For each of a task's groups. While there are enough colours, a method has the same on every task."""
    if len(aggregate.methods) > len(charts.COLOURS):
        return [charts.colour(index) for index in range(len(ranking.groups))]
    colours = {
        run.folder: charts.colour(index)
        for index, method in enumerate(aggregate.methods)
        if ranking.env in method.groups
        for run in method.groups[ranking.env].runs
    }
    return [colours.get(group.runs[0].folder, charts.GREY) for group in ranking.groups]


def paper_figures(comparison: Comparison, aggregate: Aggregate) -> Iterator[tuple[str, Axes]]:
    """Each with a name that is safe for a file. Draw them under `charts.style()`."""
    for name, axes in (("aggregate", standings(aggregate)), ("improvement", improvements(aggregate))):
        if axes:
            yield name, axes
    taken: set[str] = set()
    for ranking in comparison.rankings:
        stem = re.sub(r"[^A-Za-z0-9]+", "-", ranking.env).strip("-")[:80] or "task"
        while stem.lower() in taken:
            stem += "_"
        taken.add(stem.lower())
        if axes := _learning(aggregate, ranking):
            yield f"curve-{stem}", axes


def standings(aggregate: Aggregate) -> Axes | None:
    rows = [
        (x.method.label, x.score, x.has_interval, charts.colour(index))
        for index, x in enumerate(aggregate.standings[: charts.MOST_BARS])
    ]
    unit = f"interquartile mean of the {score_name(aggregate)}, {len(aggregate.common_tasks)} tasks"
    return _intervals(rows, unit) if rows else None


def improvements(aggregate: Aggregate) -> Axes | None:
    rows = [
        (
            f"{x.method.label} versus {x.over.label}",
            x.probability,
            x.has_interval,
            charts.colour(aggregate.methods.index(x.method)),
        )
        for x in aggregate.improvements
    ]
    if not rows:
        return None
    axes = _intervals(rows, "probability of improvement")
    axes.axvline(0.5, color=charts.INK, linewidth=0.8, dashes=(3, 3))
    axes.set(xlim=(-0.02, 1.02), xticks=[0, 0.25, 0.5, 0.75, 1])
    return axes


def _intervals(rows: Sequence[tuple[str, ConfidenceInterval, bool, str]], unit: str) -> Axes:
    labels = [printable(label) for label, *_ in rows]
    axes = charts.bar_axes(labels, printable(unit))
    # A method's name is all that identifies it here, so the figure widens rather than cut it short.
    cast(Figure, axes.figure).set_figwidth(max(5.6, 3.6 + 0.07 * max(map(len, labels))))
    for index, (_, (value, low, high), has_interval, colour) in enumerate(rows):
        if has_interval:
            axes.barh(index, high - low, 0.5, low, color=colour, alpha=0.55)
        axes.plot([value, value], [index - 0.3, index + 0.3], color=charts.INK, linewidth=1.6)
    axes.use_sticky_edges = False
    axes.set(xmargin=0.08)
    return axes


def _learning(aggregate: Aggregate, ranking: Ranking) -> Axes | None:
    present = [(i, method) for i, method in enumerate(aggregate.methods) if ranking.env in method.groups]
    if len(aggregate.methods) > len(charts.COLOURS):
        present = list(enumerate(method for _, method in present[: len(charts.COLOURS)]))
    groups = [method.groups[ranking.env] for _, method in present]
    colours = [charts.colour(index) for index, _ in present]
    if not (axes := charts.curves(groups, colours, ranking.curve_metric, "frames")):
        return None
    by_colour = {charts.colour(index): printable(method.label) for index, method in present}
    labels = [by_colour[str(line.get_color())] for line in axes.lines]
    columns = max(1, min(len(labels), 70 // (max(map(len, labels)) + 7)))
    figure = cast(Figure, axes.figure)
    # The names go in afterwards, since a legend drops a label that starts with an underscore.
    legend = figure.legend(axes.lines, ["-"] * len(labels), loc="outside lower center", ncols=columns)
    legend.set_frame_on(False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    figure.set_size_inches(max(5.6, 0.8 + 0.07 * max(map(len, labels))), 3.1 + 0.19 * len(labels) / columns)
    axes.set(title=printable(ranking.env), ylabel=printable(describe(ranking.curve_metric)))
    return axes
