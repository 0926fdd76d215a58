"""What is particular to Ray. The contract tests run on it too."""

import subprocess
import sys
from pathlib import Path

import pytest
import ray

from collectors import RayCollector, WorkerError
from collectors.ray import backend
from tests.collectors.policies import Constant, echo
from tests.collectors.tiny_envs import Counter


def run(script):
    command = [
        sys.executable,
        "-c",
        f"from tests.loopback import stay_on_loopback; stay_on_loopback()\n{script}",
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)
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


def test_with_no_address_ray_starts_on_loopback_and_ends_with_the_collector():
    run("""
import os, signal, psutil, pytest, ray
from collectors import RayCollector
from tests.collectors.checks import still_running
from tests.collectors.tiny_envs import Counter

with pytest.raises(ValueError, match="no Ray cluster answers"):
    RayCollector(Counter, frames_per_batch=4, address="127.0.0.1:9")

class Homely(Counter):
    def home(self):
        return os.environ["HOME"]

with RayCollector(Homely, num_workers=1, frames_per_batch=4) as collector:
    assert next(collector).shape == (1, 4)
    assert collector.call("home") == [os.environ["HOME"]]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    family = psutil.Process().children(recursive=True)
    sockets = [c for p in family if p.is_running() for c in p.net_connections()]
    listening = {c.laddr.ip for c in sockets if c.status == "LISTEN"}
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}, listening
assert not ray.is_initialized()
assert not still_running([process.pid for process in family])
with pytest.raises(ValueError, match="room for 0"):  # a second start in one process works too
    RayCollector(Counter, frames_per_batch=4, resources={"telescope": 1})
assert not ray.is_initialized()
""")
