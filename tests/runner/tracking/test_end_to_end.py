"""The commands as users type them, logged in to a loopback server."""

import json
import os
import subprocess
import sys
from pathlib import Path

from runner.report.__main__ import main as report
from runner.tracking.metrics_file import read_metrics

SHORT = ["total_frames=1024", "collector.frames_per_batch=256", "algo.epochs=1", "eval.episodes=1"]


def python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_a_sweep_is_logged_as_one_group_then_resumed_and_published(server, tmp_path, capsys):
    sweep = tmp_path / "sweep"
    interpolated = "+env.kwargs.max_episode_steps=${total_frames}"
    python(tmp_path, "runner", "-m", "seed=0,1,2", interpolated, *SHORT, f"hydra.sweep.dir={sweep}")
    runs = list(server.runs.values())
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


def test_a_wandb_agent_drives_the_runner(server, tmp_path):
    server.sweep_config = {"command": [sys.executable, "-m", "runner", *SHORT, "${args_no_hyphens}"]}
    server.sweep_jobs = [{"algo": "ppo", "algo.lr": 0.0025}]
    python(tmp_path, "wandb", "agent", "--count", "1", "tester/swept/abc")
    ((run_id, run),) = server.runs.items()
    assert (run_id, run.fields["sweep"], run.fields["project"], run.exit_code) == ("job0", "abc", "swept", 0)
    assert {"algo": "ppo", "algo.lr": 0.0025, "algo.epochs": 1}.items() <= run.config.items()
    (folder,) = (tmp_path / "outputs").iterdir()
    assert "lr: 0.0025\n" in (folder / "config.yaml").read_text()
    assert run.summary["eval/return_mean"] == read_metrics(folder)[-1]["eval/return_mean"]
