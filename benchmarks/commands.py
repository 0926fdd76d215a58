"""Whole `python -m runner` commands, imports included."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import family_megabytes
from benchmarks.page import ROOT

PEERS = ROOT / ".venv-peers/bin/python"  # which `make benchmarks` installs


def seconds(arguments: list[str], python: Path | None = None, **environment: str) -> float:
    """From `python -m` to its exit. `FOLDER`, in an argument or a variable, is the name for a new one."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [
            str(python or sys.executable),
            "-m",
            *(x.replace("FOLDER", f"{scratch}/run") for x in arguments),
        ]
        variables = os.environ | {
            name: x.replace("FOLDER", f"{scratch}/run") for name, x in environment.items()
        }
        began = time.perf_counter()
        subprocess.run(command, cwd=ROOT, env=variables, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - began


@contextlib.contextmanager
def config_file(overrides: list[str]) -> Iterator[str]:
    """Our config, for a peer's script to read."""
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run(
            [sys.executable, "-m", "runner", "--cfg", "job", *overrides], cwd=ROOT, stdout=file, check=True
        )
        yield file.name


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
