"""A script that calls `train()` under the real torchrun, on loopback, and loses a rank."""

import socket
import subprocess

import pytest

from tests.runner.distributed.launching import TORCHRUN, environment
from tests.runner.distributed.scenarios import PPO
from tests.runner.runs import Run

pytestmark = pytest.mark.slow

SCRIPT = f"""
import os, pathlib, signal
from runner import train

class DiesOnce:
    def on_batch(self, run, batch):
        if run.rank == 1 and run.frames == 96 and not pathlib.Path("died").exists():
            pathlib.Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

train(*{PPO!r}, folder="run", callbacks=[DiesOnce()])
"""


def torchrun(folder, *options):
    (folder / "script.py").write_text(SCRIPT)
    return subprocess.Popen(
        [*TORCHRUN, "--local-addr=127.0.0.1", *options, "script.py"],
        cwd=folder,
        env=environment(GLOO_SOCKET_IFNAME="lo"),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def meeting():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{server.getsockname()[1]}", "--rdzv-id=test"


def test_rank_0_saves_although_torchrun_ends_it_at_once(tmp_path):
    output, run = torchrun(tmp_path, *meeting(), "--nproc-per-node=2").communicate()[0], Run(tmp_path / "run")
    assert run.checkpoints == [64], output
    assert (run.summary["status"], "rank 1" in run.summary["error"]) == ("failed", True)


def test_the_run_resumes_when_only_another_torchrun_has_counted_a_restart(tmp_path):
    options = (*meeting(), "--nnodes=2", "--max-restarts=1")
    agents = [torchrun(tmp_path, *options) for _ in range(2)]
    output, run = "".join(agent.communicate()[0] for agent in agents), Run(tmp_path / "run")
    assert [agent.returncode for agent in agents] == [0, 0], output
    assert "Resuming at frame 64" in run.log
    assert (run.summary["status"], run.column("frames")) == ("finished", [32, 64, 96, 128])
