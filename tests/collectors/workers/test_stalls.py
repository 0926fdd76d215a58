"""A hang, a pause and a death are told apart, also when an env forks or a message is large."""

import gc
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from collectors import Collector, MultiAsyncCollector, MultiSyncCollector, WorkerError
from collectors.replay import ReplayBuffer
from collectors.replay.storage import Storage
from collectors.runtime import closing
from collectors.weights.snapshot_store import SnapshotStore
from tests.collectors.checks import still_running, values
from tests.collectors.conftest import each_transport, only
from tests.collectors.policies import Constant, echo
from tests.collectors.tiny_envs import Counter

PAUSED = """
from collectors import MultiAsyncCollector, MultiSyncCollector
from tests.collectors.tiny_envs import Counter
slow = lambda: Counter(delay=0.1)
kinds = MultiSyncCollector, MultiAsyncCollector
together, apart = (kind(slow, frames_per_batch=10, timeout=1) for kind in kinds)
next(apart)
print("ready", flush=True)
print(len([next(collector) for collector in (together, apart, apart, apart, apart)]))
"""


class Forking(Counter):
    def __init__(self):
        super().__init__()
        if not os.fork():
            time.sleep(60)
            os._exit(0)


@pytest.mark.slow
def test_a_pause_of_every_process_is_no_hang():
    root = Path(__file__).parents[3]
    with psutil.Popen([sys.executable, "-c", PAUSED], cwd=root, stdout=subprocess.PIPE, text=True) as program:
        assert program.stdout.readline() == "ready\n"
        family = [program, *program.children(recursive=True)]
        for process in family:
            process.suspend()
        time.sleep(2)
        for process in family:
            process.resume()
            time.sleep(0.05)
        assert program.communicate()[0] == "5\n"


@only("multisync-shared")
def test_a_large_message_to_a_stopped_worker_obeys_the_timeout(setup, monkeypatch):
    monkeypatch.setattr("collectors.workers.processes._CLOSE_SECONDS", 0.1)
    collector = setup(Counter, echo, timeout=1)
    os.kill(collector.worker_pids[1], signal.SIGSTOP)
    with pytest.raises(WorkerError, match=r"worker 1 .* made no progress"):
        collector.set_attr("pay", bytes(2_000_000))


@pytest.mark.slow
def test_a_death_is_named_although_a_fork_of_the_env_lives_on():
    with MultiSyncCollector(
        Forking, num_workers=1, frames_per_batch=2, start_method="spawn", timeout=None
    ) as collector:
        [helper] = psutil.Process(collector.worker_pids[0]).children()
        os.kill(collector.worker_pids[0], signal.SIGKILL)
        with pytest.raises(WorkerError, match="was killed by signal 9"):
            next(collector)
    assert not still_running([helper.pid])


@pytest.mark.parametrize(
    ("close", "warning"), [(lambda _: time.sleep(1000), "hangs in close"), (lambda _: 1 / 0, "ZeroDivision")]
)
def test_an_env_that_fails_to_close_costs_only_a_warning(monkeypatch, close, warning):
    monkeypatch.setattr(closing, "CLOSE_SECONDS", 0.2)
    monkeypatch.setattr(closing, "_hung", set())
    before = signal.getsignal(signal.SIGURG)
    collector = Collector(type("Stubborn", (Counter,), {"close": close}), frames_per_batch=2)
    with pytest.warns(UserWarning, match=warning):
        collector.shutdown()
    assert signal.getsignal(signal.SIGURG) == before


@each_transport
def test_closed_envs_come_back_new_with_their_settings(setup):
    collector = setup(lambda: Counter(1000), echo, steps=2)
    collector.set_attr("pay", 5.0)
    next(collector)
    with collector.envs_closed():
        pass
    assert collector.call("steps") == [0, 0]
    batches = setup.rounds(collector, 4)
    assert any(batch["is_init"].any() for batch in batches)
    assert set(values(batches[-1][0], "next", "reward")) == {5}


class LockHolder(Counter):
    """Worker 1's env takes a lock of its process at its third step, and sends itself a signal."""

    fault = None

    def step(self, action):
        if self.fault and self.steps == 2 and os.getpid() == self.fault[0]:
            _, kind, number = self.fault
            blocks = (getattr(x, "block", None) or x._block for x in gc.get_objects() if type(x) is kind)
            next(blocks).lock()
            os.kill(os.getpid(), number)
        return super().step(action)


@pytest.mark.parametrize(
    ("kind", "number", "cause"),
    [
        (Storage, signal.SIGSTOP, "made no progress"),
        (Storage, signal.SIGKILL, "killed by signal 9"),
        (SnapshotStore, signal.SIGSTOP, "made no progress"),
    ],
)
@pytest.mark.slow
def test_a_worker_that_holds_a_lock_blocks_nobody_past_the_timeout(kind, number, cause, recwarn):
    buffer, options = ReplayBuffer(100), {"frames_per_batch": 2, "timeout": 1, "max_restarts": 1}
    with MultiAsyncCollector(LockHolder, Constant(), replay_buffer=buffer, **options) as collector:
        holder = psutil.Process(collector.worker_pids[1])
        collector.set_attr("fault", (holder.pid, kind, number))
        while not collector.stats()["worker_restarts"]:
            next(collector)
            buffer.sample(2)
            collector.update_policy_weights_()
        assert re.search(f"worker 1 .*{cause}", str(recwarn.pop(UserWarning).message))
        assert not still_running([holder.pid])
        assert next(collector).shape == (1, 2)
