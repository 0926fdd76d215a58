"""What pruning saves on `experiment=tune_ppo`, and how the best settings then do on new seeds.

    python -m benchmarks.search            # about five CPU minutes for each sampler seed
    python -m benchmarks.search --tables   # from the stored results to the docs

A search is 20 trials on three seeds, one job after another.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import yaml

from benchmarks.page import ROOT, record, store
from benchmarks.report import cpu_seconds

STORE = ROOT / "benchmarks/results/search.json"
SEARCH = ("experiment=tune_ppo", "seed=0,1,2", "device=cpu", "threads=1", "checkpoint.keep=0")
NEW_SEEDS = range(3, 13)


def sweep(folder: Path, *arguments: str) -> tuple[list[dict[str, Any]], float]:
    """The jobs' summaries, and the CPU seconds of them all."""
    quiet = "hydra/launcher=basic", "logger=none", f"hydra.sweep.dir='{folder}'"
    seconds = cpu_seconds("-m", "runner", "-m", *arguments, *quiet)
    jobs = sorted(folder.glob("*/summary.json"), key=lambda path: int(path.parent.name))
    return [json.loads(path.read_text()) for path in jobs], seconds


def search(folder: Path, sampler_seed: int, pruner: str) -> dict[str, Any]:
    choices = f"hydra.sweeper.sampler.seed={sampler_seed}", f"hydra.sweeper.pruner={pruner}"
    jobs, seconds = sweep(folder / "search", *SEARCH, *choices)
    best = yaml.safe_load((folder / "search/optimization_results.yaml").read_text())
    config = f"--config-dir={folder / 'search'}", "--config-name=best_trial"
    new, _ = sweep(folder / "new", *config, f"seed={','.join(map(str, NEW_SEEDS))}", "eval.every_frames=0")
    return {
        "sampler_seed": sampler_seed,
        "pruner": pruner,
        "pruned_trials": sum(job["status"] == "pruned" for job in jobs),
        "frames": sum(job["frames"] for job in jobs),
        "cpu_seconds": seconds,
        "best_params": best["best_params"],
        "best_value": best["best_value"],
        "new_seeds": list(NEW_SEEDS),
        "returns": [job["eval/return_mean"] for job in new],
    }


def table() -> list[str]:
    stored = json.loads(STORE.read_text())
    head = "Sampler seed", "Pruner", "Trials pruned", "Frames", "CPU time", "Best rate, epochs", "Its return"
    lines = [f"| {' | '.join(head)} | On {len(NEW_SEEDS)} new seeds: mean (worst) |", "|---" * 8 + "|"]
    for x in stored.values():
        share = x["frames"] / stored[f"{x['sampler_seed']}-null"]["frames"]
        cells = (
            *(x["sampler_seed"], x["pruner"].replace("null", "none"), x["pruned_trials"]),
            f"{x['frames']:,} ({share:.0%})",
            f"{x['cpu_seconds']:.0f} s",
            f"{x['best_params']['algo.lr']:.2g}, {x['best_params']['algo.epochs']}",
            f"{x['best_value']:.0f}",
            f"{statistics.fmean(x['returns']):.0f} ({min(x['returns']):.0f})",
        )
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sampler-seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--tables", action="store_true", help="train nothing, and write the docs' table")
    arguments = parser.parse_args()
    if arguments.tables:
        record("search", table())
        return
    for seed in arguments.sampler_seeds:
        for pruner in ("null", "median"):
            with tempfile.TemporaryDirectory() as scratch:
                store(STORE, f"{seed}-{pruner}", search(Path(scratch), seed, pruner))
    print(*table(), sep="\n")


if __name__ == "__main__":
    main()
