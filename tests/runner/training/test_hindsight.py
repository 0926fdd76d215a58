import pytest
import torch

import runner
from tests.collectors.goal_envs import Trail

TINY = (
    "env=gym",
    "env.id=tests.collectors.goal_envs:EndsAtGoal-v0",
    "algo.replay.hindsight=future",
    "algo.n_step=1",
    "algo.hidden=[8]",
    "algo.minibatch_size=16",
    "algo.init_random_frames=16",
    "algo.updates_per_frame=0.25",
    "collector.frames_per_batch=16",
    "total_frames=64",
    "eval.episodes=1",
)
EFFORT = "env.id=tests.collectors.goal_envs:CostsEffort-v0", "env.info_keys=[effort]"


class Rewards(runner.Callback):
    def on_end(self, run):
        self.seen = set(run.algorithm.replay.sample(500)["next", "reward"].flatten().tolist())


@pytest.mark.parametrize("algo", ["dqn", "ddpg", "td3", "sac"])
@pytest.mark.slow
def test_each_algorithm_learns_from_new_goals_and_a_graph_changes_nothing(algo, tmp_path):
    weights, kind = [], f"+env.kwargs.continuous={algo != 'dqn'}"
    for graphs in ("off", "check"):
        arguments = *TINY, f"algo={algo}", kind, f"graphs={graphs}", "logger=none", "device=cpu"
        result = runner.train(*arguments, callbacks=[rewards := Rewards()], folder=tmp_path / graphs)
        assert rewards.seen == {-1, 5}  # the env itself only ever gives -1
        weights.append(result.policy.module.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_run_resumes_and_loads(train, resume):
    run = train("algo=dqn", *TINY, *EFFORT)
    assert resume(run, "total_frames=96", "algo.replay.hindsight=final").status == 0
    assert run.summary["frames"] == 96
    assert runner.load_policy(run.folder)(Trail().reset()[0]) in (0, 1)


@pytest.mark.parametrize(("before", "after"), [("null", "future"), ("future", "null")])
def test_a_resume_that_would_change_the_info_in_replay_is_refused(train, resume, before, after):
    run = train("algo=dqn", *TINY, *EFFORT, f"algo.replay.hindsight={before}")
    refused = resume(run, "total_frames=96", f"algo.replay.hindsight={after}")
    assert f"cannot resume with algo.replay.hindsight={None if after == 'null' else after}" in refused.err


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            "algo.replay.hindsight=episode",
            "algo.replay.hindsight='episode' is not allowed; use one of future",
        ),
        ("env.action_repeat=2", "and so needs env.action_repeat=1"),
        ("algo.n_step=3", "algo.n_step=3 cannot be combined with algo.replay.hindsight=future"),
        ("env.id=CartPole-v1", "does not fit CartPole-v1: hindsight replay needs a Dict observation"),
        ("env.id=CartPole-v1 env.backend=native", "cannot be combined with env.backend=native"),
    ],
)
def test_what_it_cannot_be_combined_with_is_refused_by_name(train, mistake, message):
    run = train("algo=dqn", *TINY, *mistake.split())
    assert run.status != 0
    assert message in run.err


def test_an_offline_algorithm_is_refused(train):
    goals = *TINY[:2], "+env.kwargs.continuous=true"
    run = train("algo=iql", *goals, "dataset=data", "+algo.replay.hindsight=final")
    assert "algo.replay.hindsight=final cannot be combined with IQL" in run.err


def test_it_combines_with_an_action_mask(tmp_path):
    class Masked(Trail):
        def reset(self, **options):
            return super().reset(**options)[0], {"legal": [0, 1]}

        def step(self, action):
            assert action == 1
            return *super().step(action)[:4], {"legal": [0, 1]}

    arguments = "algo=dqn", *TINY[2:], "env.action_mask=legal", "logger=none", "device=cpu"
    runner.train(*arguments, env=Masked, callbacks=[rewards := Rewards()], folder=tmp_path)
    assert rewards.seen == {-1, 5}
