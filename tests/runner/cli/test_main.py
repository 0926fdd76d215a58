import json
import os
import subprocess
import sys

import pytest
import torch
import yaml

from tests.runner.runs import DIAL, ROOT, TINY_PPO, Run, start


def test_help_lists_the_groups_without_importing_torch():
    script = "import sys; from runner.cli.main import main; main(['--help']); print('torch' in sys.modules)"
    out = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout
    assert "collector: multiasync, multisync, ray, single" in out
    assert "weights: auto, central, copy, shared, snapshot" in out
    assert out.splitlines()[-1] == "False"


def test_the_config_is_printed_with_its_accents_under_the_c_locale(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("name: café\n", encoding="utf-8")
    locale = {"LC_ALL": "C"}
    args = ("--cfg", "job", f"--config-dir={tmp_path}", "experiment=mine", "+env.kwargs.owner='José'")
    out = subprocess.check_output([sys.executable, "-m", "runner", *args], cwd=ROOT, env=os.environ | locale)
    config = yaml.safe_load(out)
    assert (config["name"], config["env"]["kwargs"]) == ("café", {"owner": "José"})


@pytest.mark.slow
def test_an_env_from_the_current_folder_trains_in_workers_with_no_account(tmp_path):
    (tmp_path / "my_envs.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Short-v0', 'gymnasium.envs.classic_control:CartPoleEnv', max_episode_steps=5)\n"
    )
    process = start("collector=multisync", "env=gym", "env.id=my_envs:Short-v0", *TINY_PPO, cwd=tmp_path)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    [run] = map(Run, (tmp_path / "outputs").iterdir())
    assert run.summary["eval/return_mean"] == 5
    assert run.config["collector"]["num_workers"] == 2
    assert {".hydra", "checkpoints", "wandb", "runner.log"} <= {path.name for path in run.folder.iterdir()}
    assert str(run.folder) in output


BAD_INPUT = {
    "sed=1": "did you mean seed?",
    "num_workers=2": "collector.num_workers",
    "+collector.num_env=2": "did you mean collector.num_envs?",
    "+algo.epoch=2": "did you mean algo.epochs?",
    "algo=pop": "use one of a2c",
    "env=Acrobot-v1": "env=gym env.id=Acrobot-v1",
    "env=gym": "env.id has no value",
    "env.id=Nowhere-v0": "Nowhere",
    "env.id=no_such_module:Thing-v0": "no_such_module",
    "env.backend=fast": "separate",
    "env.kwargs.gravity=1": "+env.kwargs.gravity=",
    "+env.kwargs.gravity=1": "gravity",
    "env.wrappers=[{_target_:no.Such}]": "env.wrappers.0._target_=no.Such cannot be imported",
    "env.wrappers=[{_target_:gymnasium.wrappers.TimeLimit,steps:3}]": "'steps'",
    "env.wrappers=[TimeLimit]": "{_target_: module.Name}",
    "collector=multisync collector.num_workers=0": "use 1 or more",
    "collector.frames_per_batch=100 collector.num_envs=16": "96 or 112",
    "collector=multiasync weights=central": "snapshot",
    "total_frames=many": "total_frames='many' must be a whole number",
    "total_frames=1.5": "whole number",
    "seed=1e30": "4294967295 or less",
    "logger=null": "none, tensorboard, wandb",
    "env.wrappers=[{_target_:gymnasium.wrappers.TimeLimit}]": "max_episode_steps",
    "seed=0,1": "--multirun",
    "seed": "key=value",
    "name=${x": "quote the value",
    "name='${x'": "${x",
    "seed=${nowhere}": "seed cannot be resolved",
    "compile=fast": "off, default, reduce-overhead",
    "device=gpu": "gpu",
    "policy_device=[cpu,cpu,cpu] collector=multisync": "policy_device",
    "algo.lr=-1": "algo.lr",
    "algo.hidden=64": "must be a list",
    "algo._target_=builtins.dict": "not an algorithm",
    "algo=sac": "Discrete",
    "algo=cql env=pendulum": "dataset=DIR",
    "algo=cql env=pendulum dataset=nowhere": "nowhere",
    "dataset=.": "collects its own data",
    "logger=wandb logger.mode=loud": "offline",
    "resume=nowhere": "not a run folder",
    "--config-dir=nowhere": "not a folder",
    "hydra.run.dir=/dev/null/run": "/dev/null/run",
}


@pytest.mark.parametrize(("args", "advice"), BAD_INPUT.items(), ids=list(BAD_INPUT))
def test_bad_input_gets_a_short_message(train, args, advice):
    run = train(*args.split())
    assert run.status == 1
    assert advice in run.err
    assert "Traceback" not in run.err
    assert len(run.err.splitlines()) <= 6


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("key", ["device", "policy_device"])
def test_a_missing_gpu_is_never_replaced_by_the_cpu(train, key):
    run = train(f"{key}=cuda")
    assert (run.status, run.summary["status"], run.summary["frames"]) == (1, "failed", 0)
    assert "cuda" in run.summary["error"]
    assert "Traceback" not in run.err


@pytest.mark.parametrize(
    ("args", "module", "extra"), [("env=atari", "ale_py", "atari"), ("collector=ray", "ray", "ray")]
)
def test_a_missing_extra_is_named(train, monkeypatch, args, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "collectors.ray", raising=False)  # an earlier test may have loaded it
    run = train(args)
    assert run.status == 1
    assert f"[{extra}]" in run.err
    assert "Traceback" not in run.err


@pytest.mark.parametrize(
    ("args", "line"),
    [
        (["+env.kwargs.broken=true"], 'raise ValueError("a rung gave way")'),
        (["+env.kwargs.broken=true", "collector=multisync"], 'raise ValueError("a rung gave way")'),
        (["algo.mishap=bug", "algo.mishap_at=20"], 'raise ValueError("a bug in my algorithm")'),
    ],
)
def test_a_bug_in_the_users_code_keeps_its_traceback(train, args, line):
    run = train(*DIAL, *args)
    assert (run.status, run.summary["status"]) == (1, "failed")
    assert line in run.err
    assert line in run.log
    assert "\n" not in run.summary["error"]


def test_a_bug_on_importing_the_users_module_keeps_its_traceback(train, tmp_path, monkeypatch):
    (tmp_path / "my_broken_algo.py").write_text("import a_module_that_is_absent\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "my_broken_algo.py" in train("algo._target_=my_broken_algo.Algo").err


def test_the_summary_holds_the_result_and_the_copies(train):
    run = train(*DIAL, "total_frames=5e1", "collector=multisync", "weights=copy")
    summary = json.loads((run.folder / "summary.json").read_text())
    assert summary["train_seconds"] > 0
    assert summary["copies/weight_bytes_copied"] >= 5 * 2 * 4  # updates, workers, bytes
    expected = {"format_version": 1, "status": "finished", "frames": 50, "error": None}
    assert summary.items() >= (expected | {"eval/return_mean": 3 * (1 + 5), "eval/return_std": 0}).items()


def test_a_folder_may_have_any_name(train, resume):
    run = train(*DIAL, "total_frames=20", folder="José's runs (a=1, b)")
    assert resume(run, "total_frames=40").summary["frames"] == 40


def test_a_tilde_in_the_folder_is_the_home_folder(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert command(*TINY_PPO, "logger=none", "hydra.run.dir=~/run${seed}").status == 0
    assert Run(tmp_path / "home/run0").summary["status"] == "finished"
    assert not (tmp_path / "~").exists()


def test_a_sweep_refuses_a_run_folder_that_it_would_ignore(command):
    run = command("-m", "seed=0,1", "hydra.run.dir=here")
    assert run.status == 1
    assert "hydra.sweep.dir=" in run.err
