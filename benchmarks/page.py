"""Writes results into the docs, as tables."""

import json
import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.harness import Result

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs/results.md"
HEAD = "| Work | Versus | Ours | Theirs | Ratio |\n|---|---|--:|--:|--:|"


def _number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def row(result: Result) -> str:
    ours, theirs = (f"{_number(value)} {result.unit}" for value in (result.ours, result.theirs))
    return f"| {result.work} | {result.versus} | {ours} | {theirs} | {result.ratio:.2f} |"


def verdict(result: Result) -> str:
    """For the console. The docs give figures, and no targets."""
    if result.target is None:
        return ""
    return f" {'met' if result.met else 'MISSED'}: {'≤' if result.at_most else '≥'} {result.target:.3g}"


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


def record(name: str, lines: list[str]) -> None:
    """Benchmarks that serve only the developers have no place on the page."""
    if f"<!-- {name} -->" in RESULTS.read_text():
        fill(RESULTS, name, "\n".join(lines))
