"""Resuming, evaluating, fine-tuning, `eval.env` and the report agree on what one task and one method are."""

import shutil
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import runner
from collectors.errors import InputError
from runner.report import table
from runner.report.comparison import compare
from runner.report.runs import read_runs
from tests.runner.runs import DIAL, Run
from tests.runner.user_code import Ladder

FIXTURES = Path(__file__).parents[1] / "fixtures"
NORMALIZED = "env.wrappers=[{_target_:gymnasium.wrappers.NormalizeObservation}]"


class Bounded(Ladder):
    def __init__(self, bound=1.0, height=np.inf):
        super().__init__()
        self.action_space = gym.spaces.Box(-bound, bound, (1,))
        self.observation_space = gym.spaces.Box(0, height, (1,))


gym.register("Bounded-v0", Bounded, disable_env_checker=True)
BOUNDED = (*DIAL, f"env.id={__name__}:Bounded-v0")


def dial(folder, *overrides, **options):
    settings = ("logger=none", *DIAL[1:], "algo.peak=0", "total_frames=20", *overrides)
    return runner.train(*settings, folder=folder, config_dir=DIAL[0].partition("=")[2], **options)


def longer(folder, **options):
    return runner.train(f"resume={folder}", "total_frames=40", **options)


def rankings(*folders):
    return compare("", read_runs(*folders)).rankings


def scores(folder):
    return sorted(sorted(group.scores for group in ranking.groups) for ranking in rankings(folder))


@pytest.mark.parametrize(
    ("trained", "change", "cause"),
    [
        ((), "+env.kwargs.bound=10", "action space Box[1] low=-10.0 high=10.0, but"),
        ((NORMALIZED,), "env.wrappers=[]", "is trained for NormalizeObservation"),
        ((), NORMALIZED, "normalising wrapper NormalizeObservation, but"),
    ],
)
@pytest.mark.slow
def test_an_env_that_the_policy_is_not_for_is_refused_everywhere(train, resume, trained, change, cause):
    run = train(*BOUNDED, *trained)
    before = run.files()
    assert cause in resume(run, "total_frames=300", change).err
    assert run.files() == before
    with pytest.raises(InputError) as refusal:
        runner.evaluate_policy(run.folder, overrides=[change])
    assert cause in str(refusal.value)
    assert cause in train(*BOUNDED, *trained, change.replace("env.", "eval.env.", 1), folder="other").err


@pytest.mark.slow
def test_other_bounds_of_observations_are_no_misfit(train, resume):
    assert resume(train(*BOUNDED), "total_frames=300", "+env.kwargs.height=99").status == 0


@pytest.mark.parametrize("name", ["format-1/sac", "format-2/td3-dict"])
@pytest.mark.slow
def test_a_released_run_refuses_other_bounds_of_actions_too(name, tmp_path, resume):
    run = Run(shutil.copytree(FIXTURES / name, tmp_path / "stored"))
    wider = "env.wrappers=[{_target_:gymnasium.wrappers.RescaleAction,min_action:-9.0,max_action:9.0}]"
    assert "has the action space" in resume(run, "total_frames=512", wider).err


@pytest.mark.slow
def test_released_runs_are_reported_and_pooled_with_their_resumed_copies(tmp_path, resume):
    stored = [*FIXTURES.glob("format-*/*")]
    found = [run.folder for x in rankings(*stored) for group in x.groups for run in group.runs]
    assert sorted(found) == sorted(stored)
    run = Run(shutil.copytree(FIXTURES / "format-1/sac", tmp_path / "stored"))
    assert resume(run, "total_frames=288").status == 0
    [ranking] = rankings(run.folder, FIXTURES / "format-1/sac")
    assert ranking.keys == ["total_frames"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scored_on", "expected"),
    [("null", [[[3, 3]], [[300]]]), ("tests.runner.user_code:Ladder-v0", [[[3], [3, 3]]])],
)
def test_functions_of_one_name_are_not_pooled_if_they_build_two_envs(tmp_path, scored_on, expected):
    for seed, pay in enumerate((1, 1, 100)):

        def make(pay=pay):
            return Ladder(pay=pay)

        dial(tmp_path / str(seed), f"seed={seed}", f"eval.env.id={scored_on}", env=make)
    assert scores(tmp_path) == expected
    assert len({ranking.env for ranking in rankings(tmp_path)}) == len(expected)


@pytest.mark.slow
def test_an_env_that_cannot_be_identified_is_pooled_only_by_its_name(tmp_path, capfd):
    lock = threading.Lock()
    for seed in (0, 1):
        dial(tmp_path / f"unnamed/{seed}", f"seed={seed}", env=lambda: lock and Ladder())
        assert "env_name=" in capfd.readouterr().err
        dial(tmp_path / f"named/{seed}", f"seed={seed}", env=lambda: lock and Ladder(), env_name="maze-9")
        assert "env_name=" not in capfd.readouterr().err
    assert scores(tmp_path / "unnamed") == [[[3]], [[3]]]
    assert "env_name=" in table.how_ranked(rankings(tmp_path / "unnamed")[0])
    assert [(x.env, x.scores) for x in rankings(tmp_path / "named")] == [("<maze-9>", [3, 3])]
    assert longer(tmp_path / "unnamed/0", env=lambda: lock and Ladder()).summary["frames"] == 40
    with pytest.raises(InputError, match=r"env_name='maze-11' \(the run has <maze-9>\)"):
        longer(tmp_path / "named/0", env=Ladder, env_name="maze-11")
    with pytest.raises(InputError, match="give env= too"):
        dial(tmp_path / "none", env_name="maze-9")


