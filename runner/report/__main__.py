"""python -m runner.report SWEEP_DIR [--metric NAME] [--reference FILE] [--export DIR] [--wandb]"""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from collectors.errors import InputError
from collectors.runtime.imports import import_extra
from runner.report.aggregate import aggregate
from runner.report.comparison import compare
from runner.report.metric import choose_metric
from runner.report.runs import read_runs
from runner.report.terminal import print_comparison


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    try:
        report(options)
    except (ValueError, ImportError, OSError) as error:
        sys.exit(f"error: {error}")


def _parser() -> argparse.ArgumentParser:
    def path(text: str) -> Path:
        return Path(text).expanduser()

    parser = argparse.ArgumentParser(
        prog="python -m runner.report",
        description="Rank the runs of one or more sweeps, and write report.html in the first one's folder.",
    )
    parser.add_argument(
        "folders", metavar="SWEEP_DIR", type=path, nargs="+", help="the folder of a sweep, or of one run"
    )
    parser.add_argument("--metric", metavar="NAME", help="rank by this logged metric, and not by the return")
    parser.add_argument(
        "--better",
        choices=("higher", "lower"),
        help="by default lower for the runner's losses, times and copies, and otherwise higher",
    )
    scale = parser.add_mutually_exclusive_group()
    scale.add_argument(
        "--reference",
        metavar="FILE",
        type=path,
        help="YAML with the scores that count as 0 and 1 on each task, as in `CartPole-v1: [22, 500]`",
    )
    scale.add_argument("--raw-scores", action="store_true", help="compare across tasks without normalising")
    parser.add_argument(
        "--export", metavar="DIR", type=path, help="write PDF, SVG, LaTeX and CSV files there"
    )
    parser.add_argument("--wandb", action="store_true", help="also publish the comparison as a W&B Report")
    return parser


def report(options: argparse.Namespace) -> None:
    if options.export and options.export.is_file():
        raise InputError(f"--export {options.export} is a file; give a folder")
    runs, page = read_runs(*options.folders), options.folders[0] / "report.html"
    metric = choose_metric(runs, options.metric, options.better and options.better == "lower")
    comparison = compare(", ".join(folder.resolve().name for folder in options.folders), runs, metric)
    across = aggregate(comparison, options.reference, options.raw_scores)
    try:  # the files come first, as printing into `| head` ends the process
        import_extra("matplotlib", "report")
        import_extra("jinja2", "report")
        from runner.report.export import export
        from runner.report.page import write_page

        write_page(comparison, across, page)
        exported = export(comparison, across, options.export) if options.export else []
    finally:
        print_comparison(comparison, across)
    print(f"\nReport: {page}")
    if exported:
        print(f"Exported to {options.export}: {', '.join(exported)}")

    if options.wandb:
        import_extra("wandb_workspaces", "report")
        from runner.report.outline import outline
        from runner.tracking.weights_and_biases.publishing import publish_report

        print(f"W&B Report: {publish_report(comparison.title, outline(comparison, across))}")


if __name__ == "__main__":
    main()
