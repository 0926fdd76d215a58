"""A new backend is one module, with no edit to either package."""

import pytest

import runner
from collectors import EnvRecipe, MultiSyncCollector
from tests.collectors.checks import assert_counts
from tests.collectors.policies import echo

BACKEND = "tests.collectors.envs.counting_backend:Counting"


@pytest.mark.parametrize("mode", ["same_step", "opaque"])
def test_workers_collect_from_it(mode):
    recipe = EnvRecipe("4", BACKEND, {"mode": mode})
    with MultiSyncCollector(recipe, echo, num_envs=4, frames_per_batch=40) as collector:
        batch = next(collector)
    assert (("collector", "mask") in batch.keys(True)) == (mode == "opaque")
    for row in batch:
        assert_counts(row, 4)


def test_it_makes_one_plain_env():
    with EnvRecipe("2", BACKEND).make() as env:
        assert env.reset()[0].tolist() == [1]
        assert [env.step(env.action_space.sample())[2] for _ in range(2)] == [False, True]


def test_a_run_trains_on_it_and_is_scored(tmp_path):
    env = "env=gym", "env.id='5'", f"env.backend={BACKEND}", "env.action_bound=1"
    sizes = "collector.num_envs=2", "collector.frames_per_batch=20", "total_frames=40", "eval.episodes=2"
    result = runner.train(*env, *sizes, "device=cpu", "logger=none", folder=tmp_path)
    assert result.summary["eval/return_mean"] == result.metrics[-1]["train/return_mean"] == 5


@pytest.mark.parametrize(
    ("env_id", "backend", "message"),
    [
        ("long", BACKEND, "'long' is no length"),
        ("4", "counting", "is not an option; use one of separate, .* or module:Class"),
        ("4", "nowhere:Counting", "cannot be imported .*No module named 'nowhere'"),
        ("4", "os:getcwd", "is no Backend"),
    ],
)
def test_a_wrong_name_is_refused(env_id, backend, message):
    with pytest.raises(ValueError, match=message):
        EnvRecipe(env_id, backend).resolved()
