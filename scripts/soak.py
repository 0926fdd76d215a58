"""Kills workers at random while collectors run, and checks every transition and that nothing grows.

python -m scripts.soak --seconds 600 --kills 100
"""

import argparse
import os
import random
import signal
import statistics
import sys
import threading
import time
import warnings
from contextlib import ExitStack, suppress

import psutil
import torch

from collectors import MultiAsyncCollector, MultiSyncCollector
from collectors.replay import ReplayBuffer
from tests.collectors.policies import Constant
from tests.collectors.tiny_envs import Counter

LENGTH = 7
ALLOWED_GROWTH_MB = 20


class Stamping(Constant):
    """The action tells both the observation and the weights that it was chosen with."""

    def forward(self, observation):
        return observation + 10 * self.value


def is_whole(steps):
    seen = steps["observation"]
    return bool(
        ((seen >= 1) & (seen <= LENGTH)).all()
        and (steps["action"] % 10 == seen).all()
        and (steps["next", "observation"] == seen + 1).all()
        and (steps["next", "done"] == (seen == LENGTH)).all()
        and (steps["next", "reward"] == 1).all()
    )


def is_whole_batch(batch):
    seen, ids = batch["observation"], batch["collector", "traj_ids"]
    return bool(
        is_whole(batch)
        and (batch["action"][..., 0] // 10 == batch["collector", "policy_version"] % 100_000).all()
        and (seen[:, 1:] == seen[:, :-1] % LENGTH + 1).all()
        and (batch["is_init"] == (seen == 1)).all()
        and ((ids[:, 1:] != ids[:, :-1]) == batch["is_init"][:, 1:, 0]).all()
    )


def usage(collectors):
    """Megabytes and descriptors of this process and its workers, or None if one has just died."""
    with suppress(psutil.Error):
        family = [psutil.Process(pid) for c in collectors for pid in c.worker_pids] + [psutil.Process()]
        if all(process.status() != psutil.STATUS_ZOMBIE for process in family):
            return sum(p.memory_full_info().uss for p in family) / 1e6, sum(p.num_fds() for p in family)
    return None


def kill_at_random(collectors, seconds, kills):
    rng, began, killed = random.Random(0), time.monotonic(), set()
    for moment in sorted(rng.uniform(0.15 * seconds, 0.85 * seconds) for _ in range(kills)):
        time.sleep(max(0, began + moment - time.monotonic()))
        while not (alive := [pid for c in collectors for pid in c.worker_pids if pid not in killed]):
            time.sleep(0.05)
        killed.add(pid := rng.choice(alive))
        os.kill(pid, signal.SIGKILL)


def soak(seconds, kills):
    """Returns what went wrong."""
    replay, lanes = ReplayBuffer(2000), []
    options = {"num_envs": 4, "frames_per_batch": 200, "max_restarts": kills}
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for kind, extra in (
            (MultiSyncCollector, {"weights": "shared"}),
            (MultiSyncCollector, {"weights": "central"}),
            (MultiAsyncCollector, {"weights": "snapshot", "replay_buffer": replay}),
        ):
            policy = Stamping(0)
            lanes.append(
                (policy, stack.enter_context(kind(lambda: Counter(LENGTH), policy, **options, **extra)))
            )
        collectors = [collector for _, collector in lanes]
        corrupt, samples = 0, []

        def turn():
            bad = 0
            for policy, collector in lanes:
                bad += not is_whole_batch(next(collector))
                policy.set((collector.stats()["policy_version"] + 1) % 100_000)
                collector.update_policy_weights_()
            return bad + (not is_whole(replay.sample(256)))

        def run_while(condition):
            nonlocal corrupt
            while condition():
                until = time.monotonic() + seconds / 100
                while time.monotonic() < until:
                    corrupt += turn()
                samples.extend(filter(None, [usage(collectors)]))

        corrupt += sum(turn() for _ in range(20))
        run_while(lambda: len(samples) < 5)
        killer = threading.Thread(target=kill_at_random, args=(collectors, seconds, kills), daemon=True)
        killer.start()
        end = time.monotonic() + seconds
        run_while(lambda: killer.is_alive() or time.monotonic() < end)
        corrupt += sum(turn() for _ in range(20))
        wanted = len(samples) + 5
        run_while(lambda: len(samples) < wanted)
        frames, restarts = (sum(c.stats()[key] for c in collectors) for key in ("frames", "worker_restarts"))
    (memory, fds), (last_memory, last_fds) = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (samples[:5], samples[-5:])
    )
    print(f"{frames:,} frames, {restarts} restarts, {corrupt} corrupt batches")
    print(f"private memory {memory:.0f} -> {last_memory:.0f} MB, descriptors {fds} -> {last_fds}")
    checks = {
        "corrupt batches": corrupt,
        "a kill went unnoticed": restarts != kills,
        "memory grew": last_memory > memory + ALLOWED_GROWTH_MB,
        "descriptors grew": last_fds > fds,
    }
    return [problem for problem, found in checks.items() if found]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--kills", type=int, default=100)
    torch.set_num_threads(1)
    sys.exit("; ".join(soak(**vars(parser.parse_args()))) or 0)
