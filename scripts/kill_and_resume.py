"""Kills a PPO run and a SAC run with SIGKILL, again and again, and checks what each resume makes of it.

python scripts/kill_and_resume.py [--kills 20] [--seed 0]
"""

import argparse
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from runner.tracking.metrics_file import read_metrics


@dataclass(frozen=True)
class Trial:
    overrides: str
    batch: int
    interval: int


TRIALS = {
    "PPO": Trial("algo=ppo env=cartpole collector=multisync", batch=512, interval=2048),
    "SAC": Trial("algo=sac env=pendulum algo.hidden=[64,64] algo.minibatch_size=64", batch=50, interval=200),
}


def check(holds: object, failure: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {failure}")


def logged_frames(folder: Path) -> int:
    rows = read_metrics(folder)
    return rows[-1]["frames"] if rows else 0


def wait_until(condition: Callable[[], object], process: subprocess.Popen, pause: float = 0.02) -> None:
    while not condition():
        check(process.poll() is None, f"the run ended early, with status {process.returncode}")
        time.sleep(pause)


def saving_since(folder: Path, moment: float) -> bool:
    try:
        return (folder / "checkpoints/.partial").stat().st_mtime > moment
    except FileNotFoundError:
        return False


def kill_later(
    process: subprocess.Popen, folder: Path, target: int, in_save: bool, rng: random.Random
) -> bool:
    """Kills the run soon after frame `target`, and says whether it was in the middle of a save."""
    started = time.time()
    metrics = folder / "metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.stat().st_mtime > started, process)
    wait_until(lambda: logged_frames(folder) >= target, process)
    if in_save:
        wait_until(lambda: saving_since(folder, started), process, pause=0.0002)
    time.sleep(rng.uniform(0, 0.002 if in_save else 0.05))
    process.send_signal(signal.SIGKILL)
    process.wait()
    return saving_since(folder, started)


def run_trial(name: str, trial: Trial, folder: Path, kills: int, rng: random.Random) -> None:
    total = trial.interval * (4 * kills + 10)
    arguments = [
        *trial.overrides.split(),
        f"total_frames={total}",
        f"collector.frames_per_batch={trial.batch}",
        f"log_every_frames={trial.batch}",
        f"checkpoint.every_frames={trial.interval}",
        f"hydra.run.dir={folder}",
        "logger=none",
    ]
    targets = sorted(rng.randrange(2 * trial.interval, 3 * kills * trial.interval) for _ in range(kills))
    reached, mid_save = [], 0
    for number, target in enumerate([*targets, None]):
        command = [sys.executable, "-m", "runner", *([f"resume={folder}"] if number else arguments)]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            if target is None:
                check(process.wait() == 0, f"the last resume exited with status {process.returncode}")
            else:
                mid_save += kill_later(process, folder, target, number % 2 == 1, rng)
                reached.append(logged_frames(folder))
        finally:
            process.kill()

    log = (folder / "runner.log").read_text()
    resumed = [int(frames) for frames in re.findall(r"Resuming at frame (\d+)", log)]
    check(len(resumed) == kills, f"{len(resumed)} resumes found a checkpoint, after {kills} kills")
    check("damaged" not in log, "a kill left a damaged checkpoint")
    lost = max(before - after for before, after in zip(reached, resumed, strict=True))
    check(lost <= trial.interval, f"a kill lost {lost} frames, with a checkpoint every {trial.interval}")
    history = [json.loads(line)["frames"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    check(history == list(range(trial.batch, total + 1, trial.batch)), "the history has a gap or a repeat")
    check(mid_save, "no kill fell inside a save")
    summary = json.loads((folder / "summary.json").read_text())
    print(
        f"{name}: {kills} kills, {mid_save} during a save; at most {lost} frames lost, with a checkpoint "
        f"every {trial.interval}; {summary['status']} at frame {summary['frames']} with {len(history)} rows "
        f"in order and a return of {summary['eval/return_mean']:.0f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, trial in TRIALS.items():
            run_trial(name, trial, Path(scratch, name), options.kills, random.Random(f"{name}{options.seed}"))
