"""The CPU time of a report on a thousand runs, with its export, and of loading them as DataFrames."""

import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from runner import train
from runner.config.text import dump_yaml, load_yaml

HEAD = "| Tasks | Methods | Seeds | Report with `--export` | Both DataFrames |\n|--:|--:|--:|--:|--:|"
SHAPES = [(10, 10, 10), (25, 4, 10), (1, 1000, 1)]
ROWS = 100  # what a run logs by default
LOAD = (
    "import sys; from runner import load_results as load; load(sys.argv[1]); load(sys.argv[1], curves=True)"
)


def write_sweep(sweep: Path, real: Path, shape: tuple[int, int, int]) -> None:
    """Copies of a real run's files, with other settings and made-up returns."""
    generator = np.random.default_rng(0)
    config, summary = load_yaml((real / "config.yaml").read_text()), (real / "summary.json").read_text()
    rows = [json.loads(line) for line in (real / "metrics.jsonl").read_text().splitlines()]
    for job, (task, method, seed) in enumerate(np.ndindex(shape)):
        config["env"]["id"], config["algo"]["lr"], config["seed"] = f"Task{task}-v0", (method + 1) / 1e4, seed
        best = generator.normal(100 + method, 10)
        for row in rows:
            for name in {"train/return_mean", "eval/return_mean"} & row.keys():
                row[name] = best * row["frames"] / rows[-1]["frames"] + generator.normal()
        text = dump_yaml(config)
        files = {
            "config.yaml": text,
            ".hydra/config.yaml": text,
            ".hydra/overrides.yaml": dump_yaml(
                [f"env.id={config['env']['id']}", f"algo.lr={config['algo']['lr']}", f"seed={seed}"]
            ),
            "metrics.jsonl": "".join(json.dumps(row) + "\n" for row in rows),
            "summary.json": json.dumps(json.loads(summary) | {"eval/return_mean": best}),
        }
        (sweep / f"{job}/.hydra").mkdir(parents=True)
        for name, content in files.items():
            (sweep / str(job) / name).write_text(content)


def cpu_seconds(*arguments: str) -> float:
    """Of a whole Python process, its imports included."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def run() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as real:
        small = "logger=none device=cpu collector.frames_per_batch=64 algo.epochs=1 eval.episodes=1"
        train(*small.split(), f"total_frames={64 * ROWS}", "eval.every_frames=640", folder=real)
        for shape in SHAPES:
            with tempfile.TemporaryDirectory() as sweep:
                write_sweep(Path(sweep), Path(real), shape)
                commands = [("-m", "runner.report", sweep, "--export", f"{sweep}/paper"), ("-c", LOAD, sweep)]
                cells = [*map(str, shape), *(f"{cpu_seconds(*command):.0f} s" for command in commands)]
                yield f"| {' | '.join(cells)} |"
