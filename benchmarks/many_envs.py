"""PPO on thousands of tensor Pendulums: versus rsl_rl's, and with ten times the envs."""

import contextlib
import io
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from tensordict import TensorDict

import runner
from benchmarks.commands import command
from benchmarks.harness import Result, column, compare, interleave
from benchmarks.window import Window
from collectors.envs.tensor_pendulum import TensorPendulum

ENVS, STEPS, EPOCHS, MINIBATCHES, BATCHES = 4096, 32, 4, 4, 5
WARM_UP = 5  # batches, by which all is compiled


def overrides(envs: int, batches: int) -> str:
    frames = envs * STEPS
    return (
        f"env=tensor_pendulum device=cpu collector.num_envs={envs} collector.frames_per_batch={frames} "
        f"algo.epochs={EPOCHS} algo.minibatch_size={frames // MINIBATCHES} total_frames={batches * frames} "
        "logger=none eval.episodes=0 checkpoint.keep=0"
    )


def ours() -> float:
    frames, quiet = ENVS * STEPS, contextlib.redirect_stdout(io.StringIO())
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile("r") as file, quiet:
        window = Window(WARM_UP * frames, (WARM_UP + BATCHES) * frames, file.name)
        runner.train(*overrides(ENVS, 100).split(), callbacks=[window], folder=folder)
        return float(file.read())


class PendulumForRslRl:
    num_envs, num_actions, max_episode_length, device, cfg = ENVS, 1, 200, "cpu", None

    def __init__(self) -> None:
        self._env = TensorPendulum(ENVS)

    def get_observations(self) -> TensorDict:
        return TensorDict({"policy": self._env.reset(seed=0)[0]}, [ENVS])

    def step(self, actions: torch.Tensor) -> Any:
        observation, reward, _, truncated, _ = self._env.step(actions)
        return TensorDict({"policy": observation}, [ENVS]), reward, truncated, {"time_outs": truncated}


def rsl_rl() -> float:
    """With our networks, normaliser and updates, and with no logging or check for NaN."""
    from rsl_rl.runners import OnPolicyRunner

    network = {"class_name": "MLPModel", "hidden_dims": [64, 64], "activation": "tanh"}
    network |= {"obs_normalization": True}
    updates = {"num_learning_epochs": EPOCHS, "num_mini_batches": MINIBATCHES, "schedule": "fixed"}
    config = {
        "num_steps_per_env": STEPS,
        "check_for_nan": False,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO", "use_clipped_value_loss": False, **updates},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        peer = OnPolicyRunner(PendulumForRslRl(), config)
        peer.learn(1)
        began = time.perf_counter()
        peer.learn(BATCHES)
    return BATCHES * ENVS * STEPS / (time.perf_counter() - began)


def run() -> Iterator[Result]:
    peer = f"rsl_rl {version('rsl-rl-lib')}"
    torch.set_num_threads(os.cpu_count() or 1)  # which suits the peer, and is the most that a run may take
    figures = interleave({"ours": ours, peer: rsl_rl}, 3, warm_up=False)
    yield compare(f"PPO, {ENVS:,} tensor Pendulums", figures, "ours", peer, "frames/s", 1.3)
    usual, tenfold = (f"{envs:,} envs" for envs in (ENVS, 10 * ENVS))
    contenders = {
        name: partial(command, f"{overrides(envs, 2)} compile=off", watch_memory=True)
        for name, envs in ((usual, ENVS), (tenfold, 10 * ENVS))
    }
    runs = interleave(contenders, 1, warm_up=False)
    for what, key, unit in (
        ("Time for two batches", "train_seconds", "s"),
        ("Memory", "peak_megabytes", "MB"),
    ):
        yield compare(f"{what}, {tenfold}", column(runs, key), tenfold, usual, unit, 10, at_most=True)
