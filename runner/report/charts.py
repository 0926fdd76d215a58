"""The report's charts, each as SVG text to place in the page."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from runner.report.comparison import Group, Published, Ranking
from runner.report.curves import Axis
from runner.report.runs import EVALUATION, TRAINING, describe
from runner.report.table import printable
from runner.tracking.units import format_bytes, format_number, format_seconds

# One per rank. More curves than this could not be told apart, so only the best are drawn.
COLOURS = (
    *("#2563eb", "#ea7317", "#0f9d76", "#d6336c", "#7c4dcc"),
    *("#0ea5c6", "#b59a00", "#8c564b", "#e589c0", "#475569"),
)
GREY, INK = "#aab2bf", "#374151"
PHASES = {"collect": "#1e3a5f", "update": "#5b8fc7", "eval": "#f0b955", "checkpoint": "#c8553d"}
COLLECTING = {"env": "#1e3a5f", "policy": "#5b8fc7"}
AXES = {"frames": "frames", "env_steps": "simulator steps", "seconds": "wall time"}
LONGEST_LABEL = 32
MOST_BARS = 30
MOST_TASKS_IN_FULL = 10  # eight charts for each of more tasks are slow to draw, and bury the results
MISSING_GLYPH = "Glyph .* missing"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, which the browser draws
    "svg.hashsalt": "onecopy",  # the same runs give the same file
    "pdf.fonttype": 42,  # TrueType, as many publishers refuse Type 3
    "text.parse_math": False,  # a $ in a name is a dollar sign
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e9ecf1",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
}


class Entry(NamedTuple):
    """Of a task's legend."""

    label: str
    colour: str
    source: Group | Published
    has_line: bool = True
    is_published: bool = False


def colour(index: int) -> str:
    return COLOURS[index] if index < len(COLOURS) else GREY


@contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # the user's own matplotlibrc could turn on TeX
        matplotlib.rcParams.update(STYLE)
        warnings.filterwarnings("ignore", MISSING_GLYPH)  # from matplotlib's font, not the browser's
        yield


def draw_charts(
    ranking: Ranking, entries: Sequence[Entry], against: Axis, in_full: bool
) -> dict[str, dict[str, str]]:
    """Charts by section and caption, without those that have nothing to show. Call it under `style()`."""
    metrics = EVALUATION if ranking.metric == TRAINING else ranking.metric, TRAINING
    sections: dict[str, dict[str, Axes | None]] = {"Learning": {}}
    for metric in metrics if in_full else [ranking.curve_metric]:
        name = metric if describe(metric) == metric else describe(metric).capitalize()
        for axis in ("frames" if against == "seconds" else against, "seconds"):
            if metric == TRAINING or ranking.has_curve(metric):
                sections["Learning"][f"{name} against {AXES[axis]}"] = curves(entries, metric, axis)
    if in_full:
        groups = ranking.groups[:MOST_BARS]
        sections["Speed"] = {
            "Throughput": _throughput(groups, [entry.colour for entry in entries]),
            "Where the learner's time went": _seconds(groups, PHASES, rest="perf/seconds"),
        }
        sections["Inside the collector"] = {
            "Bytes copied per run": _bytes_copied(groups),
            "Time in envs and in the policy, summed over workers": _seconds(groups, COLLECTING),
        }
    return {
        section: {caption: svg(axes) for caption, axes in charts.items() if axes}
        for section, charts in sections.items()
    }


def curves(entries: Sequence[Entry], metric: str, against: Axis) -> Axes | None:
    axes = _axes(height=2.9)
    drawn: list[np.ndarray] = []
    for index, entry in enumerate(entries):
        if not entry.has_line or (curve := entry.source.curve(metric, against)) is None:
            continue
        x, middle, low, high = curve
        (line,) = axes.plot(x, middle, color=entry.colour, linewidth=1.6, marker="o" if len(x) == 1 else "")
        line.set(label=printable(entry.label), zorder=15 - index / len(entries))
        twins = sum(np.array_equal(curve, other) for other in drawn)
        if entry.is_published:
            line.set(linestyle=":", marker="o" * (len(x) < 30), markersize=2.5)  # where few were measured
        elif twins:  # strategies that learn exactly alike share one curve, and dashes let each colour show
            line.set(dashes=(3 / twins, 6 - 3 / twins), zorder=20 + index)
        if not twins:
            axes.fill_between(x, low, high, color=entry.colour, alpha=0.09, linewidth=0)
        drawn.append(curve)
    unit = "return" if metric in (TRAINING, EVALUATION) else printable(metric)
    axes.set(xlabel="seconds" if against == "seconds" else AXES[against], ylabel=unit, xlim=(0, None))
    if against != "seconds":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid()
    return axes if axes.lines else None


