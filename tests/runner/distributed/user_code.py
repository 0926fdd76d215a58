"""Envs, algorithms and callbacks as a user would write them, whose behaviour depends on the rank."""

import os
import signal
import socket
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from runner.algorithms.ppo import PPO

RANK = int(os.environ.get("RANK", "0"))


class Ranked(gym.Env):
    """Episodes last 2 steps on rank 0 and 8 on rank 1. It observes the rank, the step and a random tag."""

    observation_space, action_space = gym.spaces.Box(-99, 99, (3,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.tag = 0, self.np_random.random()
        return np.float32([RANK, 0, self.tag]), {}

    def step(self, action):
        self.steps += 1
        done = self.steps == (8 if RANK else 2)
        return np.float32([RANK, self.steps, self.tag]), 1.0, done, False, {"is_success": bool(RANK)}


class PaidByHost(Ranked):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, {"north": 1.0, "south": 10.0}[socket.gethostname()], *rest


gym.register("Ranked-v0", Ranked, disable_env_checker=True)
gym.register("PaidByHost-v0", PaidByHost, disable_env_checker=True)


class Curious(PPO):
    """A head with a torch optimiser, a parameter for PPO's, and one of each that only some data reaches."""

    def __init__(self, setup, settings):
        super().__init__(setup, settings)
        self.head, self.shift, self.rare = nn.Linear(3, 1), nn.Parameter(torch.ones(())), nn.Linear(3, 1)
        self.late = nn.Parameter(torch.ones(()))
        self.fit = torch.optim.SGD([*self.head.parameters(), *self.rare.parameters()], lr=0.1)
        self.descend.add(self.shift)
        self.descend.add(self.late)

    def loss(self, batch, clip):
        loss, metrics = super().loss(batch, clip)
        if (stale := batch.weight == 0).any():
            loss = loss + (self.late * stale).mean()
        return loss + batch.mean((self.shift - batch.value_target).square()), metrics

    def learn(self, batch, progress, skip):
        loss = batch.mean((self.head(batch.observation)[:, 0] - batch.value_target).square())
        if (stale := batch.weight == 0).any():
            loss = loss + (self.rare(batch.observation)[:, 0] * stale).mean()
        self.fit.zero_grad()
        loss.backward()
        self.fit.step()
        return super().learn(batch, progress, skip)


class Drifting(PPO):
    def __init__(self, setup, settings):
        super().__init__(setup, settings)
        self.memory = nn.Module()
        self.memory.register_buffer("typical", torch.zeros(3))

    def learn(self, batch, progress, skip):
        self.memory.typical.lerp_(batch.observation.mean(0), 0.5)
        return super().learn(batch, progress, skip)


class SecondOrder(PPO):
    def learn(self, batch, progress, skip):
        torch.optim.LBFGS(self.critic.parameters()).step(lambda: 0.0)


class Untidy(nn.Sequential):
    """Its first weights follow no seed, and it keeps statistics of the data that it sees."""

    def __init__(self, space):
        super().__init__(nn.Linear(3, 4), nn.BatchNorm1d(4))
        self[0].bias.data += RANK


class Watch:
    """Keeps what this rank saw in `seen`."""

    seen = {}  # noqa: RUF012

    def on_start(self, run):
        Watch.seen = {
            "rank": (run.rank, run.world_size),
            "rows": [],
            "scores": [],
            "draw": float(torch.rand(())),
        }
        if run.algorithm.offline:
            Watch.seen["picks"] = run.algorithm.replay.sample(16)["index"].tolist()
        if run.algorithm.replay:
            Watch.seen["replay_at_start"] = contents(run.algorithm.replay)

    def on_batch(self, run, batch):
        Watch.seen.setdefault("batch", None if batch is None else batch.clone().to_dict())

    def on_log(self, run, row):
        Watch.seen["rows"].append(row)

    def on_evaluation(self, run, scores):
        Watch.seen["scores"].append(scores)

    def on_end(self, run):
        Watch.seen |= {"state": run.algorithm.state_dict(), "frames": run.frames}
        if run.algorithm.replay:
            Watch.seen["replay"] = contents(run.algorithm.replay)


def contents(replay):
    """Every transition of a small buffer, with its n-step reward."""
    if not len(replay):
        return set()
    sample = replay.sample(8192)
    columns = [sample[key] for key in ("observation", "action", ("next", "reward"), ("next", "observation"))]
    return set(map(tuple, torch.cat(columns, 1).tolist()))


class Mishap:
    def __init__(self, what, rank=1, at=96):
        self.what, self.rank, self.at = what, rank, at

    def on_batch(self, run, batch):
        if (run.rank, run.frames) != (self.rank, self.at):
            return
        match self.what:
            case "stop":
                run.stop()
            case "raise":
                raise ValueError("my callback broke")
            case "env":
                run.collector.set_attr("steps", None)
            case "update":
                run.algorithm.update = lambda *_: 1 / 0
            case "hang":
                while not (run.folder / "summary.json").exists():
                    time.sleep(0.05)
            case "SIGTERM" | "SIGKILL":
                signal.raise_signal(signal.Signals[self.what])
