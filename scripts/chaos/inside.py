"""The env and the callback of a run under test. They halt at the chosen moment until the driver says go.

The two sides talk through files in one folder.
"""

import contextlib
import ctypes
import os
import resource
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

LENGTH = 7


def claim(file: Path) -> bool:
    """True for one process only."""
    try:
        file.unlink()
    except FileNotFoundError:
        return False
    return True


def halt_at(moment: str, control: Path) -> None:
    if claim(control / f"wait for {moment}"):
        (control / "halted").symlink_to(str(os.getpid()))
        while not (control / "go").exists():
            time.sleep(0.0005)


def is_whole(steps: Any) -> bool:
    seen, after = steps["observation"], steps["next"]
    return bool(
        ((seen >= 1) & (seen <= LENGTH)).all()
        and (after["observation"] == seen + 1).all()
        and (after["done"] == (seen == LENGTH)).all()
        and (after["reward"] == 1).all()
    )


def is_whole_batch(batch: Any) -> bool:
    seen, ids = batch["observation"], batch["collector", "traj_ids"]
    return bool(
        is_whole(batch)
        and (seen[:, 1:] == seen[:, :-1] % LENGTH + 1).all()
        and (batch["is_init"] == (seen == 1)).all()
        and ((ids[:, 1:] != ids[:, :-1]) == batch["is_init"][:, 1:, 0]).all()
    )


class Counter(gym.Env):
    """Observes 1, 2, 3, ... with a reward of 1 for each step."""

    observation_space, action_space = gym.spaces.Box(0, LENGTH + 1, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, control: str, evaluates: bool = False) -> None:
        self._control, self._evaluates, self._count = Path(control), evaluates, 0

    def _at(self, moment: str) -> None:
        halt_at(moment, self._control)
        if claim(self._control / "env raises"):
            raise RuntimeError("the env broke")
        if claim(self._control / "env crashes"):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        if claim(self._control / "env hangs"):
            time.sleep(1e6)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if not self._count and not self._evaluates:
            (self._control / f"worker {os.getpid()}").touch()
            if (self._control / "wait for start-up").exists():
                self._at("start-up")
        self._count = 1
        return np.float32([1]), {}

    def step(self, action: Any) -> Any:
        self._at("evaluation" if self._evaluates else "collection")
        self._count += 1
        return np.float32([self._count]), 1.0, self._count > LENGTH, False, {}

    def close(self) -> None:
        if self._count and not self._evaluates:
            self._at("shutdown")


gym.register("Counter-v0", Counter)


class Witness:
    """Checks each batch, tells the driver how far the run has got, and arms the moment."""

    def __init__(self, control: str, moment: str, frames: int, relief: int) -> None:
        self._control, self._moment, self._frames, self._relief = Path(control), moment, frames, relief
        self._learned, self._full_since = 0, 0

    def on_start(self, run: Any) -> None:
        self._learned = run.frames
        (self._control / f"started at {run.frames}").touch()

    def on_batch(self, run: Any, batch: Any) -> None:
        (self._control / f"learned {self._learned}").touch()
        self._learned = run.frames
        if not is_whole_batch(batch):
            (self._control / "bad batch").touch()
        if run.frames >= self._frames and claim(self._control / "unarmed"):
            (self._control / f"wait for {self._moment}").touch()
        if (self._control / "disk fills").exists():
            self._full_since = self._full_since or run.frames
            if run.frames >= min(self._full_since + self._relief, run.total_frames):
                with contextlib.suppress(FileNotFoundError):
                    (run.folder.parent / "ballast").unlink()
        halt_at("update", self._control)

    def state_dict(self) -> None:
        halt_at("save", self._control)

    def load_state_dict(self, state: None) -> None:
        """It keeps nothing."""
