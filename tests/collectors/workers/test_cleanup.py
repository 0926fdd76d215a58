"""Whole programs: however one ends, nothing is left behind."""

import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from collectors import MultiAsyncCollector, MultiSyncCollector
from tests.collectors.checks import assert_counts, still_running
from tests.collectors.policies import Constant, echo
from tests.collectors.tiny_envs import Counter

ROOT = Path(__file__).parents[3]

# It has no `__main__` guard and no `with`. Its env, the env's id and its policy exist only in the script.
SCRIPT = """
import collectors
collectors.start_worker_server()
import sys, time, gymnasium, torch
from gymnasium.envs.classic_control import PendulumEnv

class Sticking(PendulumEnv):
    sticks = False
    def step(self, action):
        time.sleep(1000 * self.sticks)
        return super().step(action)

class Policy(torch.nn.Linear):
    pass

gymnasium.register("Sticking-v0", "__main__:Sticking")
idle = collectors.MultiAsyncCollector("Sticking-v0", Policy(3, 1), frames_per_batch=8)
busy = collectors.MultiAsyncCollector("Sticking-v0", Policy(3, 1), frames_per_batch=8, weights="shared")
next(idle)
busy.set_attr("sticks", True)
import threading
threading.Thread(target=next, args=(busy,), daemon=True).start()
time.sleep(0.5)
print("ready", flush=True)
for batch in idle:
    if sys.argv[1] == "exception":
        input()
        raise KeyError("the user's loop broke")
    time.sleep(1000)
"""


def named_shared_memory(process):
    return {Path(m.path) for m in process.memory_maps() if m.path.startswith("/dev/shm")}


@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGKILL", "exception"])
@pytest.mark.slow
def test_no_process_or_shared_memory_outlives_the_program(ending, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, tmp_path / "script.py", ending]
    with psutil.Popen(command, env=environment, start_new_session=True, **pipes) as program:
        try:
            assert program.stdout.readline() == "ready\n", program.stderr.read()
            family = [program, *program.children(recursive=True)]
            assert len(family) >= 6
            files = set().union(*map(named_shared_memory, family))
            if ending == "SIGINT":
                os.killpg(program.pid, signal.SIGINT)  # as a terminal does
            elif ending != "exception":
                program.send_signal(getattr(signal, ending))
            _, errors = program.communicate("\n", timeout=60)
        finally:
            if program.poll() is None:
                program.kill()
    assert not still_running([process.pid for process in family])
    assert not [file for file in files if file.exists()]
    assert "leaked" not in errors
    assert "Process ForkServer" not in errors


@pytest.mark.slow
def test_it_works_in_an_interactive_session():
    lines = "import torch, collectors\nclass P(torch.nn.Linear): pass\n\n"
    lines += "c = collectors.MultiSyncCollector('Pendulum-v1', P(3, 1), frames_per_batch=8)\n"
    lines += "print(next(c).shape)\n"
    done = subprocess.run(
        [sys.executable, "-i"], input=lines, cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "torch.Size([2, 4])" in done.stdout, done.stderr


@pytest.mark.slow
def test_it_works_under_spawn():
    with MultiSyncCollector(
        Counter, Constant(2), num_workers=1, frames_per_batch=8, start_method="spawn"
    ) as collector:
        batch = next(collector)
    assert_counts(batch[0], 3)
    assert (batch["action"] == 2).all()


def test_a_forgotten_collector_ends_its_workers_and_gives_back_its_descriptors():
    def use_one():
        collector = MultiAsyncCollector(Counter, Constant(), frames_per_batch=8)
        next(collector)
        return collector.worker_pids

    use_one()
    gc.collect()
    descriptors = psutil.Process().num_fds()
    assert not still_running(use_one())
    gc.collect()
    assert psutil.Process().num_fds() <= descriptors


def test_shutdown_closes_the_envs(tmp_path):
    class Closing(Counter):
        def close(self):
            (tmp_path / str(os.getpid())).touch()

    with MultiAsyncCollector(lambda: Closing(delay=0.01), echo, frames_per_batch=20) as collector:
        next(collector)
    assert {int(file.name) for file in tmp_path.iterdir()} == set(collector.worker_pids)


@pytest.mark.slow
def test_a_real_64_mb_dev_shm_gives_no_bus_error():
    mount = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*mount, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs a mount namespace")
    script = """
import collectors
collectors.start_worker_server()
import torch
policy = torch.nn.Linear(3, 1)
policy.register_buffer("ballast", torch.ones(20_000_000))
for weights in ("shared", "snapshot", "central"):
    try:
        collector = collectors.MultiSyncCollector("Pendulum-v1", policy, frames_per_batch=8, weights=weights)
        print(next(collector).numel())
    except ValueError as error:
        print(error)
"""
    done = subprocess.run(
        [*mount, sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    )
    refusal, *sizes = done.stdout.splitlines()
    assert "needs 80.0 MB in /dev/shm" in refusal
    assert sizes == ["8", "8"]
