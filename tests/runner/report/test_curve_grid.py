import itertools
import json
import re

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from runner.report import charts
from runner.report.__main__ import main
from runner.report.aggregate import aggregate
from runner.report.appearance import Appearance
from runner.report.comparison import compare
from runner.report.curve_grid import curve_grid
from runner.report.curves import View
from runner.report.runs import read_runs
from tests.runner.report.run_folders import write_run

LONG = "a_name_that_is_much_longer_than_any_column_of_a_paper_could_hold_on_one_line"


@pytest.mark.parametrize(("tasks", "methods", "width"), [(1, 2, 3.25), (3, 10, 3.25), (5, 2, 6.75)])
def test_every_name_is_whole_legible_and_inside_the_figure(tmp_path, tasks, methods, width):
    names = [LONG, *(f"m{i}" for i in range(1, methods))]
    envs = [f"{LONG}{i}" for i in range(tasks)]
    for algo, env in itertools.product(names, envs):
        write_run(tmp_path, {"algo": algo, "env.id": env})
    comparison = compare("", read_runs(tmp_path))
    with charts.style():
        figure = curve_grid(comparison.rankings, Appearance(comparison, aggregate(comparison)), View(), width)
        FigureCanvasAgg(figure).draw()
    [legend], titles = figure.legends, [axes.title for axes in figure.axes]
    assert [x.get_text().replace("\n", "") for x in (*legend.get_texts(), *titles)] == names + envs
    assert figure.get_figwidth() == width
    assert (
        min(x.get_fontsize() for x in (*legend.get_texts(), *titles, *figure.axes[0].get_xticklabels())) >= 7
    )
    boxes = [x.get_window_extent() for x in (legend, *titles)]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(axes.bbox.height > 0.8 * figure.dpi for axes in figure.axes)


@pytest.mark.slow
def test_smoothing_changes_the_curves_and_their_caption_and_no_number(tmp_path):
    for algo, seed in itertools.product(("ppo", "sac"), (0, 1)):
        rows = [{"frames": 100 * i, "eval/return_mean": i % 2 + seed} for i in range(1, 11)]
        folder = write_run(tmp_path, {"algo": algo, "seed": seed}, seed)
        (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    plain, smooth = tmp_path / "plain", tmp_path / "smooth"
    main([str(tmp_path), "--export", str(plain), "--width", "5.5", "--order", "sac"])
    main([str(tmp_path), "--export", str(smooth), "--width", "5.5", "--order", "sac", "--smooth", "3"])
    changed = {x.name for x in plain.iterdir() if x.read_bytes() != (smooth / x.name).read_bytes()}
    assert changed == {
        "caption.tex",
        "curves.pdf",
        "curves.svg",
        "curve-CartPole-v1.pdf",
        "curve-CartPole-v1.svg",
    }
    assert "smoothed" not in (plain / "caption.tex").read_text()
    caption, page = (smooth / "caption.tex").read_text(), (tmp_path / "report.html").read_text("utf-8")
    assert all(text in caption for text in ("over 2 seeds", r"95\%", "moving average over 3 points"))
    assert "moving average over 3 points" in page
    assert re.search(rb"/MediaBox \[ 0 0 396 ", (smooth / "curves.pdf").read_bytes())  # 72 points to an inch
    # The page's legend and the figure's both give sac the first colour, with a solid line.
    assert re.search(r'stroke="#2563eb" stroke-dasharray="none"/></svg><span>sac<', page)
    legend = (smooth / "curves.svg").read_text("utf-8").partition('id="legend_1"')[2]
    assert re.findall(r"stroke: (#\w+)|>(sac|ppo)<", legend) == [
        ("#2563eb", ""),
        ("", "sac"),
        ("#ea7317", ""),
        ("", "ppo"),
    ]
