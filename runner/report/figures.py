"""The charts that compare methods, each complete enough to stand alone in a paper."""

import re
from collections.abc import Iterator, Sequence
from typing import cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from runner.report import charts
from runner.report.aggregate import Aggregate
from runner.report.aggregate_tables import score_name
from runner.report.comparison import Comparison, Ranking
from runner.report.curves import Axis
from runner.report.runs import describe
from runner.report.statistics import ConfidenceInterval
from runner.report.table import printable


def legend(comparison: Comparison, aggregate: Aggregate, ranking: Ranking) -> list[charts.Entry]:
    """A task's groups, then what is published. While there are enough colours, each keeps its own."""
    methods, colours, entries = aggregate.methods, len(charts.COLOURS), []
    owners = {
        run.folder: (index, method.label)
        for index, method in enumerate(methods)
        if ranking.env in method.groups
        for run in method.groups[ranking.env].runs
    }
    for rank, group in enumerate(ranking.groups):
        index, label = owners.get(group.runs[0].folder, (colours, group.label))
        colour = charts.colour(rank if len(methods) > colours else index)
        entries.append(charts.Entry(label, colour, group, has_line=rank < colours))
    names = list(dict.fromkeys(x.name for task in comparison.rankings for x in task.published))
    for x in ranking.published:
        colour = charts.colour((min(len(methods), colours) + names.index(x.name)) % colours)
        entries.append(charts.Entry(x.label, colour, x, is_published=True))
    return entries


def paper_figures(comparison: Comparison, aggregate: Aggregate, against: Axis) -> Iterator[tuple[str, Axes]]:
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
        if axes := _learning(legend(comparison, aggregate, ranking), ranking, against):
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


def _learning(entries: Sequence[charts.Entry], ranking: Ranking, against: Axis) -> Axes | None:
    if not (axes := charts.curves(entries, ranking.curve_metric, against)):
        return None
    labels = [str(line.get_label()) for line in axes.lines]
    columns = max(1, min(len(labels), 70 // (max(map(len, labels)) + 7)))
    figure = cast(Figure, axes.figure)
    # The names go in afterwards, since a legend drops a label that starts with an underscore.
    box = figure.legend(axes.lines, ["-"] * len(labels), loc="outside lower center", ncols=columns)
    box.set_frame_on(False)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set_text(label)
    figure.set_size_inches(max(5.6, 0.8 + 0.07 * max(map(len, labels))), 3.1 + 0.19 * len(labels) / columns)
    axes.set(title=printable(ranking.env), ylabel=printable(describe(ranking.curve_metric)))
    return axes
