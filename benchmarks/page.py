"""Keeps results in benchmarks/results/, and shows them in the docs as tables and a chart."""

import json
import os
import re
import textwrap
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.harness import Result

ROOT = Path(__file__).parents[1]
STORE, PAGE = ROOT / "benchmarks/results/speed.json", ROOT / "docs/benchmarks.md"
HEAD = "| Work | Versus | Ours | Theirs | Ratio | Target |\n|---|---|--:|--:|--:|---|"
CHARTED = {"collection": "Collect ", "workers": "Collect ", "training": "", "updates": ""}
PEERS = {"TorchRL": "#4477aa", "Stable-Baselines3": "#ee7733"}


def _number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def row(result: Result) -> str:
    target = "" if result.target is None else f"{'≤' if result.at_most else '≥'} {result.target:.3g}"
    ours, theirs = (f"{_number(value)} {result.unit}" for value in (result.ours, result.theirs))
    digits = 3 if round(result.ratio, 2) == round(result.target or 0, 2) else 2  # a close call
    cells = result.work, result.versus, ours, theirs, f"{result.ratio:.{digits}f}", target
    return f"| {' | '.join(cells)}{'' if result.met else ', **missed**'} |"


def machine() -> str:
    import torch

    cpu = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    parts = [f"{os.cpu_count()} cores of {cpu.get('model name', 'an unnamed processor')}"]
    parts += [f"family {cpu['cpu family']} model {cpu['model']}"] if "cpu family" in cpu else []
    parts += [torch.backends.cpu.get_cpu_capability()]
    parts += [torch.cuda.get_device_name()] if torch.cuda.is_available() else []
    return ", ".join([*parts, f"torch {version('torch')}"])


def fill(page: Path, name: str, text: str) -> None:
    """Put `text` between the page's two comments for `name`."""
    opening, closing = f"<!-- {name} -->\n", f"<!-- /{name} -->"
    before, rest = page.read_text().split(opening)
    page.write_text(f"{before}{opening}{text}\n{closing}{rest.split(closing)[1]}")


def store(file: Path, name: str, value: Any) -> dict[str, Any]:
    """Keep `value` under `name`, and return all that the file now holds."""
    stored = (json.loads(file.read_text()) if file.exists() else {}) | {name: value}
    file.write_text(json.dumps(stored, indent=1, ensure_ascii=False) + "\n")
    return stored


def record(name: str, results: list[Result]) -> None:
    stored = store(STORE, name, [asdict(result) for result in results])
    fill(PAGE, name, "\n".join([HEAD, *map(row, results), "", f"Measured on {machine()}."]))
    if name in CHARTED:
        draw_chart({key: [Result(**fields) for fields in rows] for key, rows in stored.items()})


def draw_chart(results: dict[str, list[Result]]) -> None:
    from matplotlib.figure import Figure

    bars = [
        (prefix + result.work, result, peer)
        for name, prefix in CHARTED.items()
        for result in results.get(name, [])
        for peer in PEERS
        if result.versus.startswith(peer) and not result.at_most
    ]
    figure = Figure(figsize=(9, 1.2 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for peer, colour in PEERS.items():
        ratios = {place: result.ratio for place, (_, result, other) in enumerate(bars) if other == peer}
        axes.barh(list(ratios), list(ratios.values()), color=colour, label=f"versus {peer}")
        for place, ratio in ratios.items():
            axes.text(0.83, place, f"{ratio:.2f}", color="white", fontsize=8, va="center")
    targets = {place: result.target for place, (_, result, _) in enumerate(bars) if result.target}
    axes.plot(list(targets.values()), list(targets), "k|", markersize=13, label="target")
    axes.set_yticks(range(len(bars)), [textwrap.shorten(label, 70) for label, _, _ in bars], fontsize=8)
    axes.set(xscale="log", xlim=(0.8, None), ylim=(len(bars), -1), xlabel="times as fast as the peer")
    axes.set_xticks([1, 2, 3, 5, 10], ["1", "2", "3", "5", "10"])
    axes.minorticks_off()
    axes.legend(loc="lower right")
    figure.savefig(ROOT / "docs/images/benchmarks.png", dpi=100)