@pytest.mark.slow
def test_a_resume_with_another_lambda_is_noticed_and_one_with_the_same_is_not(tmp_path, capfd):
    for seed, pay in enumerate((9, 9, 1)):
        dial(tmp_path / str(seed), f"seed={seed}", env=lambda: Ladder(pay=9))
        longer(tmp_path / str(seed), env=(lambda: Ladder(pay=9)) if pay == 9 else lambda: Ladder(pay=1))
        assert ("This env differs" in capfd.readouterr().err) == (pay == 1)
    assert scores(tmp_path) == [[[3]], [[27, 27]]]
    assert runner.evaluate_policy(tmp_path / "2", "best", env=Ladder)["eval/return_mean"] == 3
    assert (
        [*tmp_path.glob("*/checkpoints/former-best-*")]
        == [*tmp_path.glob("2/checkpoints/former-best-*")]
        != []
    )


@pytest.mark.slow
def test_a_run_that_a_resume_changed_is_not_pooled_with_one_that_always_had_that_value(tmp_path):
    dial(tmp_path / "0", "algo.peak=1", "total_frames=40")
    runner.train(f"resume={dial(tmp_path / '1', 'seed=1').folder}", "algo.peak=1", "total_frames=40")
    [ranking] = rankings(tmp_path)
    assert {group.label for group in ranking.groups} >= {"before_resume=algo.peak=0 until frame 20"}
    assert len(ranking.groups) == 2


class Bonus:
    def __init__(self, scale, log_path=""):
        self.scale, self.log_path, self.batches = scale, log_path, 0

    def on_batch(self, run, batch):
        batch["next", "reward"] += self.scale
        self.batches += 1


@pytest.mark.slow
def test_callbacks_from_python_are_part_of_the_method(tmp_path):
    for seed, scale in enumerate([None, None, 0.5, 0.5, 2]):
        dial(tmp_path / str(seed), f"seed={seed}", callbacks=[Bonus(scale, f"{seed}.log")] if scale else [])
    [ranking] = rankings(tmp_path)
    assert {group.values["callbacks"]: len(group.runs) for group in ranking.groups} == {
        "[]": 2,
        '["Bonus(batches=0, scale=0.5)"]': 2,
        '["Bonus(batches=0, scale=2)"]': 1,
    }


@pytest.mark.slow
def test_a_value_from_the_environment_tells_runs_apart_and_one_from_the_seed_does_not(tmp_path, monkeypatch):
    for seed, peak in enumerate("0055"):
        monkeypatch.setenv("PEAK", peak)
        follow = "algo.mishap_at=${seed}", "learner_timeout=1${algo.mishap_at}"
        dial(tmp_path / str(seed), f"seed={seed}", "algo.peak=${oc.env:PEAK}", *follow)
    assert scores(tmp_path) == [[[3, 3], [9, 9]]]


@pytest.mark.slow
def test_a_run_that_a_callback_stopped_is_marked(tmp_path):
    class Stop:
        def on_batch(self, run, batch):
            if run.folder.name == "1":
                run.stop()

    for seed in (0, 1):
        dial(tmp_path / str(seed), f"seed={seed}", callbacks=[Stop()])
    assert "Stopped early" not in table.how_ranked(*rankings(tmp_path / "0"))
    assert "defaults (1 of 2 runs, at 10 frames)" in table.how_ranked(*rankings(tmp_path))


@pytest.mark.slow
def test_runs_that_start_from_the_run_of_their_seed_are_one_group(tmp_path):
    ppo = (
        "logger=none",
        "total_frames=16",
        "collector.frames_per_batch=16",
        "algo.epochs=1",
        "eval.episodes=0",
    )
    for seed in (0, 1):
        runner.train(*ppo, f"seed={seed}", folder=tmp_path / f"old/{seed}")
        runner.train(
            *ppo, f"seed={seed}", f"init_from={tmp_path}/old/${{seed}}", folder=tmp_path / f"new/{seed}"
        )
    assert [len(group.runs) for group in rankings(tmp_path / "new")[0].groups] == [2]


def test_a_resume_says_that_it_cannot_compare_the_lambda_of_a_released_run(tmp_path, capfd):
    dial(tmp_path, env=lambda: Ladder(pay=9))
    (tmp_path / "run.json").unlink()
    longer(tmp_path, env=lambda: Ladder(pay=1))
    assert "too old for its env <lambda" in capfd.readouterr().err
