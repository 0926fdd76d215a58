"""All that the training loop knows about an algorithm."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import gymnasium as gym
import torch
from tensordict import TensorDict

from collectors.replay import ReplayBuffer


@dataclass(frozen=True)
class Setup:
    """What an algorithm is built for. The spaces are those of one env."""

    observation_space: gym.Space
    action_space: gym.Space
    device: torch.device
    total_frames: int
    seed: int = 0
    compile: str = "off"
    precision: str = "float32"
    scratch_dir: Path | None = None  # where replay goes when it is kept on disk
    graphs: str = "auto"
    num_envs: int | None = None  # in all
    batch_device: torch.device | None = None  # of a tensor env that this process steps
    frames_per_batch: int = 2048
    grid: str | None = "auto"  # what the observation's arrays hold, as `env.grid` says


@dataclass(frozen=True)
class Clock:
    frames: int  # frames so far, this batch and those before a resume included
    policy_version: int  # weight updates published so far, to compare with the batch's versions


class Algorithm(Protocol):
    """Built as `cls(setup, settings)`, where `settings` is a `cls.Settings` made from the `algo` config.

    Building is cheap and touches no file, since it is also how a trained policy is loaded. It raises
    `ValueError` for spaces or settings that the algorithm cannot use. One that captures its update also has
    `update_graphs`, its `collectors.capture.executor.Executor`. One that obeys `env.action_mask` says
    `masks_actions = True`. One whose result is not the policy that collects has `evaluation_policy`.
    """

    Settings: ClassVar[type]
    offline: ClassVar[bool]  # true: `replay` is filled from a dataset, and nothing is collected

    # Acts from raw observations, so normalisers and exploration rates are among its buffers. It explores
    # unless tensordict's interaction type is DETERMINISTIC.
    policy: torch.nn.Module
    policy_state: Mapping[str, torch.Tensor] | None
    init_random_frames: int
    replay: ReplayBuffer | None  # the loop has it filled, and saves and restores it

    def update(self, batch: TensorDict | None, clock: Clock) -> Mapping[str, torch.Tensor | float]:
        """Learn from an `[envs, time]` batch, or (given None) from `replay`, up to `clock.frames`.

        Returns scalars under their metric names, such as "loss/value"; tensors stay on their device.
        """

    def state_dict(self) -> dict[str, Any]:
        """Everything but `replay`, in tensors and plain containers."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def evaluated_policy(algorithm: Algorithm) -> torch.nn.Module:
    """The one that is scored, loaded and exported."""
    return getattr(algorithm, "evaluation_policy", algorithm.policy)
