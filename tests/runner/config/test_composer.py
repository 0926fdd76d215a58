import pytest
import yaml

from runner.config.composer import parse, quoted
from runner.config.saved import BUILT_IN
from tests.runner.runs import DIAL


@pytest.fixture
def compose(command):
    def run(*args):
        shown = command(*args, "--cfg", "job")
        assert shown.status == 0, shown.err
        return yaml.safe_load(shown.out)

    return run


@pytest.fixture
def own(tmp_path):
    def write(name, content):
        path = tmp_path / "mine" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"--config-dir={tmp_path / 'mine'}"

    return write


def test_a_preset_loads_by_itself_and_loses_to_an_experiment_and_the_command_line(compose, own):
    own("preset/ppo_gym.yaml", "# @package _global_\nalgo: {lr: 0.1, gamma: 0.1, lmbda: 0.1}")
    folder = own("experiment/x.yaml", "algo: {gamma: 0.2, lmbda: 0.2}")
    algo = compose(folder, "env=gym", "experiment=x", "algo.lmbda=0.3")["algo"]
    assert (algo["lr"], algo["gamma"], algo["lmbda"]) == (0.1, 0.2, 0.3)


def test_the_built_in_preset_applies_to_its_own_env_only(compose):
    preset = yaml.safe_load((BUILT_IN / "preset/ppo_cartpole.yaml").read_text())
    assert compose()["algo"]["lr"] == preset["algo"]["lr"] != compose("env=gym")["algo"]["lr"]


def test_a_users_file_with_a_built_in_name_wins_and_says_so(compose, own, caplog):
    assert compose(own("env/cartpole.yaml", "id: Acrobot-v1"))["env"]["id"] == "Acrobot-v1"
    assert "cartpole.yaml replaces the built-in file" in caplog.text


def test_a_users_primary_config_can_build_on_ours(compose, own):
    folder = own("study.yaml", "defaults: [config, _self_, override env: pendulum]\nseed: 7")
    config = compose(folder, "--config-name=study")
    assert (config["seed"], config["env"]["id"]) == (7, "Pendulum-v1")


def test_a_file_from_windows_with_a_bare_off_reads_as_a_clean_one(train, own):
    text = "# @package _global_\r\n# café\r\ncompile: off\r\ntotal_frames: 2e1\r\n"
    dial = (BUILT_IN.parent / "tests/runner/user_conf/algo/dial.yaml").read_text()
    own("algo/dial.yaml", f"# My algorithm\n{dial}".encode("utf-8-sig"))
    run = train(own("experiment/x.yaml", text.encode("utf-8-sig")), *DIAL[1:], "experiment=x")
    assert run.summary["frames"] == 20


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("# @package _global_\nalgo:\n\tlr: 1", "x.yaml"),
        ("# @package _global_\nseed: 1\nseed: 2", "duplicate key seed"),
        ("# @package _global_\ntotal_frame: 5", "did you mean total_frames?"),
        ("# @package _global_\nenv: pendulum", "override /env: pendulum"),
        ("defaults:\n  - env: pendulum", "override /env: pendulum"),
        ("algo.lr: 0.1", "algo: {lr: ...}"),
        ("# @package _global_\nseed: 3".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_mistake_in_a_users_file_is_explained(train, own, content, advice):
    run = train(own("experiment/x.yaml", content), "experiment=x")
    assert run.status == 1
    assert advice in run.err
    assert "Traceback" not in run.err


@pytest.mark.parametrize("text", ["a b", "it's", "é,=(x)", "back\\slash\\", "\\'"])
def test_quoted_text_comes_back_as_it_was(text):
    assert parse(f"name={quoted(text)}").value() == text


def test_a_file_that_ends_in_yml_gets_a_hint(train, own):
    assert "must end in .yaml" in train(own("experiment/x.yml", "seed: 1"), "experiment=x").err
