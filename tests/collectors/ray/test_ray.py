"""What is particular to Ray. The contract tests run on it too."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import ray
import torch

from collectors import RayCollector, WorkerError
from collectors.ray import backend
from tests.collectors.policies import Constant, echo
from tests.collectors.tiny_envs import Counter

pytestmark = pytest.mark.slow


def run(script, **variables):
    command = [
        sys.executable,
        "-c",
        f"from tests.loopback import stay_on_loopback; stay_on_loopback()\n{script}",
    ]
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[3],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.usefixtures("recycled_actors")
def test_an_update_is_one_put_whatever_the_number_of_actors(monkeypatch):
    with RayCollector(Counter, Constant(), num_workers=2, frames_per_batch=4) as collector:
        puts, put = [], ray.put
        monkeypatch.setattr(ray, "put", lambda value: puts.append(value) or put(value))
        collector.update_policy_weights_(Constant(7))
        assert all((next(collector)["action"] == 7).all() for _ in range(3))
    assert len(puts) == 1
    assert ray.is_initialized()


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("resources", [{"CPU": 5}, {"telescope": 1}])
def test_resources_that_the_cluster_lacks_are_named(resources):
    with pytest.raises(ValueError, match=r"2 Ray actors need .* room for [01]"):
        RayCollector(Counter, echo, frames_per_batch=4, resources=resources)


@pytest.mark.usefixtures("ray_cluster")
def test_resources_that_others_hold_give_a_message_after_the_timeout(monkeypatch):
    monkeypatch.setattr(backend, "STARTUP_SECONDS", 0)
    held = ray.util.placement_group([{"CPU": 1}])
    assert held.wait(60)
    with pytest.raises(WorkerError, match=r"did not start in \d+ s: it needs {'CPU': 8}"):
        RayCollector(Counter, echo, num_workers=1, frames_per_batch=4, resources={"CPU": 8}, timeout=1)
    ray.util.remove_placement_group(held)


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the cluster's two GPUs are only declared")
def test_actors_get_the_drivers_folder_and_each_act_on_the_gpu_that_it_reserves(tmp_path, monkeypatch):
    class Reader(Counter):
        def look(self):
            return Path("level.txt").read_text(), os.environ["CUDA_VISIBLE_DEVICES"]

    monkeypatch.chdir(tmp_path)  # not where the cluster was started
    (tmp_path / "level.txt").write_text("maze")
    options = {"frames_per_batch": 4, "policy_device": ["cuda:0", "cuda:1"]}
    with pytest.raises(ValueError, match="the actors reserve none"):
        RayCollector(Reader, Constant(), **options)
    with RayCollector(Reader, resources={"GPU": 1}, **options) as collector:
        assert sorted(collector.call("look")) == [("maze", "0"), ("maze", "1")]
    # With weights it gets as far as the actor's own torch, which finds that Ray's GPU is not there.
    with pytest.raises(ValueError, match=r"actor is to act on its cuda:0, .*CUDA_VISIBLE_DEVICES=[01]\)"):
        RayCollector(
            Reader,
            Constant(),
            num_workers=1,
            frames_per_batch=4,
            policy_device="cuda:1",
            resources={"GPU": 1},
        )


@pytest.mark.usefixtures("recycled_actors")
def test_pauses_of_the_collector_and_its_actor_are_no_hang(monkeypatch):
    wait, pauses = ray.wait, [1.5, 1.5]

    def paused_first(*args, **kwargs):
        ready = wait(*args, **kwargs)
        if pauses and kwargs["timeout"]:
            actor.suspend()
            time.sleep(pauses.pop())
            threading.Timer(0.1, actor.resume).start()  # the collector wakes first
        return ready

    with RayCollector(lambda: Counter(delay=0.1), num_workers=1, frames_per_batch=20, timeout=1) as collector:
        actor = psutil.Process(collector.worker_pids[0])
        monkeypatch.setattr(ray, "wait", paused_first)
        assert next(collector).shape == (1, 20)
    assert not pauses


def test_with_no_address_ray_starts_on_loopback_and_ends_with_the_collector(tmp_path):
    long = tmp_path / ("x" * 90)  # too long for a socket's path
    long.mkdir()
    run(
        """
import os, signal, psutil, pytest, ray
from collectors import MultiSyncCollector, RayCollector
from tests.collectors.checks import still_running
from tests.collectors.tiny_envs import Counter

with pytest.raises(ValueError, match="no Ray cluster answers"):
    RayCollector(Counter, frames_per_batch=4, address="127.0.0.1:9")

with MultiSyncCollector(Counter, num_workers=1, frames_per_batch=4) as collector:
    assert next(collector).shape == (1, 4)
servers = psutil.Process().children()

class Homely(Counter):
    def home(self):
        return os.environ["HOME"]

with RayCollector(Homely, num_workers=1, frames_per_batch=4) as collector:
    assert next(collector).shape == (1, 4)
    assert collector.call("home") == [os.environ["HOME"]]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    family = [p for p in psutil.Process().children(recursive=True) if p not in servers]
    sockets = [c for p in family if p.is_running() for c in p.net_connections()]
    listening = {c.laddr.ip for c in sockets if c.status == "LISTEN"}
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}, listening
assert not ray.is_initialized()
assert not still_running([process.pid for process in family])
with pytest.raises(ValueError, match="room for 0"):  # a second start in one process works too
    RayCollector(Counter, frames_per_batch=4, resources={"telescope": 1})
assert not ray.is_initialized()
""",
        TMPDIR=str(long),
    )
