"""Trains with the presets through `python -m runner`, and stores the returns.

    python -m benchmarks.returns                  # each algorithm on a small task, three seeds
    python -m benchmarks.returns published        # long runs, versus published returns
    python -m benchmarks.returns sac cql --seeds 0
    python -m benchmarks.returns td7_hopper --seeds 1 2 --add   # beside the seeds that are stored
    python -m benchmarks.returns --tables         # from the stored returns to the docs

Each row is stored as soon as its seeds are done.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.page import ROOT, record, store
from benchmarks.return_rows import ROWS, SETS, Row

STORE = ROOT / "benchmarks/results/returns.json"


def train(name: str, seed: int, scratch: Path, extra: list[str]) -> dict[str, float]:
    row, folder, dataset = ROWS[name], scratch / f"{name}-{seed}", scratch / f"dataset-{seed}"
    overrides = [f"seed={seed}", "logger=none", "eval.every_frames=0", "checkpoint.keep=0", "device=cpu"]
    overrides += ["eval.episodes=100", *row.overrides.split()]
    overrides += [f"record='{dataset}'"] * row.records + [f"dataset='{dataset}'"] * row.offline
    command = [sys.executable, "-m", "runner", *overrides, f"hydra.run.dir='{folder}'", *extra]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        output = run.stdout.read()
        _, status, usage = os.wait4(run.pid, 0)  # CPU time says more than the clock on a shared machine
    if status:
        raise SystemExit(f"{name} with seed {seed} failed:\n{output}")
    return json.loads((folder / "summary.json").read_text()) | {
        "cpu_seconds": usage.ru_utime + usage.ru_stime
    }


def stored_runs(name: str, extra: list[str]) -> dict[int, dict[str, float]]:
    """What is stored of a row's seeds. Each gets the row's median frames and times."""
    row, stored = ROWS[name], json.loads(STORE.read_text()).get(name)
    if stored is None:
        return {}
    if stored["overrides"] != [*row.overrides.split(), *extra]:
        raise SystemExit(f"{name} is stored with {' '.join(stored['overrides'])}; run it without --add")
    pairs = zip(stored["seeds"], stored["returns"], strict=True)
    return {seed: stored | {row.metric: value} for seed, value in pairs}


def summarise(row: Row, by_seed: dict[int, dict[str, float]], extra: list[str]) -> dict[str, Any]:
    seeds = sorted(by_seed)
    runs = [by_seed[seed] for seed in seeds]
    returns = [run[row.metric] for run in runs]
    median, target = statistics.median(returns), row.target
    if isinstance(target, str):
        target = json.loads(STORE.read_text())[target]["median"]
    return {
        "task": row.task,
        "overrides": [*row.overrides.split(), *extra],
        "frames": statistics.median_high(run["frames"] for run in runs),
        "seeds": seeds,
        "returns": returns,
        "median": median,
        "train_seconds": statistics.median(run["train_seconds"] for run in runs),
        "cpu_seconds": statistics.median(run["cpu_seconds"] for run in runs if "cpu_seconds" in run),
        "target": None if target is None else f"{'≤' if row.at_most else '≥'} {target:g}",
        "met": None if target is None else median <= target if row.at_most else median >= target,
        "published": row.published,
    }


def table(results: dict[str, dict[str, Any]]) -> str:
    lines = ["| Task | Frames | Each seed | Median | Published |", "|---" * 5 + "|"]
    for result in (results[name] for name in ROWS if name in results):
        digits = 3 if abs(result["median"]) < 0.1 else 2 if abs(result["median"]) < 10 else 0
        reference = result["published"] or ""
        each = ", ".join(f"{value:.{digits}f}" for value in result["returns"])
        cells = result["task"], f"{result['frames']:,}", each, f"{result['median']:.{digits}f}", reference
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def write_tables() -> None:
    stored = json.loads(STORE.read_text())
    for set_name, rows in SETS.items():
        record(set_name, [table({key: stored[key] for key in rows if key in stored})])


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
    parser.add_argument("--add", action="store_true", help="keep a row's other stored seeds")
    parser.add_argument("--print-only", action="store_true", help="store nothing")
    parser.add_argument("--tables", action="store_true", help="train nothing, and write the docs' tables")
    arguments = parser.parse_args()
    if arguments.tables:
        write_tables()
        return 0
    chosen = {name for given in arguments.rows for name in SETS.get(given, [given])}
    if unknown := chosen - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}; use any of {', '.join([*SETS, *ROWS])}")
    chosen |= {"sac"} if any(ROWS[name].offline for name in chosen) else set()
    names, seeds, results = [name for name in ROWS if name in chosen], arguments.seeds, {}
    for name in names if arguments.add else ():
        stored_runs(name, arguments.override)  # refuses other settings before any training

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
                runs = {seed: jobs[name, seed].result() for seed in seeds}
                if arguments.add:  # read only now, as another command may have stored a seed meanwhile
                    runs = stored_runs(name, arguments.override) | runs
                results[name] = summarise(ROWS[name], runs, arguments.override)
                if not arguments.print_only:
                    store(STORE, name, results[name])
                print(table({name: results[name]}).splitlines()[-1], file=sys.stderr, flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    print(table(results))
    return int(any(results[name]["met"] is False for name in names))


if __name__ == "__main__":
    sys.exit(main())
