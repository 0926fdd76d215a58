import json
import subprocess
import sys
from pathlib import Path

import pytest

from runner import load_results
from tests.runner.report.run_folders import write_run

STORED = Path(__file__).parents[1] / "fixtures/format-1"


def test_a_row_for_each_run_has_its_settings_and_only_a_finished_one_has_results(tmp_path):
    write_run(tmp_path / "a", {"algo": "ppo", "seed": 0, "algo.hidden": [8, 8]}, 10)
    write_run(tmp_path / "a", {"algo": "ppo", "seed": 1, "algo.hidden": [8, 8]}, 30)
    write_run(tmp_path / "a", {"algo": "ppo", "seed": 2, "algo.hidden": [8, 8]}, 999, status=None)
    write_run(tmp_path / "b", {"algo": "sac", "seed": 0}, status="failed", error="no")
    runs = load_results(tmp_path / "a", str(tmp_path / "b"), tmp_path / "a/job00")
    assert runs["status"].tolist() == ["finished", "finished", "unfinished", "failed"]
    assert (runs["frames"][2], runs["error"][3]) == (1000, "no")
    means = runs.groupby(["algo", "algo.hidden"])[["eval/return_mean", "train/return_mean"]].mean()
    assert means.loc["ppo", "[8, 8]"].tolist() == [20, 20]


def test_curves_have_a_row_for_each_logged_row_with_its_run_s_settings(tmp_path):
    write_run(tmp_path, {"seed": 0}, 100)
    with (write_run(tmp_path, {"seed": 1}, 200) / "metrics.jsonl").open("a") as file:
        file.write('{"frames": 1000, "seed": 7}\n{"frames": 12')
    (tmp_path / "just-started/.hydra").mkdir(parents=True)
    curves = load_results(tmp_path, curves=True)
    assert curves["seed"].tolist() == [0] * 4 + [1] * 5
    assert curves["train/return_mean"].tolist()[:8] == [25, 50, 75, 100, 50, 100, 150, 200]
    assert curves["metric/seed"].tolist()[8] == 7
    assert load_results(tmp_path / "just-started", curves=True).empty


def test_runs_of_the_first_release_load():
    runs = load_results(STORED).set_index("folder")
    for folder in STORED.iterdir():
        summary = json.loads((folder / "summary.json").read_text())
        assert runs["eval/return_mean"][str(folder)] == summary["eval/return_mean"]


def test_a_flag_in_place_of_a_folder_is_refused():
    with pytest.raises(TypeError, match="curves=True"):
        load_results(STORED, True)


def test_importing_it_loads_neither_torch_nor_pandas():
    code = "import sys; from runner import load_results; sys.exit(bool({'torch', 'pandas'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_env_is_the_one_that_ran(tmp_path):
    for env_id in ("CartPole-v1", "Pendulum-v1", "MountainCar-v0"):
        write_run(tmp_path, {"env.id": env_id})
    write_run(tmp_path, {"env": "atari"}, settings={"env.id": "ALE/Breakout-v5"})
    assert load_results(tmp_path)["env"].tolist() == ["cartpole", "pendulum", "gym", "atari"]


def test_the_algorithm_is_the_one_that_ran(tmp_path):
    for target in ("runner.algorithms.ppo.PPO", "runner.algorithms.a2c.A2C", "my.Curious"):
        write_run(tmp_path, {"algo": "ppo", "algo._target_": target})
    write_run(tmp_path, {"algo": "curious", "algo._target_": "my.Curious"})
    assert load_results(tmp_path)["algo"].tolist() == ["ppo", "a2c", "my.Curious", "curious"]
