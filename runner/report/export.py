"""Writes a report's figures, tables and numbers as files for a paper."""

import logging
import warnings
from pathlib import Path
from typing import Any, cast

from matplotlib.figure import Figure

from collectors.runtime.files import replacing, write_whole
from runner.report import charts
from runner.report.aggregate import Aggregate
from runner.report.comparison import Comparison
from runner.report.curves import Axis
from runner.report.figures import paper_figures
from runner.report.latex import latex_tables
from runner.report.spreadsheets import spreadsheets

log = logging.getLogger(__name__)

# Without dates, the same runs give the same files.
METADATA: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def export(comparison: Comparison, aggregate: Aggregate, against: Axis, folder: Path) -> list[str]:
    """Returns the names of the files."""
    folder.mkdir(parents=True, exist_ok=True)
    texts = latex_tables(comparison, aggregate) | spreadsheets(comparison, aggregate, against)
    for name, text in texts.items():
        # Excel reads a CSV file as UTF-8 only if it starts with a byte order mark.
        write_whole(folder / name, text.encode("utf-8-sig" if name.endswith(".csv") else "utf-8"))
    names = list(texts)
    with charts.style():
        for stem, axes in paper_figures(comparison, aggregate, against):
            figure = cast(Figure, axes.figure)
            with warnings.catch_warnings(record=True) as caught:
                warnings.filterwarnings("always", charts.MISSING_GLYPH)
                for kind, metadata in METADATA.items():
                    names.append(f"{stem}.{kind}")
                    with replacing(folder / names[-1]) as file:
                        figure.savefig(file, format=kind, metadata=metadata)
                    figure.set_layout_engine(None)  # once is enough, and it takes as long as drawing
            if any("Glyph" in str(warning.message) for warning in caught):
                log.warning("The font of %s.pdf lacks some characters of a name; the SVG has them.", stem)
    return names
