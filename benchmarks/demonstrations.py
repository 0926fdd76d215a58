"""Cloning, demonstrations in replay, fine-tuning from a clone, and distillation.

python -m benchmarks.demonstrations                 # every part, on three seeds
python -m benchmarks.demonstrations sparse --seeds 100 --print-only
python -m benchmarks.demonstrations --tables        # from the stored results to the docs
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import runner
from benchmarks.page import ROOT, record, store
from runner import evaluate
from runner.datasets import write_dataset

STORE = ROOT / "benchmarks/results/demonstrations.json"
COMMON = "device=cpu threads=1 logger=none eval.episodes=100 eval.every_frames=0"
RECORDING_SEED = 1_000_000  # so that no policy is scored from the starts that it was shown
CAR = "MountainCarContinuous-v0"
SPARSE = (
    f"algo=sac env=gym env.id={CAR} env.wrappers=[{{_target_:benchmarks.demonstrations.Summit}}] "
    "algo.hidden=[64,64] algo.minibatch_size=128 algo.lr=2e-3 algo.tau=0.02 algo.n_step=5 algo.norm=layer "
    "algo.normalize_observations=true algo.initial_alpha=0.1 algo.init_random_frames=1024 total_frames=10240"
)
PRIVILEGED = "env=cartpole env.wrappers=[{_target_:benchmarks.demonstrations.Positions}]"
EVALUATIONS = "eval.episodes=32"
FINE_TUNING = {
    "sac": "algo=sac eval.every_frames=640",
    "sac_at_once": "algo=sac eval.every_frames=640 algo.critic_warmup_frames=0 total_frames=3200",
    "ppo": "algo=ppo eval.every_frames=8192",
}

Figures = Iterator[tuple[str, float]]


class Summit(gym.Wrapper):
    def step(self, action):
        *result, terminated, truncated, info = self.env.step(action)
        return *result, terminated, truncated, info | {"is_success": terminated}


class Positions(gym.ObservationWrapper):
    """CartPole's whole state, and beside it the positions without their velocities."""

    def __init__(self, env):
        super().__init__(env)
        positions = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = gym.spaces.Dict(state=env.observation_space, positions=positions)

    def observation(self, observation):
        return {"state": observation, "positions": observation[::2].copy()}


def rock(seed: int) -> dict[str, Any]:
    """An episode of pushing the car the way that it is already going."""
    env = gym.make(CAR)
    observations, actions, rewards = [env.reset(seed=seed)[0]], [], []
    terminated = truncated = False
    while not (terminated or truncated):
        actions.append(np.float32([1 if observations[-1][1] > 0 else -1]))
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
    return {"observations": observations, "actions": actions, "rewards": rewards, "terminated": terminated}


class Seed:
    """The runs of one seed. Each method of `PARTS` gives figures under the names of `ROWS`."""

    def __init__(self, seed: int, scratch: Path) -> None:
        self.seed, self.scratch = seed, scratch / str(seed)

    def train(self, name: str, overrides: str, *paths: str) -> runner.Result:
        arguments = f"{COMMON} seed={self.seed} {overrides}".split()
        return runner.train(*arguments, *paths, folder=self.scratch / name)

    def clone(self, env: str, algo: str) -> Figures:
        expert, data = self.train(f"{env}-expert", f"algo={algo} env={env}"), self.scratch / f"{env}-data"
        recording = "--episodes", "50", "--seed", str(RECORDING_SEED + self.seed), "--record", str(data)
        if evaluate.main([str(expert.folder), *recording]):
            raise SystemExit(f"{env} could not be recorded")
        clone = self.train(f"{env}-clone", f"algo=bc env={env}", f"dataset={data}")
        yield f"{env}_expert", (theirs := expert.summary["eval/return_mean"])
        yield f"{env}_clone", (ours := clone.summary["eval/return_mean"])
        yield f"{env}_gap", 100 * (theirs - ours) / abs(theirs)

    def cartpole(self) -> Figures:
        yield from self.clone("cartpole", "ppo")

    def pendulum(self) -> Figures:
        yield from self.clone("pendulum", "sac")
        clone = self.scratch / "pendulum-clone"
        start = runner.evaluate_policy(clone, overrides=[EVALUATIONS])["eval/return_mean"]
        for name, overrides in FINE_TUNING.items():
            rows = self.train(name, f"env=pendulum {EVALUATIONS} {overrides}", f"init_from={clone}").metrics
            worst = min(row["eval/return_mean"] for row in rows if "eval/return_mean" in row)
            yield name, 100 * (start - worst) / abs(start)

    def sparse(self) -> Figures:
        env, data = gym.make(CAR), self.scratch / "car-data"
        episodes = [rock(RECORDING_SEED + 25 * self.seed + number) for number in range(25)]
        write_dataset(data, env.observation_space, env.action_space, episodes)
        yield "shown", 100 * self.train("shown", SPARSE, f"dataset={data}").summary["eval/success_rate"]
        yield "alone", 100 * self.train("alone", SPARSE).summary["eval/success_rate"]

    def distill(self) -> Figures:
        entries = "algo.actor_observations=[state] algo.critic_observations=[state]"
        teacher = self.train("teacher", f"{PRIVILEGED} {entries}")
        yield "teacher", teacher.summary["eval/return_mean"]
        for name, memory in (("student", "gru"), ("forgetful", "null")):
            overrides = (
                f"algo=distill {PRIVILEGED} algo.actor_observations=[positions] algo.recurrent={memory}"
            )
            yield (
                name,
                self.train(name, overrides, f"algo.teacher={teacher.folder}").summary["eval/return_mean"],
            )


