"""report.html: one file, with no script, that needs no network."""

from pathlib import Path

import jinja2

from collectors.runtime.files import write_whole
from runner.report import aggregate_tables, charts, figures, table
from runner.report.aggregate import Aggregate
from runner.report.appearance import Appearance
from runner.report.comparison import Comparison
from runner.report.curves import View


def write_page(comparison: Comparison, aggregate: Aggregate, view: View, path: Path) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("runner.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sections = aggregate_tables.sections(comparison, aggregate)
    appearance = Appearance(comparison, aggregate)
    with charts.style():
        beside = {
            aggregate_tables.STANDINGS: figures.standings,
            aggregate_tables.IMPROVEMENTS: figures.improvements,
        }
        drawn = {x.title: beside[x.title](aggregate, appearance) for x in sections if x.title in beside}
        page = templates.get_template("page.html.jinja").render(
            comparison=comparison,
            aggregate=aggregate,
            sections=[(x, charts.svg(axes) if (axes := drawn.get(x.title)) else None) for x in sections],
            charts=charts,
            appearance=appearance,
            view=view,
            table=table,
        )
    write_whole(path, page)
