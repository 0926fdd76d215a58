"""Two hosts, each with a network, name and processes of its own. One cable joins them, and nothing else."""

import contextlib
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runner.algorithms.building import same_state
from tests.runner.distributed.launching import SCRIPT, TORCHRUN, environment, outcome
from tests.runner.distributed.scenarios import CODE
from tests.runner.runs import Run

pytestmark = pytest.mark.slow

UNSHARE = ("unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
RAY = Path(sys.executable).with_name("ray")


class Host:
    """Ending its first process ends every other in it."""

    def __init__(self, name, address, folder):
        self.address, self._folder = address, folder
        script = f"hostname {name} && ip link set lo up && mount -t tmpfs none private && echo up && exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.first = subprocess.Popen([*UNSHARE, "sh", "-c", script], cwd=folder, text=True, **pipes)
        self.is_up = self.first.stdout.readline() == "up\n"

    def start(self, *command, **variables):
        kinds = {"net": "net", "mount": "mnt", "uts": "uts", "pid": "pid_for_children"}
        spaces = [f"--{flag}=/proc/{self.first.pid}/ns/{kind}" for flag, kind in kinds.items()]
        return subprocess.Popen(
            ["nsenter", *spaces, "env", f"--chdir={self._folder}", *command],
            env=environment(**variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *command, **variables):
        process = self.start(*command, **variables)
        output = process.communicate()[0]
        assert process.returncode == 0, output


@pytest.fixture
def hosts(tmp_path):
    (tmp_path / "private").mkdir()
    with contextlib.ExitStack() as stack:
        pair = []
        try:
            for name, address in (("north", "192.0.2.1"), ("south", "192.0.2.2")):
                pair.append(host := Host(name, address, tmp_path))
                stack.enter_context(host.first)  # leaving it closes the input of `cat`
            north, south = (host.first.pid for host in pair)
            cable = f"ip link add cable netns {north} type veth peer name cable netns {south}"
            # From a third namespace, so that the machine's own network is never touched.
            wired = all(host.is_up for host in pair) and not subprocess.call(
                ["unshare", "--net", *cable.split()]
            )
        except FileNotFoundError:
            wired = False
        if not wired:
            pytest.skip("needs permission to make namespaces and a veth pair")
        for host in pair:
            host.run("sh", "-c", f"ip address add {host.address}/24 dev cable && ip link set cable up")
        yield pair


def test_torchrun_trains_across_two_hosts_and_names_the_one_that_is_lost(hosts, tmp_path):
    meeting = ("--nnodes=2", f"--master-addr={hosts[0].address}")
    launches = [
        host.start(
            *TORCHRUN,
            *meeting,
            f"--node-rank={rank}",
            *SCRIPT,
            "unshared",
            "wandb",
            "first_dies",
            GLOO_SOCKET_IFNAME="cable",
        )
        for rank, host in enumerate(hosts)
    ]
    output = "".join(launch.communicate()[0] for launch in launches)
    assert (tmp_path / "first_dies-1.pickle").exists(), output

    refused = outcome(tmp_path, "unshared", 0)
    assert "rank 1 (on south) failed: this machine does not see rank 0's folder" in refused["err"]

    first, second = (outcome(tmp_path, "wandb", rank) for rank in (0, 1))
    assert same_state(first["state"], second["state"])
    assert Run(tmp_path / "wandb").column("train/return_mean") == pytest.approx([3.2] * 4)
    assert len([*tmp_path.rglob("offline-run-*/*.wandb")]) == 1

    assert "error: rank 0 (on north) " in outcome(tmp_path, "first_dies", 1)["err"]
    assert Run(tmp_path / "SIGKILL").checkpoints == [32, 64]


def test_ray_collects_on_two_hosts(hosts, tmp_path):
    north, south = hosts
    cluster = {"RAY_AUTH_TOKEN": secrets.token_hex()}
    node = ("start", "--num-cpus=1", "--object-store-memory=80000000", "--disable-usage-stats")
    for host in hosts:
        host.run("mount", "-t", "tmpfs", "none", "/dev/shm")
    head = ("--head", "--include-dashboard=false", "--temp-dir=/dev/shm/ray")
    north.run(RAY, *node, *head, f"--node-ip-address={north.address}", **cluster)
    # A node joins only in Ray's cluster mode, in which it finds its own address by the route to a public one.
    # This host is its own stand-in for that, so the question stays inside it.
    south.run("ip", "route", "add", "local", "8.8.8.8", "dev", "lo", "src", south.address)
    joining = (f"--address={north.address}:6379", f"--node-ip-address={south.address}")
    south.run(RAY, *node, *joining, **cluster, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1")
    north.run(
        *(sys.executable, "-m", "runner", "collector=ray", f"collector.address={north.address}:6379"),
        *("env=gym", f"env.id={CODE}:PaidByHost-v0", "collector.frames_per_batch=32", "total_frames=64"),
        *("logger=none", "eval.episodes=0", "hydra.run.dir=run"),
        **cluster,
    )
    assert Run(tmp_path / "run").column("train/return_mean") == [11, 11]  # the mean of 2 and 20
