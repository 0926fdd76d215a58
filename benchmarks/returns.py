"""Trains with the presets through `python -m runner`, and writes the tables in docs/algorithms.md.

    python -m benchmarks.returns                  # each algorithm on a small task, three seeds
    python -m benchmarks.returns published        # long runs, versus published returns
    python -m benchmarks.returns sac cql --seeds 0

Each row is stored as soon as its seeds are done.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.page import ROOT, fill, store

STORE, PAGE = ROOT / "benchmarks/results/returns.json", ROOT / "docs/algorithms.md"
RECALL = (
    "env=gym env.id=tests.runner.tiny_envs:Recall-v0 total_frames=10240 collector.frames_per_batch=256 "
    "algo.lr=3e-3 algo.epochs=4 eval.episodes=200"
)


@dataclass(frozen=True)
class Row:
    task: str
    overrides: str
    target: float | None = None
    at_most: bool = False
    published: str | None = None
    records: bool = False  # its transitions are the dataset of the offline rows
    offline: bool = False


def zoo(algo: str, env: str, published: str) -> Row:
    return Row(f"{algo.upper()}, {env}", f"algo={algo} env={env.lower()}", published=published)


SMALL = {
    **{
        name: Row(f"{name.upper()}, CartPole", f"algo={name} env=cartpole", 475)
        for name in ("ppo", "a2c", "reinforce", "dqn", "pqn")
    },
    "dqn_acrobot": Row("DQN, Acrobot", "algo=dqn env=acrobot", -90),
    **{
        name: Row(f"{name.upper()}, Pendulum", f"algo={name} env=pendulum", -200, records=name == "sac")
        for name in ("ddpg", "td3", "sac", "redq")
    },
    "crossq": Row("CrossQ, Pendulum", "algo=crossq env=pendulum", -200),
    **{
        name: Row(
            f"{name.upper()}, Pendulum, from SAC's run", f"algo={name} env=pendulum", -250, offline=True
        )
        for name in ("cql", "iql")
    },
    "lstm": Row("PPO with an LSTM, memory task", f"{RECALL} algo.recurrent=lstm", 0.95),
    "no_memory": Row("Feed-forward PPO, memory task", RECALL, 0.65, at_most=True),
}
PUBLISHED = {
    "ppo_acrobot": zoo("ppo", "Acrobot", "-74"),
    "ppo_halfcheetah": zoo("ppo", "HalfCheetah", "5819"),
    "ppo_hopper": zoo("ppo", "Hopper", "2410"),
    "ppo_walker2d": zoo("ppo", "Walker2d", "3479"),
    "sac_halfcheetah": zoo("sac", "HalfCheetah", "9535"),
    "td3_halfcheetah": zoo("td3", "HalfCheetah", "9656"),
}
SETS, ROWS = {"small": SMALL, "published": PUBLISHED}, SMALL | PUBLISHED


def train(name: str, seed: int, scratch: Path, extra: list[str]) -> dict[str, float]:
    row, folder, dataset = ROWS[name], scratch / f"{name}-{seed}", scratch / f"dataset-{seed}"
    overrides = [f"seed={seed}", "logger=none", "eval.every_frames=0", "checkpoint.keep=0", "device=cpu"]
    overrides += [] if "eval.episodes" in row.overrides else ["eval.episodes=100"]
    overrides += [f"record='{dataset}'"] * row.records + [f"dataset='{dataset}'"] * row.offline
    command = [
        sys.executable,
        "-m",
        "runner",
        *row.overrides.split(),
        *overrides,
        f"hydra.run.dir='{folder}'",
    ]
    process = subprocess.run([*command, *extra], cwd=ROOT, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{name} with seed {seed} failed:\n{process.stdout}{process.stderr}")
    return json.loads((folder / "summary.json").read_text())


def summarise(row: Row, seeds: list[int], runs: list[dict[str, float]], extra: list[str]) -> dict[str, Any]:
    returns = [run["eval/return_mean"] for run in runs]
    median = statistics.median(returns)
    return {
        "task": row.task,
        "overrides": [*row.overrides.split(), *extra],
        "frames": runs[0]["frames"],
        "seeds": seeds,
        "returns": returns,
        "median": median,
        "train_seconds": statistics.median(run["train_seconds"] for run in runs),
        "target": None if row.target is None else f"{'≤' if row.at_most else '≥'} {row.target}",
        "met": None if row.target is None else median <= row.target if row.at_most else median >= row.target,
        "published": row.published,
    }


def table(results: dict[str, dict[str, Any]]) -> str:
    lines = ["| Task | Frames | Each seed | Median | Target or published | Training time |", "|---" * 6 + "|"]
    for result in (results[name] for name in ROWS if name in results):
        digits = 2 if abs(result["median"]) < 10 else 0
        reference = result["published"] or result["target"] + ("" if result["met"] else ", missed")
        each = ", ".join(f"{value:.{digits}f}" for value in result["returns"])
        cells = result["task"], f"{result['frames']:,}", each, f"{result['median']:.{digits}f}", reference
        lines.append(f"| {' | '.join(cells)} | {result['train_seconds']:.0f} s |")
    return "\n".join(lines)


def record(name: str, result: dict[str, Any]) -> None:
    stored = store(STORE, name, result)
    for set_name, rows in SETS.items():
        fill(PAGE, set_name, table({key: stored[key] for key in rows if key in stored}))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=["small"], help=f"any of: {', '.join([*SETS, *ROWS])}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, choices=(1, 2), default=2)
    parser.add_argument(
        "--override", action="append", default=[], help="for each run, e.g. total_frames=100000"
    )
    parser.add_argument("--print-only", action="store_true", help="leave the docs as they are")
    arguments = parser.parse_args()
    chosen = {name for given in arguments.rows for name in SETS.get(given, [given])}
    if unknown := chosen - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}; use any of {', '.join([*SETS, *ROWS])}")
    chosen |= {"sac"} if any(ROWS[name].offline for name in chosen) else set()
    names, seeds, results = [name for name in ROWS if name in chosen], arguments.seeds, {}

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as pool:
        jobs = {}

        def job(name: str, seed: int) -> dict[str, float]:
            if ROWS[name].offline:
                jobs["sac", seed].result()  # submitted earlier, so it is done or running
            return train(name, seed, Path(scratch), arguments.override)

        for name in names:
            for seed in seeds:
                jobs[name, seed] = pool.submit(job, name, seed)
        try:
            for name in names:
                runs = [jobs[name, seed].result() for seed in seeds]
                results[name] = summarise(ROWS[name], seeds, runs, arguments.override)
                if not arguments.print_only:
                    record(name, results[name])
                print(table({name: results[name]}).splitlines()[-1], file=sys.stderr, flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    print(table(results))
    return int(any(results[name]["met"] is False for name in names))


if __name__ == "__main__":
    sys.exit(main())
