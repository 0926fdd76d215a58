"""The comparison as the sections of a W&B Report."""

from runner.report import aggregate_tables, table
from runner.report.aggregate import Aggregate
from runner.report.appearance import Appearance
from runner.report.comparison import Comparison
from runner.tracking.weights_and_biases.publishing import RunSet, Section


def outline(comparison: Comparison, aggregate: Aggregate) -> list[Section]:
    sections, appearance = [], Appearance(comparison, aggregate)
    for ranking in comparison.rankings:
        lines, run_sets = [], []
        for group in ranking.groups:
            cells = table.results(group) | table.costs(group)
            lines.append(
                f"{group.label}: " + ", ".join(f"{heading} {cell}" for heading, cell in cells.items())
            )
        ranked = enumerate(zip(ranking.groups, appearance.ranked(ranking), strict=True), 1)
        for rank, (group, entry) in sorted(ranked, key=lambda item: item[1][1].place):
            run_sets.append(
                RunSet(f"{rank}. {entry.label}", [run.folder for run in group.plotted], *entry.look)
            )
        lines += [f"{key}: {line}" for key, line in table.differences(ranking).items()]
        sections.append(Section(ranking.env, table.how_ranked(ranking), lines, run_sets))
    for part in aggregate_tables.sections(comparison, aggregate):
        lines = [", ".join(map(": ".join, zip(part.headings, row, strict=True))) for row in part.rows]
        sections.append(Section(part.title, " ".join(part.notes), lines, []))
    if comparison.problems:
        lines = [f"{name} ({one.status}): {one.reason}" for one in comparison.problems for name in one.names]
        sections.append(Section("Jobs without a score", f"Jobs: {table.job_counts(comparison)}.", lines, []))
    return sections
