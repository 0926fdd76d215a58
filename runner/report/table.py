"""The ranked table, as cells for the page and as text for the terminal."""

from __future__ import annotations

from collections import Counter

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from runner.report.comparison import Comparison, Group, Ranking
from runner.report.runs import EVALUATION
from runner.tracking.units import UNKNOWN, format_bytes, format_number, format_seconds


def names(group: Group) -> list[str]:
    """A group's value for each key that varied, or its label if none did."""
    return [value or UNKNOWN for value in group.values.values()] or [group.label]


def results(group: Group) -> dict[str, str]:
    """A group's cells by heading."""
    score, speed = group.score, group.throughput
    interval = UNKNOWN
    if score and len(group.scores) > 1:
        interval = f"{format_number(score.low)} to {format_number(score.high)}"
    return {
        "seeds": f"{len(group.scores)}/{len(group.runs)}",
        "return": format_number(score.value if score else None),
        "95% interval": interval,
        "frames/s": format_number(speed.value if speed else None),
        "time": format_seconds(group.train_seconds),
    }


def costs(group: Group) -> dict[str, str]:
    return {
        "policy copies": format_number(group.mean("copies/policy_copies")),
        "weights copied": format_bytes(group.mean("copies/weight_bytes_copied")),
        "batches copied": format_bytes(group.mean("copies/batch_bytes_copied")),
    }


def differences(ranking: Ranking) -> dict[str, str]:
    """For each setting that differs without a column of its own, its values and who has which."""
    lines = {}
    for key, by_value in ranking.differences.items():
        for column in ranking.keys:  # where one column decides the value, it alone is named
            holders = [[x.label_of(column) for x in groups] for groups in by_value.values()]
            if len(set().union(*holders)) == sum(len(set(labels)) for labels in holders):
                break
        else:
            holders = [[group.label for group in groups] for groups in by_value.values()]
        lines[key] = "; ".join(
            f"{'not set' if value is None else value} ({', '.join(dict.fromkeys(labels))})"
            for value, labels in zip(by_value, holders, strict=True)
        )
    return lines


def how_ranked(ranking: Ranking) -> str:
    what = "evaluation" if ranking.metric == EVALUATION else "training"
    return f"Ranked by the interquartile mean of the final {what} return; ties go to the faster."


def job_counts(comparison: Comparison) -> str:
    counts = Counter(run.status for run in comparison.runs)
    order = sorted(counts, key=lambda status: (status != "finished", status))
    return ", ".join(f"{counts[status]} {status}" for status in order)


def print_comparison(comparison: Comparison) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # a file or a pipe has no edge to fold at
    console.print(f"{comparison.title}: {job_counts(comparison)}", style="bold", soft_wrap=True)
    console.print(f"Varied: {', '.join(comparison.varied) or 'nothing but the seed'}", soft_wrap=True)
    for ranking in comparison.rankings:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        table.add_column("#", justify="right")
        for key in ranking.keys or ["run"]:
            table.add_column(Text(key), overflow="fold")
        for heading in results(ranking.groups[0]):
            table.add_column(heading, justify="right", overflow="fold")
        for rank, group in enumerate(ranking.groups, 1):
            cells = [str(rank) if group.score else UNKNOWN, *names(group), *results(group).values()]
            table.add_row(*map(Text, cells))
        console.print(f"\n{ranking.env}", style="bold")
        console.print(table)
        console.print(how_ranked(ranking), style="dim")
        if ranking.differences:
            console.print("\nThese settings differ too:")
        for key, line in differences(ranking).items():
            console.print(f"  {key}: {line}", soft_wrap=True)
    for problem in comparison.problems:
        console.print(
            Text.assemble("\n", (problem.status, "bold red"), f": {problem.reason}"), soft_wrap=True
        )
        for name in problem.names:
            console.print(f"  {name}", soft_wrap=True)