def _throughput(groups: Sequence[Group], colours: Sequence[str]) -> Axes | None:
    axes = _bar_axes(groups, "frames/s")
    for index, group in enumerate(groups):
        if speed := group.throughput:
            axes.barh(index, speed.value, height=0.62, color=colours[index])
            axes.plot(
                [speed.low, speed.high], [index, index], color=INK, linewidth=1.1, solid_capstyle="butt"
            )
            _note(axes, index, speed.high, format_number(speed.value))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return axes if axes.patches else None


def _seconds(groups: Sequence[Group], phases: dict[str, str], rest: str | None = None) -> Axes | None:
    parts = {name: _means(groups, f"perf/{name}_seconds") for name in phases}
    if not any(seconds.any() for seconds in parts.values()):
        return None
    if rest:
        parts["other"] = np.maximum(_means(groups, rest) - sum(parts.values()), 0)
    axes = _bar_axes(groups, "seconds")
    for index, total in enumerate(_stack(axes, parts, phases)):
        _note(axes, index, total, format_seconds(total or None))
    return axes


def _bytes_copied(groups: Sequence[Group]) -> Axes | None:
    if all(group.mean("copies/weight_bytes_copied") is None for group in groups):
        return None
    parts = {
        "weights": _means(groups, "copies/weight_bytes_copied"),
        "batches": _means(groups, "copies/batch_bytes_copied"),
    }
    axes = _bar_axes(groups, "bytes")
    totals = _stack(axes, parts, {"weights": "#1e3a5f", "batches": "#5b8fc7"})
    for index, total in enumerate(totals):
        _note(axes, index, total, format_bytes(total))
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    if not totals.any():
        axes.set(xlim=(0, 1), xticks=[0])
    return axes


def _means(groups: Sequence[Group], metric: str) -> np.ndarray:
    return np.array([group.mean(metric) or 0.0 for group in groups])


def _stack(axes: Axes, parts: dict[str, np.ndarray], colours: dict[str, str]) -> np.ndarray:
    """Draw the parts end to end, and return each bar's length."""
    ends = np.zeros(len(next(iter(parts.values()))))
    for name, widths in parts.items():
        bars = axes.barh(range(len(ends)), widths, 0.62, ends, color=colours.get(name, GREY), label=name)
        for bar in bars:
            bar.sticky_edges.x[:] = [0]  # or an empty last part would take away the margin
        ends = ends + widths
    axes.get_figure().legend(  # type: ignore[union-attr]
        loc="outside upper right", ncols=len(parts), frameon=False, handlelength=0.8, columnspacing=1.2
    )
    return ends


def _bar_axes(groups: Sequence[Group], unit: str) -> Axes:
    return bar_axes([_label(group, rank) for rank, group in enumerate(groups, 1)], unit)


def bar_axes(labels: Sequence[str], unit: str) -> Axes:
    axes = _axes(height=0.95 + 0.24 * len(labels))
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel=unit, ylim=(len(labels) - 0.4, -0.6), xmargin=0.18)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    return axes


def _label(group: Group, rank: int) -> str:
    """The rank tells apart labels that were cut short."""
    text = group.label if len(group.label) <= LONGEST_LABEL else group.label[: LONGEST_LABEL - 1] + "…"
    return printable(f"{text}  #{rank}" if group.score else text)


def _note(axes: Axes, index: int, x: float, text: str) -> None:
    axes.annotate(text, (x, index), xytext=(4, 0), textcoords="offset points", va="center", fontsize=8)


def _axes(height: float) -> Axes:
    return Figure(figsize=(5.6, height), layout="constrained").add_subplot()


def svg(axes: Axes) -> str:
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(text, format="svg", metadata=no_metadata)  # type: ignore[union-attr]
    return text.getvalue()[text.getvalue().index("<svg") :]