PARTS = ("cartpole", "pendulum", "sparse", "distill")
ROWS = {  # what is measured, and any target that each seed must meet
    "cartpole_expert": ("CartPole: the expert's return (PPO)", None),
    "cartpole_clone": ("Its clone's, from 50 episodes", None),
    "cartpole_gap": ("The clone's shortfall, %", ("≤", 5)),
    "pendulum_expert": ("Pendulum: the expert's return (SAC)", None),
    "pendulum_clone": ("Its clone's, from 50 episodes", None),
    "pendulum_gap": ("The clone's shortfall, %", ("≤", 5)),
    "sac": ("SAC from that clone: its worst evaluation's shortfall, %", ("≤", 20)),
    "sac_at_once": ("The same in 3,200 frames with `algo.critic_warmup_frames=0`", None),
    "ppo": ("PPO from that clone: its worst evaluation's shortfall, %", ("≤", 20)),
    "shown": ("MountainCarContinuous: SAC's successes with 25 demonstrations, %", ("≥", 90)),
    "alone": ("The same without them", None),
    "teacher": ("CartPole: a teacher's return (PPO)", None),
    "student": ("That of a GRU student that sees only positions", ("≥", 475)),
    "forgetful": ("The same without memory", None),
}


def is_met(name: str, values: list[float]) -> bool:
    sign, limit = ROWS[name][1] or ("≤", np.inf)
    return max(values) <= limit if sign == "≤" else min(values) >= limit


def table(parts: dict[str, Any]) -> list[str]:
    figures = {name: values for part in parts.values() for name, values in part["figures"].items()}
    lines = ["| Figure | Each seed |", "|---|---|"]
    for name in filter(figures.__contains__, ROWS):
        each = ", ".join(f"{value:.0f}" if abs(value) >= 100 else f"{value:.1f}" for value in figures[name])
        lines.append(f"| {ROWS[name][0]} | {each} |")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--print-only", action="store_true", help="store nothing")
    parser.add_argument("--tables", action="store_true", help="train nothing, and write the docs' table")
    arguments = parser.parse_args()
    if arguments.tables:
        record("demonstrations", table(json.loads(STORE.read_text())))
        return 0
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}; use any of {', '.join(PARTS)}")
    torch.set_num_threads(1)
    results = {}
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            each = [dict(getattr(Seed(seed, Path(scratch)), part)()) for seed in arguments.seeds]
        figures = {name: [one[name] for one in each] for name in each[0]}
        results[part] = {"seeds": arguments.seeds, "figures": figures}
        if not arguments.print_only:
            store(STORE, part, results[part])
    print("\n".join(table(results)))
    return int(not all(is_met(*pair) for part in results.values() for pair in part["figures"].items()))


if __name__ == "__main__":
    sys.exit(main())
