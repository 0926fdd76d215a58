"""python -m runner.report SWEEP_DIR [--wandb]"""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from collectors.runtime.imports import import_extra
from runner.report.comparison import compare
from runner.report.runs import read_runs
from runner.report.table import print_comparison


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m runner.report",
        description="Rank the runs of a sweep, and write report.html in its folder.",
    )
    parser.add_argument("folder", metavar="SWEEP_DIR", type=Path, help="the folder of a sweep, or of one run")
    parser.add_argument("--wandb", action="store_true", help="also publish the comparison as a W&B Report")
    options = parser.parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    try:
        report(options.folder.expanduser(), options.wandb)
    except (ValueError, ImportError, OSError) as error:
        sys.exit(f"error: {error}")


def report(folder: Path, publish: bool) -> None:
    comparison = compare(folder.resolve().name, read_runs(folder))
    try:  # the page comes first, as printing into `| head` ends the process
        import_extra("matplotlib", "report")
        import_extra("jinja2", "report")
        from runner.report.page import write_page

        write_page(comparison, folder / "report.html")
    finally:
        print_comparison(comparison)
    print(f"\nReport: {folder / 'report.html'}")

    if publish:
        import_extra("wandb_workspaces", "report")
        from runner.report.outline import outline
        from runner.tracking.weights_and_biases.publishing import publish_report

        print(f"W&B Report: {publish_report(comparison.title, outline(comparison))}")


if __name__ == "__main__":
    main()
