"""Publishes a comparison of runs as a W&B Report."""

import logging
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collectors.errors import InputError
from runner.tracking.weights_and_biases.client import first_line, load_client, login_problem
from runner.tracking.weights_and_biases.link import Link

log = logging.getLogger(__name__)

CURVES = {"Training return": "train/return_mean", "Evaluation return": "eval/return_mean"}
AXES = {"frames": "frames", "wall time": "perf/seconds"}
BARS = {
    "Throughput": ["perf/frames_per_second"],
    "Where the time went": [f"perf/{phase}_seconds" for phase in ("collect", "update", "eval", "checkpoint")],
    "Bytes copied": [f"copies/{what}_bytes_copied" for what in ("weight", "batch", "acting")],
    "Policy copies": ["copies/policy_copies"],
}


@dataclass(frozen=True)
class RunSet:
    """The runs behind one line of the charts."""

    name: str
    folders: Sequence[Path]
    colour: str
    line: str  # W&B's name for a line style


@dataclass(frozen=True)
class Section:
    """All of its text is shown as it is, never as Markdown."""

    heading: str
    text: str
    numbered_lines: Sequence[str]
    run_sets: Sequence[RunSet]


def publish_report(title: str, sections: Sequence[Section]) -> str:
    """Save a new report in the project of the first run, and return its address."""
    folders = [folder for section in sections for runs in section.run_sets for folder in runs.folders]
    links = {folder: link for folder in folders if (link := Link.read(folder))}
    if not links:
        raise InputError("--wandb needs runs that logged to W&B, and these did not; train with logger=wandb")
    if problem := login_problem():
        raise InputError(f"--wandb cannot go online ({problem}); run `wandb login`")
    if offline := [folder for folder, link in links.items() if link.offline_ids]:
        paths = [str(path) for folder in offline for path in sorted(folder.glob("wandb/offline-run-*"))]
        command = shlex.join(["wandb", "sync", *paths])
        log.warning("The charts will lack the offline runs until they are uploaded: %s", command)

    wandb = load_client()
    import wandb_workspaces.reports.v2 as wr

    first = next(iter(links.values()))
    try:
        entity = first.entity or wandb.Api().default_entity
        blocks: list[Any] = []
        for section in sections:
            lines = wr.OrderedList(list(section.numbered_lines))
            blocks += [wr.H2(section.heading), wr.P(section.text), lines]
            logged = [
                (runs, members)
                for runs in section.run_sets
                if (members := [links[folder] for folder in runs.folders if folder in links])
            ]
            if logged:
                run_sets = [_run_set(runs, members, first) for runs, members in logged]
                by_id = {run_id: runs for runs, members in logged for run_id in _ids(members)}
                blocks.append(wr.P("Each line is the median over seeds, and its band spans them all."))
                blocks.append(wr.PanelGrid(runsets=run_sets, panels=_panels(by_id)))
        report = wr.Report(first.project, entity, title=title, blocks=blocks, width="fluid").save()
        # The library puts the title into the address as it is, where a # or ? would cut off the report's id.
        report.title = re.sub(r"\W+", " ", title, flags=re.ASCII).strip() or "report"
        return report.url
    except Exception as error:  # the two libraries raise many kinds, plain Exception among them
        raise ConnectionError(
            f"W&B did not take the report ({first_line(error)}); check the login and the connection"
        ) from error


def _ids(links: Sequence[Link]) -> list[str]:
    return [run_id for link in links for run_id in (link.online_id, *link.offline_ids) if run_id]


def _run_set(runs: RunSet, links: Sequence[Link], home: Link) -> Any:
    import wandb_workspaces.reports.v2 as wr

    # Runs are picked by id, so that no name or config value is ever read as part of a filter.
    ids = _ids(links)
    colours: dict[Any, str] = dict.fromkeys(ids, runs.colour)
    run_set = wr.Runset(name=runs.name, filters=f"Metric('ID') in {ids!r}", custom_run_colors=colours)
    if links[0].entity and (links[0].entity, links[0].project) != (home.entity, home.project):
        run_set.entity, run_set.project = links[0].entity, links[0].project
    return run_set


def _panels(by_id: dict[str, RunSet]) -> list[Any]:
    import wandb_workspaces.reports.v2 as wr

    over_seeds: dict[str, Any] = {
        "aggregate": True,
        "groupby_aggfunc": "median",
        "groupby_rangefunc": "minmax",
    }
    panels: list[Any] = []
    for name, y in CURVES.items():
        marks: dict[str, Any] = {f"{run_id}:{y}": runs.line for run_id, runs in by_id.items()}
        for axis, x in AXES.items():
            panels.append(
                wr.LinePlot(title=f"{name} against {axis}", x=x, y=[y], line_marks=marks, **over_seeds)
            )
    panels += [wr.BarPlot(title=name, metrics=list(metrics), **over_seeds) for name, metrics in BARS.items()]
    for index, panel in enumerate(panels):
        panel.layout = wr.Layout(x=12 * (index % 2), y=8 * (index // 2), w=12, h=8)
    return panels
