"""The commands as users type them, logged in to a loopback server."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import runner
from runner import Callback
from runner.report.__main__ import main as report
from runner.tracking.metrics_file import read_metrics
from runner.tracking.weights_and_biases import client as wandb_client
from runner.tracking.weights_and_biases import logger as wandb_logger
from tests.runner.runs import DIAL, Run, start, wait_for

SHORT = ["total_frames=1024", "collector.frames_per_batch=256", "algo.epochs=1", "eval.episodes=1"]
IN_TURN = "hydra/launcher=basic"  # Its jobs share this process, so one could spoil W&B for the next.


def python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_a_sweep_is_logged_as_one_group_then_resumed_and_published(server, tmp_path, capsys):
    sweep = tmp_path / "sweep"
    interpolated = "+env.kwargs.max_episode_steps=${total_frames}"
    python(tmp_path, "runner", "-m", "seed=0,1,2", interpolated, *SHORT, f"hydra.sweep.dir={sweep}")
    runs = sorted(server.runs.values(), key=lambda run: run.config["seed"])
    assert [(run.fields["groupName"], run.config["seed"], run.exit_code) for run in runs] == [
        ("sweep", seed, 0) for seed in range(3)
    ]
    for job, run in enumerate(runs):
        assert run.config["env"]["kwargs"] == {"max_episode_steps": 1024}
        assert run.column("frames") == [256, 512, 768, 1024]
        assert run.column("perf/seconds") == [row["perf/seconds"] for row in read_metrics(sweep / str(job))]

    python(tmp_path, "runner", f"resume={sweep / '1'}", "total_frames=1536")
    assert len(server.runs) == 3
    assert runs[1].column("frames") == [256, 512, 768, 1024, 1280, 1536]
    assert runs[1].config["total_frames"] == runs[1].summary["frames"] == 1536

    report([str(sweep), "--wandb"])
    assert "Varied: total_frames\n" in capsys.readouterr().out
    assert all(run_id in json.dumps(server.reports) for run_id in server.runs)


def trains_without_end(run):
    return bool(run.history) and run.column("frames")[-1] > 1024


@pytest.mark.slow
def test_a_wandb_agent_drives_the_runner_and_goes_on_after_stopping_a_trial(server, tmp_path):
    os.environ["WANDB_AGENT_MAX_INITIAL_FAILURES"] = "1"
    command = [sys.executable, "-m", "runner", *SHORT, "log_every_frames=256", "${args_no_hyphens}"]
    server.sweep_config, server.wants_stopped = {"command": command}, trains_without_end
    server.sweep_jobs = [{"total_frames": 10**9}, {"algo": "ppo", "algo.lr": 0.0025}]
    (tmp_path / "eager_wandb.py").write_text(
        "from wandb import wandb_agent\nfrom wandb.cli.cli import cli\n"
        "wandb_agent.Agent.POLL_INTERVAL = 0.2\ncli()"
    )
    python(tmp_path, "eager_wandb", "agent", "--count", "2", "tester/swept/abc")

    assert list(server.runs) == ["job0", "job1"]
    stopped, run = server.runs.values()
    first, second = map(Run, sorted((tmp_path / "outputs").iterdir()))
    assert (stopped.summary["status"], first.checkpoints[-1]) == ("interrupted", first.summary["frames"])
    assert (run.fields["sweep"], run.fields["project"], run.exit_code) == ("abc", "swept", 0)
    assert {"algo": "ppo", "algo.lr": 0.0025, "algo.epochs": 1}.items() <= run.config.items()
    assert second.config["algo"]["lr"] == 0.0025
    assert run.summary["eval/return_mean"] == second.rows[-1]["eval/return_mean"]


def test_stop_run_ends_only_that_job_of_a_sweep(server, train, monkeypatch):
    from wandb.sdk.lib.run_stopping import RunStopChecker

    monkeypatch.setitem(RunStopChecker.__init__.__kwdefaults__, "poll_interval", 0.1)
    server.wants_stopped = trains_without_end
    sweep = train("-m", *DIAL, "logger=wandb", "total_frames=1e9,20", "log_every_frames=500", IN_TURN)
    assert [sweep.job(number).summary["status"] for number in (0, 1)] == ["interrupted", "finished"]
    assert sweep.job(0).checkpoints[-1] == sweep.job(0).summary["frames"]
    assert [run.exit_code for run in server.runs.values()] == [255, 0]


class ServiceFault(Callback):
    """In the run with seed 0, signals W&B's service process once the run has started there."""

    def __init__(self, name, seed):
        self.signal = None if seed else signal.Signals[name]

    def on_batch(self, run, batch):
        while self.signal and not (run.folder / "wandb/link.json").exists():
            time.sleep(0.02)
        for service in services() if self.signal else ():
            service.send_signal(self.signal)
        self.signal = None


def services():
    return [child for child in psutil.Process().children() if child.name() == "wandb-core"]


@pytest.fixture
def impatient(server, monkeypatch):
    """Only once a run has started, which on a loaded machine takes a while."""
    monkeypatch.setattr(wandb_client, "TEARDOWN_SECONDS", 1)
    waits = iter([1])
    monkeypatch.setattr(wandb_logger, "patience", lambda: next(waits, 120))
    yield
    for service in services():
        service.kill()


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
@pytest.mark.slow
def test_a_service_process_that_dies_or_hangs_costs_one_job_its_upload_and_nothing_else(server, train, name):
    fault = f"callbacks=[{{_target_:{__name__}.ServiceFault,name:{name},seed:${{seed}}}}]"
    sweep = train("-m", *DIAL, "logger=wandb", "seed=0,1", "total_frames=30", fault, IN_TURN)
    assert sweep.status == 0, sweep.err
    assert [sweep.job(number).column("frames") for number in (0, 1)] == [[10, 20, 30]] * 2
    assert "metrics.jsonl has every row" in sweep.job(0).log
    assert "Traceback" not in sweep.err
    first, second = server.runs.values()
    assert (first.exit_code, second.exit_code, second.column("frames")) == (None, 0, [10, 20, 30])


@pytest.mark.usefixtures("impatient")
def test_train_returns_its_result_although_the_service_process_has_died(tmp_path):
    result = runner.train(*SHORT, callbacks=[ServiceFault("SIGKILL", 0)], folder=tmp_path)
    assert result.summary["status"] == "finished"


def test_a_service_process_that_cannot_start_costs_only_the_upload(client, train, monkeypatch):
    monkeypatch.setattr("wandb.sdk.lib.service.service_process.get_core_path", lambda: "/nowhere/wandb-core")
    run = train(*DIAL, "logger=wandb", "total_frames=20")
    assert (run.status, run.summary["status"]) == (0, "finished")
    assert "W&B logging stopped" in run.err


@pytest.mark.slow
def test_the_command_ends_although_the_server_has_gone_for_good(server, tmp_path):
    os.environ["WANDB_FINISH_TIMEOUT"] = "1"
    process = start(*DIAL, "total_frames=1e9", "log_every_frames=500", "hydra.run.dir=run", cwd=tmp_path)
    wait_for(lambda: any(run.history for run in list(server.runs.values())), process)
    started = psutil.Process(process.pid).children(recursive=True)
    server.__exit__()
    process.terminate()
    output = process.communicate()[0]  # which also waits for the service process, as that shares the pipe
    assert (process.returncode, "wandb sync" in output) == (143, True), output
    assert Run(tmp_path / "run").checkpoints
    assert not [child for child in psutil.wait_procs(started, 30)[1] if child.status() != "zombie"]
