"""`train()` inside other programs: a script, a user's own Hydra application, and a real Jupyter kernel."""

import os
import subprocess
import sys
import threading
import time

import nbformat
import pytest
from nbclient import NotebookClient

from runner.storage import run_folder
from tests.runner.runs import ROOT, Run

OWN_CLASSES = """
import gymnasium as gym, numpy as np, torch
from runner import train

class Steady(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}
    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), 1.0, self.steps == 7, False, {}

class Net(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(1, 3)

SMALL = ["collector=multisync", "collector.frames_per_batch=64", "algo.epochs=1"]
SMALL += ["algo.network._target_=__main__.Net"]
"""


def run_script(text, folder, *arguments):
    (folder / "script.py").write_text(text)
    command, environment = [sys.executable, "script.py", *arguments], os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_script_with_no_guard_trains_twice_on_its_own_classes_and_is_left_as_it_was(tmp_path):
    script = """
import multiprocessing, os
import runner.training.builder
environment = dict(os.environ)
for method in ("forkserver", "spawn"):
    result = train(*SMALL, "total_frames=128", f"collector.start_method={method}", env=Steady)
    assert result.summary["eval/return_mean"] == 7
    assert any(result.folder.glob("wandb/offline-run-*/*.wandb"))
assert dict(os.environ) == environment
multiprocessing.set_start_method("spawn")  # which is refused once one has been fixed
print("the script ended")
"""
    assert run_script(OWN_CLASSES + script, tmp_path).count("the script ended") == 1


@pytest.mark.slow
def test_a_users_hydra_application_keeps_its_own_hydra(tmp_path):
    script = """
import hydra, logging
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig

ConfigStore.instance().store("config", {"seed": 0, "theirs": True})

@hydra.main(config_name="config", version_base=None)
def main(config):
    folder = HydraConfig.get().runtime.output_dir
    overrides = "total_frames=64", "logger=none", "name=${hydra:job.name}", f"seed={config.seed}"
    result = train(*SMALL, *overrides, env=Steady, folder=folder + "/run")
    assert result.summary["name"] == "runner"
    assert (HydraConfig.get().runtime.output_dir, HydraConfig.get().job.name) == (folder, "script")
    assert hydra.compose("config").theirs
    logging.info("their log")

main()
"""
    run_script(OWN_CLASSES + script, tmp_path, "-m", "seed=1,2", "hydra.sweep.dir=sweep")
    assert [Run(tmp_path / f"sweep/{job}/run").config["seed"] for job in (0, 1)] == [1, 2]
    assert "their log" in (tmp_path / "sweep/1/script.log").read_text()


@pytest.mark.slow
def test_a_notebook_shows_a_bar_saves_on_an_interrupt_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    cells = [
        OWN_CLASSES,
        'train(*SMALL, "total_frames=1e9", "log_every_frames=64", "compile=off", "logger=none", '
        'env=Steady, folder="run")',
        'import json; frames = json.load(open("run/summary.json"))["frames"]\n'
        'train("resume=run", f"total_frames={frames + 128}", env=Steady).summary["eval/return_mean"]',
    ]
    notebook, run = (
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))),
        Run(tmp_path / "run"),
    )
    client = NotebookClient(
        notebook, timeout=120, allow_errors=True, resources={"metadata": {"path": tmp_path}}
    )

    def press_stop():
        while not run_folder.holds_run(run.folder):
            time.sleep(0.05)
        os.killpg(client.km.provisioner.pgid, 2)  # what the kernel manager does for the stop button

    threading.Thread(target=press_stop, daemon=True).start()
    client.execute()
    _, interrupted, resumed = notebook.cells
    assert interrupted.outputs[-1].ename == "KeyboardInterrupt"
    assert resumed.outputs[-1].data["text/plain"] == "7.0"
    assert "Resuming at frame" in "".join(output.get("text", "") for output in resumed.outputs)
    total = run.summary["frames"]
    assert run.column("frames") == list(range(64, total + 1, 64))
    pages = [output.data.get("text/html", "") for output in resumed.outputs if "data" in output]
    [bar] = [page for page in pages if "<progress" in page]
    assert f'value="{total}" max="{total}"' in bar
