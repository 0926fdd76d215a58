"""Steady-state training versus Stable-Baselines3, with the same envs, networks, updates and threads.

The settings are RL Baselines3 Zoo's, but that SAC and TD3 take their one update per frame 64 at a time on
both sides. Each contender trains on for a short stretch in each round.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

from benchmarks.harness import Result, best, compare, interleave
from collectors import Collector, EnvRecipe
from runner.algorithms.interface import Clock
from tests.runner.algorithms.building import build

NATIVE_BFLOAT16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
RANDOM_FRAMES = 256
COMPILED = {"compiled": {"compile": "default"}}
BFLOAT16 = {
    "bfloat16": {"precision": "bfloat16"},
    "compiled bfloat16": {"precision": "bfloat16", "compile": "default"},
}


@dataclass(frozen=True)
class Row:
    name: str
    env: str
    num_envs: int
    frames_per_batch: int
    stretch: int  # frames in a round
    ours: dict[str, Any]
    theirs: dict[str, Any]
    targets: tuple[float, float] = (1.5, 2.5)  # eager in float32, and in our best mode
    wide: bool = False  # its layers are large enough for bfloat16 to apply


RAW = {"normalize_observations": False, "normalize_rewards": False}
PPO = {"lr": 1e-3, "gamma": 0.98, "lmbda": 0.8, "epochs": 20, "minibatch_size": 256, **RAW}
SB3_PPO = {
    "learning_rate": 1e-3,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "n_epochs": 20,
    "batch_size": 256,
    "n_steps": 32,
}
PENDULUM = {"lr": 1e-3, "init_random_frames": RANDOM_FRAMES}
SB3_PENDULUM = {
    "learning_rate": 1e-3,
    "learning_starts": RANDOM_FRAMES,
    "train_freq": 64,
    "gradient_steps": 64,
}
DQN = {
    "lr": 2.3e-3,
    "init_random_frames": RANDOM_FRAMES,
    "updates_per_frame": 0.5,
    "target_update_interval": 128,
    "double": False,
    "epsilon_end": 0.04,
    "epsilon_frames": 1,
}
SB3_DQN = {
    "learning_rate": 2.3e-3,
    "learning_starts": RANDOM_FRAMES,
    "batch_size": 64,
    "train_freq": 256,
    "gradient_steps": 128,
    "target_update_interval": 256,
    "exploration_initial_eps": 0.04,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
TD3 = PENDULUM | {"gamma": 0.98, "hidden": [400, 300]}
SB3_TD3 = SB3_PENDULUM | {"gamma": 0.98, "action_noise": NormalActionNoise([0.0], [0.1])}
ROWS = [
    Row("ppo", "CartPole-v1", 8, 256, 2560, PPO, SB3_PPO, (2.5, 4)),
    Row("sac", "Pendulum-v1", 1, 64, 64, PENDULUM, SB3_PENDULUM, wide=True),
    Row("td3", "Pendulum-v1", 1, 64, 64, TD3, SB3_TD3, wide=True),
    Row("dqn", "CartPole-v1", 1, 256, 1024, DQN, SB3_DQN),
]


def timed(train: Callable[[], object], frames: int) -> Callable[[], float]:
    def measure() -> float:
        start = time.perf_counter()
        train()
        return frames / (time.perf_counter() - start)

    return measure


def our_trainer(row: Row, resources: ExitStack, **mode: str) -> tuple[Callable[[], float], float]:
    """A contender, and the seconds to the end of its first updates, which include any compiling."""
    start, recipe, frames = time.perf_counter(), EnvRecipe(row.env), 0
    algorithm = build(row.name, row.ours, *recipe.spaces(), total_frames=10**6, **mode)
    collector = Collector(
        recipe,
        algorithm.policy,
        num_envs=row.num_envs,
        frames_per_batch=row.frames_per_batch,
        total_frames=-1,
        init_random_frames=algorithm.init_random_frames,
        replay_buffer=algorithm.replay,
        seed=0,
    )
    resources.enter_context(collector)

    def train(count: int = row.stretch) -> None:
        nonlocal frames
        for _ in range(count // row.frames_per_batch):
            batch, frames = next(collector), frames + row.frames_per_batch
            clock = Clock(frames, frames // row.frames_per_batch - 1)
            algorithm.update(batch if algorithm.replay is None else None, clock)
            collector.update_policy_weights_()

    train(RANDOM_FRAMES + row.frames_per_batch)
    return timed(train, row.stretch), time.perf_counter() - start


def sb3_trainer(row: Row) -> tuple[Callable[[], float], float]:
    start, cls = time.perf_counter(), getattr(sb3, row.name.upper())
    model = cls("MlpPolicy", make_vec_env(row.env, row.num_envs), device="cpu", seed=0, **row.theirs)
    model.learn(RANDOM_FRAMES + row.frames_per_batch)
    contender = timed(lambda: model.learn(row.stretch, reset_num_timesteps=False), row.stretch)
    return contender, time.perf_counter() - start


def measure(row: Row) -> Iterator[Result]:
    torch.compiler.reset()
    peer, work = "Stable-Baselines3", f"Train {row.name.upper()} on {row.env}"
    modes = COMPILED | BFLOAT16 if row.wide and NATIVE_BFLOAT16 else COMPILED
    with ExitStack() as resources:
        trainers = {peer: sb3_trainer(row), "ours, eager": our_trainer(row, resources)}
        trainers |= {f"ours, {name}": our_trainer(row, resources, **mode) for name, mode in modes.items()}
        figures = interleave({name: contender for name, (contender, _) in trainers.items()}, rounds=7)
    fastest = best(figures, "ours")
    mode, ours, theirs = fastest.removeprefix("ours, "), trainers[fastest][1], trainers[peer][1]
    yield compare(f"{work}, eager float32", figures, "ours, eager", peer, "frames/s", row.targets[0])
    yield compare(f"{work}, best mode ({mode})", figures, fastest, peer, "frames/s", row.targets[1])
    yield Result(f"{work}, start-up ({mode})", peer, "s", ours, theirs, ours / theirs, at_most=True)


def run() -> Iterator[Result]:
    for row in ROWS:
        yield from measure(row)
