"""One long run whose workers are killed at random. Every transition is checked, and that nothing grows."""

import os
import random
import signal
import tempfile
import threading
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from collectors.replay import ReplayBuffer
from runner import train
from scripts.chaos import inside

ALLOWED_GROWTH_MB = 20
CALM_BATCHES = 100  # before the first kill and after the last
VERSIONS = 1000


class Stamp(torch.nn.Module):
    """Its action tells both the observation and the weights that it was chosen with."""

    in_keys, out_keys = ("observation",), ("action",)

    def __init__(self) -> None:
        super().__init__()
        self.version = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        return (observation + 16 * self.version) / 2**14


class Stamping:
    """An algorithm whose weights are their own version number."""

    @dataclass(frozen=True)
    class Settings:
        pass

    offline, policy_state, init_random_frames = False, None, 0

    def __init__(self, setup: Any, settings: Settings) -> None:
        self.policy, self.replay = Stamp(), ReplayBuffer(2000)

    def update(self, batch: None, clock: Any) -> dict[str, float]:
        self.policy.version.fill_((clock.policy_version + 1) % VERSIONS)
        return {}

    def state_dict(self) -> dict[str, Any]:
        return self.policy.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.policy.load_state_dict(state)


class Killer:
    def __init__(self, kills: int, seed: int) -> None:
        self._kills, self._rng = kills, random.Random(seed)
        self.bad, self.usage = 0, []
        self._calm = 0

    def on_start(self, run: Any) -> None:
        self._collector, self._thread = run.collector, threading.Thread(target=self._kill, daemon=True)

    def _kill(self) -> None:
        killed: set[int] = set()
        while len(killed) < self._kills:
            time.sleep(self._rng.uniform(0, 0.2))
            if alive := [pid for pid in self._collector.worker_pids if pid not in killed]:
                killed.add(pid := self._rng.choice(alive))
                os.kill(pid, signal.SIGKILL)

    def on_batch(self, run: Any, batch: Any) -> None:
        sample, stamps = run.algorithm.replay.sample(256), batch["action"] * 2**14
        self.bad += not (
            inside.is_whole_batch(batch)
            and (stamps % 16 == batch["observation"]).all()
            and (stamps[..., 0] // 16 == batch["collector", "policy_version"] % VERSIONS).all()
            and inside.is_whole(sample)
            and (sample["action"] * 2**14 % 16 == sample["observation"]).all()
        )
        self._calm += not self._thread.is_alive()
        if self._calm in (CALM_BATCHES, 2 * CALM_BATCHES) and not self._thread.is_alive():
            family = [psutil.Process(pid) for pid in (os.getpid(), *self._collector.worker_pids)]
            self.usage.append(
                (sum(p.memory_full_info().uss for p in family) / 1e6, sum(p.num_fds() for p in family))
            )
            self._thread.start() if self._calm == CALM_BATCHES else run.stop()


def soak(kills: int, collector: str, weights: str = "auto", seed: int = 0) -> list[str]:
    """Returns what went wrong."""
    killer = Killer(kills, seed)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        (Path(scratch) / "algo").mkdir()
        (Path(scratch) / "algo/stamping.yaml").write_text(f"_target_: {__name__}.Stamping")
        result = train(
            *("algo=stamping", f"collector={collector}", f"weights={weights}", "logger=none", "device=cpu"),
            *("env=gym", f"env.id={inside.__name__}:Counter-v0", f"+env.kwargs.control='{scratch}'"),
            *("collector.num_envs=4", "collector.frames_per_batch=200", f"collector.max_restarts={kills}"),
            *("total_frames=1e10", "eval.episodes=1"),
            callbacks=[killer],
            config_dir=scratch,
            folder=Path(scratch) / "run",
        )
    (memory, descriptors), (last_memory, last_descriptors) = killer.usage
    restarts = result.metrics[-1]["perf/worker_restarts"]
    print(f"{result.summary['frames']:,} frames, {restarts} restarts, {killer.bad} bad batches")
    print(f"memory {memory:.0f} -> {last_memory:.0f} MB, descriptors {descriptors} -> {last_descriptors}")
    checks = {
        "bad batches": killer.bad,
        "a kill went unnoticed": restarts != kills,
        "memory grew": last_memory > memory + ALLOWED_GROWTH_MB,
        "descriptors grew": last_descriptors > descriptors,
    }
    return [problem for problem, found in checks.items() if found]
