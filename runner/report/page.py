"""report.html: one file, with no script, that needs no network."""

from __future__ import annotations

from pathlib import Path

import jinja2

from collectors.runtime.files import write_whole
from runner.report import charts, table
from runner.report.comparison import Comparison


def write_page(comparison: Comparison, path: Path) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("runner.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html.jinja").render(comparison=comparison, charts=charts, table=table)
    write_whole(path, page)
