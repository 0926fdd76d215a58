"""In `Shifts`, ten of the eighteen slots of an episode are real."""

import imageio
import numpy as np
import pytest
import torch

import runner
from runner import Callback, load_policy
from runner.evaluate import main as evaluate
from tests.collectors.team_envs import AGENTS, RETURNS, SHIFTS, Shifts

ENV = ("env=pettingzoo", "env.id=tests.collectors.team_envs:Shifts", "collector.num_envs=2")
SHORT = ("total_frames=144", "collector.frames_per_batch=24", "eval.episodes=2", "algo.hidden=[8]")
PPO = ("algo.epochs=1", "algo.minibatch_size=12")
OFF_POLICY = ("algo.init_random_frames=48", "algo.updates_per_frame=0.125", "algo.minibatch_size=8")
REAL = [(AGENTS.index(name), time) for name in AGENTS for time in range(*SHIFTS[name])]


def assert_true_returns(rows, phase):
    expected = {f"agent_return/{name}": total for name, total in RETURNS.items()}
    expected |= {"team_return_mean": 352, "return_mean": 352 / 3, "length_mean": 6, "success_rate": 1}
    scored = [row for row in rows if f"{phase}/return_mean" in row]
    assert scored
    for row in scored:
        assert {name: row[f"{phase}/{name}"] for name in expected} == pytest.approx(expected)


def run_in(folder, *overrides, **options):
    return runner.train("logger=none", "device=cpu", *SHORT, *overrides, folder=folder, **options)


def test_asynchronous_workers_give_the_true_returns_of_agents_and_team(train):
    run = train(*ENV, *SHORT, *OFF_POLICY, "algo=dqn", "collector=multiasync")
    assert run.status == 0, run.err
    assert_true_returns(run.rows, "train")
    assert_true_returns(run.rows, "eval")


def test_a_run_resumes_in_mid_episode_and_is_scored_and_filmed_later(train, resume, capfd):
    run = train(*ENV, *SHORT, *PPO, "total_frames=48", "env.info_keys=[pay]")
    assert resume(run, "total_frames=120").status == 0
    assert_true_returns(run.rows, "train")
    assert sum(run.column("train/episodes")) == 2 * (1 + 2)
    assert run.column("train/info/pay")[0] == pytest.approx((2 * 1 + 4 * 10 + 100) / 7)
    assert run.summary["eval/team_return_mean"] == 352

    assert evaluate([str(run.folder), "--video"]) == 0
    assert "team return 352.00 (early 2.00, steady 50.00, late 300.00)" in capfd.readouterr().out
    assert len(imageio.mimread(next(run.folder.glob("videos/*")))) == 1 + 6
    cut = runner.evaluate_policy(run.folder, overrides=["eval.max_steps=3"])
    assert (cut["eval/team_return_mean"], cut["eval/return_mean"]) == (32, 16)
    assert "eval/agent_return/late" not in cut


class Garble(Callback):
    def on_batch(self, run, batch):
        absent = ~batch["collector", "mask"]
        for key in ("observation", ("next", "observation"), ("next", "reward")):
            batch[key][absent] = 77.0


@pytest.mark.parametrize("memory", ["null", "gru"])
@pytest.mark.slow
def test_neither_a_graph_nor_what_absent_agents_rows_hold_changes_the_weights(tmp_path, memory):
    settings = (*ENV, *PPO, f"algo.recurrent={memory}", "eval.episodes=0")
    plain = run_in(tmp_path / "a", *settings, "graphs=off")
    garbled = run_in(tmp_path / "b", *settings, "graphs=check", callbacks=[Garble()])
    assert not garbled.summary["graphs/update"].startswith("eager")
    torch.testing.assert_close(garbled.policy.module.state_dict(), plain.policy.module.state_dict())
    for name in ("loss/value", "train/entropy", "train/explained_variance"):
        assert garbled.metrics[-1][name] == pytest.approx(plain.metrics[-1][name], abs=1e-5)
    normalizer = plain.policy.module.normalizer
    assert normalizer.count == 4 * 2 * len(REAL)
    assert normalizer.mean.tolist() == pytest.approx(np.mean(REAL, 0))


def test_replay_holds_only_real_steps_and_no_return_crosses_an_agents_end(tmp_path):
    class Sample(Callback):
        def on_end(self, run):
            self.size, self.steps = len(run.algorithm.replay), run.algorithm.replay.sample(500)

    settings = ("algo=sac", "algo.n_step=2", "algo.gamma=1", "env.action_bound=1", "graphs=check")
    result = run_in(
        tmp_path,
        "env.backend=pettingzoo",
        "collector.num_envs=2",
        *OFF_POLICY,
        *settings,
        env=lambda: Shifts(continuous=True),
        callbacks=[seen := Sample()],
    )
    assert_true_returns(result.metrics, "train")
    assert seen.size == 4 * 2 * len(REAL)
    found = torch.cat([seen.steps["observation"], seen.steps["next", "reward"]], 1).unique(dim=0).tolist()
    assert found == [[n, t, 10**n * min(2, SHIFTS[AGENTS[n]][1] - t)] for n, t in REAL]


def test_a_loaded_policy_keeps_each_agents_memory_apart(tmp_path):
    run_in(tmp_path, *ENV, *PPO, "algo.recurrent=lstm", "+env.kwargs.continuous=true", "total_frames=24")
    policy = load_policy(tmp_path)
    env, history = policy.make_env(), []
    observations, _ = env.reset()
    while env.agents:
        playing = {agent: observations[agent] for agent in env.agents}
        history.append((playing, policy(playing)))
        observations, *_ = env.step(history[-1][1])
    for agent in AGENTS:
        policy.reset()
        for playing, actions in history:
            if agent in playing:
                assert policy({agent: playing[agent]}) == {agent: actions[agent]}
    with pytest.raises(TypeError, match=r"several agents; give it \{'early': observation"):
        policy(np.zeros(2))


def test_a_batch_size_that_was_not_typed_is_rounded_up_to_whole_steps_also_on_resume(train, resume):
    tiny = ("algo=a2c", "algo.hidden=[8]", "eval.episodes=0", "total_frames=40")  # its batches are of 40
    run = train(*ENV, *tiny)
    assert run.summary["frames"] == 42
    assert "Batches: 42 frames" in (run.folder / "runner.log").read_text()
    assert resume(run, "total_frames=80").summary["frames"] == 84
    typed = train(*ENV, *tiny, "collector.frames_per_batch=40", folder="typed")
    assert "frames_per_batch=40 is not a multiple of 2 envs * 3 agents" in typed.err


def test_a_loaded_policy_forgets_an_agent_that_has_left_as_training_does(tmp_path):
    run_in(tmp_path, *ENV, *PPO, "algo.recurrent=gru", "+env.kwargs.continuous=true", "total_frames=24")
    policy, both = load_policy(tmp_path), {"early": np.float32([0, 1]), "steady": np.float32([1, 1])}
    first = policy(both)
    policy({"steady": both["steady"]})
    rejoined = policy(both)
    assert rejoined["early"] == first["early"]
    assert rejoined["steady"] != first["steady"]
