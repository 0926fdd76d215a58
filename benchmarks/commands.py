"""Whole `python -m runner` commands, imports included."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import family_megabytes
from benchmarks.page import ROOT


def command(overrides: str, watch_memory: bool = False, tree: Path = ROOT) -> dict[str, Any]:
    """The run's summary, with its `rows`, `wall_seconds` and `peak_megabytes`. `tree` holds the code."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["device=cpu", *overrides.split(), f"hydra.run.dir={folder}"]
        began, peak = time.perf_counter(), 0.0
        with subprocess.Popen(
            [sys.executable, "-m", "runner", *arguments], stdout=subprocess.DEVNULL, cwd=tree
        ) as process:
            while watch_memory and process.poll() is None:
                peak = max(peak, family_megabytes(process.pid))
                time.sleep(0.25)
        seconds = time.perf_counter() - began
        if process.returncode:
            raise RuntimeError(f"the run with {overrides} failed")
        summary = json.loads(Path(folder, "summary.json").read_text())
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return summary | {"rows": rows, "wall_seconds": seconds, "peak_megabytes": peak}
