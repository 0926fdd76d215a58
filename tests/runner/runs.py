"""Starting the runner from a test, and reading what it left."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DIAL = (f"--config-dir={Path(__file__).parent / 'user_conf'}", "algo=dial", "env=gym")
TINY_PPO = ("total_frames=256", "collector.frames_per_batch=64", "algo.epochs=1", "eval.episodes=1")


@dataclass
class Run:
    folder: Path
    status: int = 0
    out: str = ""
    err: str = ""

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def config(self):
        return yaml.safe_load((self.folder / "config.yaml").read_text())

    @property
    def record(self):
        return json.loads((self.folder / "run.json").read_text())

    @property
    def rows(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def log(self):
        return (self.folder / "runner.log").read_text()

    @property
    def checkpoints(self):
        return sorted(int(path.name[7:]) for path in self.folder.glob("checkpoints/frames-*"))

    def column(self, name):
        return [row[name] for row in self.rows if name in row]

    def history(self):
        """The rows, less what depends on the clock."""
        return [{name: x for name, x in row.items() if not name.startswith("perf/")} for row in self.rows]

    def files(self):
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        return {
            path: path.read_bytes()
            for path in paths
            if path.name not in ("runner.log", "console.log", ".lock")
        }

    def job(self, number):
        return Run(self.folder / str(number))


def start(*args, cwd):
    """The real command, in a process group of its own."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-m", "runner", *args],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)
