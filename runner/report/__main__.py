"""python -m runner.report SWEEP_DIR [--metric NAME] [--baseline FILE] [--order A,B] [--export DIR]"""

import argparse
import contextlib
import csv
import functools
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from collectors.errors import InputError
from collectors.runtime.imports import import_extra
from runner.report.aggregate import aggregate
from runner.report.baselines import read_baselines
from runner.report.comparison import compare
from runner.report.curves import Axis, View
from runner.report.matching import with_published
from runner.report.methods import renamed
from runner.report.metric import choose_metric
from runner.report.runs import read_runs
from runner.report.terminal import print_comparison

WIDTHS = {"column": 3.25, "page": 6.75}  # inches, as in a paper with two columns


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    try:
        report(options)
    except (ValueError, ImportError, OSError, csv.Error) as error:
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
    add_many = functools.partial(parser.add_argument, action="append", default=[])
    add_many(
        "--baseline",
        metavar="FILE",
        type=path,
        help="a CSV file of published curves, or a folder of them; repeatable",
    )
    add_many("--label", metavar="METHOD=NAME", help="rename a method, as in sac=Ours; repeatable")
    parser.add_argument(
        "--order",
        metavar="A,B",
        help="the order of methods, which fixes their colours and line styles; by default by name",
    )
    parser.add_argument(
        "--ignore-code", action="store_true", help="pool runs whose code differs, or is unknown"
    )
    parser.add_argument(
        "--smooth",
        metavar="POINTS",
        type=_points,
        default=1,
        help="draw curves as a moving average over this many points",
    )
    parser.add_argument(
        "--width", type=_inches, help="of the exported curves.pdf: column, page, or a number of inches"
    )
    parser.add_argument(
        "--x-axis", choices=get_args(Axis), default="frames", help="env_steps are the simulator's steps"
    )
    parser.add_argument(
        "--export", metavar="DIR", type=path, help="write PDF, SVG, LaTeX and CSV files there"
    )
    parser.add_argument("--wandb", action="store_true", help="also publish the comparison as a W&B Report")
    return parser


def _points(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number of points; give a whole number, such as 5"
        )
    return int(text)


def _inches(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 2 <= (inches := float(WIDTHS.get(text, text))) <= 20:
            return inches
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a width; give column, page, or 2 to 20 inches, such as 5.5"
    )


def report(options: argparse.Namespace) -> None:
    if options.export and options.export.is_file():
        raise InputError(f"--export {options.export} is a file; give a folder")
    if options.width and not options.export:
        raise InputError("--width is the width of an exported figure; add --export DIR")
    files = {path: read_baselines(path) for path in options.baseline}
    runs = read_runs(*options.folders, ignore_code=options.ignore_code)
    page = options.folders[0] / "report.html"
    metric = choose_metric(runs, options.metric, options.better and options.better == "lower")
    comparison = compare(", ".join(folder.resolve().name for folder in options.folders), runs, metric)
    published = dict.fromkeys(x.method for baselines in files.values() for x in baselines)
    comparison, labels = renamed(comparison, options.label, published) if options.label else (comparison, {})
    comparison = with_published(comparison, files, labels)
    across = aggregate(comparison, options.reference, options.raw_scores, options.order)
    view = View(options.x_axis, options.smooth)
    width = options.width or WIDTHS["page" if across.spans_tasks else "column"]
    try:  # the files come first, as printing into `| head` ends the process
        import_extra("matplotlib", "report")
        import_extra("jinja2", "report")
        from runner.report.export import export
        from runner.report.page import write_page

        write_page(comparison, across, view, page)
        exported = export(comparison, across, view, width, options.export) if options.export else []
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
