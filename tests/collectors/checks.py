"""What must hold for any batches, worked out without the collector's own bookkeeping."""

import time
from collections import defaultdict
from itertools import pairwise

import psutil
import torch


def rows_by_env(batches, num_envs):
    """Each env's steps in order, as one `[time]` TensorDict per env."""
    rows = defaultdict(list)
    for batch in batches:
        for row in batch:
            rows[int(row["collector", "traj_ids"][0]) % num_envs].append(row)
    return {env: torch.cat(parts) for env, parts in rows.items()}


def real_steps(row):
    mask = row.get(("collector", "mask"), None)
    return row if mask is None else row[mask]


def values(row, *key):
    return row[key].flatten().tolist()


def assert_counts(row, length, ending="terminated"):
    """The row is an unbroken run of a counter env, from its first reset."""
    row = real_steps(row)
    seen = [t % length + 1 for t in range(len(row))]
    over = [count == length for count in seen]
    other = "truncated" if ending == "terminated" else "terminated"
    assert values(row, "observation") == seen
    assert values(row, "next", "observation") == [count + 1 for count in seen]
    assert values(row, "next", "reward") == [1] * len(row)
    assert values(row, "is_init") == [count == 1 for count in seen]
    assert values(row, "next", ending) == values(row, "next", "done") == over
    assert not row["next", other].any()
    ids = values(row, "collector", "traj_ids")
    assert [a != b for a, b in pairwise(ids)] == over[:-1]
    assert len(set(ids)) == seen.count(1)


def assert_whole_transitions(batch, length):
    """Every step is one that a counter env under the echo policy could have made."""
    seen = batch["observation"]
    assert ((seen >= 1) & (seen <= length)).all()
    assert torch.equal(batch["action"], seen)
    assert torch.equal(batch["next", "observation"], seen + 1)
    assert torch.equal(batch["next", "done"], seen == length)
    assert torch.equal(batch["is_init"], seen == 1)
    assert torch.equal(seen[:, 1:], seen[:, :-1] % length + 1)


def still_running(pids, seconds=20):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(runs, pids)), seconds)
    return [pid for pid in pids if runs(pid)]


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
