"""Runs whose collector works ahead of the learner."""

import copy
import signal

import pytest
import torch
import yaml
from torch.distributions import Normal
from torch.testing import assert_close

import runner
from tests.runner.runs import DIAL, TINY_PPO

OVERLAP = ("collector=multisync", "collector.overlap=true")
PPO = (*TINY_PPO, "env=pendulum", "total_frames=448")
SAC = (
    "algo=sac",
    "env=pendulum",
    "algo.hidden=[8]",
    "algo.minibatch_size=8",
    "algo.init_random_frames=8",
    "algo.replay.capacity=500",
    "collector.num_envs=2",
    "collector.frames_per_batch=8",
    "total_frames=56",
    "eval.episodes=0",
)


@pytest.mark.parametrize("args", [PPO, SAC, (*PPO, "collector=single")], ids=["ppo", "sac", "single"])
@pytest.mark.slow
def test_overlap_lags_by_one_and_repeats_itself_captured_or_not_across_a_resume(train, resume, args):
    one = train(*OVERLAP, *args, "graphs=off", folder="one")
    other = train(*OVERLAP, *args, "graphs=check")
    longer = f"total_frames={2 * one.summary['frames']}"
    assert resume(one, longer).history() == resume(other, longer).history()
    assert one.column("train/policy_lag") == [0, *[1] * 6] * 2
    assert set(one.column("train/stale_fraction")) <= {0}


def test_importance_weights_under_overlap_compare_two_policies_each_with_its_own_normaliser(tmp_path):
    policies, weights = [], []

    class Check(runner.Callback):
        @torch.no_grad()
        def on_batch(self, run, batch):
            policies.append(copy.deepcopy(run.algorithm.policy))
            observation, sample = batch["observation"].flatten(0, 1), batch["sample"].flatten(0, 1)
            now, then = (
                Normal(policy.actor(policy.normalizer(observation)), policy.distribution.log_std.exp())
                .log_prob(sample)
                .sum(-1)
                for policy in (policies[-1], policies[-2:][0])
            )
            weights.append((now - then).exp().clamp(max=2))
            result = run.algorithm.experience(batch, torch.ones(batch.batch_size, dtype=torch.bool))
            run.algorithm.policy.load_state_dict(policies[-1].state_dict())  # its normaliser has just moved
            assert_close(result.advantage, weights[-1] * (result.value_target - values(run, observation)))

    def values(run, observation):
        return run.algorithm.critic(run.algorithm.policy.normalizer(observation))[:, 0]

    settings = ("algo.lr=0.03", "algo.normalize_advantages=false", "logger=none", "device=cpu")
    runner.train(*OVERLAP, *PPO, *settings, callbacks=[Check()], folder=tmp_path / "run")
    assert (weights[0] == 1).all()
    assert all((weight - 1).abs().max() > 0.05 for weight in weights[1:])
    assert not torch.equal(policies[1].normalizer.mean, policies[2].normalizer.mean)


def test_a_signal_under_overlap_saves_what_was_learned_and_not_the_batch_under_way(train, resume):
    run = train(*DIAL, *OVERLAP, "algo.mishap=SIGTERM", "algo.mishap_at=70")
    assert (run.status, run.checkpoints) == (128 + signal.SIGTERM, [70])
    assert resume(run).column("frames") == list(range(10, 201, 10))
    assert run.column("train/updates") == list(range(1, 21))


def test_overlap_is_refused_where_every_step_would_be_skipped(train):
    run = train(*OVERLAP, *TINY_PPO, "algo.max_policy_lag=0")
    assert run.status != 0
    assert "use algo.max_policy_lag=1 or more" in run.err


@pytest.mark.parametrize(("workers", "max_lag"), [(8, 4), (2, 1), (2, 0)])
def test_asynchronous_workers_wait_and_no_step_is_skipped(train, workers, max_lag):
    sizes = f"collector.num_workers={workers}", "collector.max_backlog=8", "total_frames=1280"
    run = train(*TINY_PPO, "collector=multiasync", *sizes, f"algo.max_policy_lag={max_lag}")
    assert run.column("train/stale_fraction") == [0] * 20
    assert max(run.column("train/policy_lag")) <= max_lag
    assert f"Workers wait at algo.max_policy_lag={max_lag}" in run.err


def test_a_stored_run_and_a_size_that_only_one_workers_envs_divide_keep_their_batches(train, resume):
    watch = "callbacks=[{_target_:tests.runner.training.test_lag.Rows}]"
    run = train(*TINY_PPO, "collector=multiasync", watch)
    config = run.config
    del config["collector"]["batch_from"]
    (run.folder / "config.yaml").write_text(yaml.safe_dump(config))
    assert resume(run, "total_frames=512").column("rows") == [16] * 4 + [8] * 4

    odd = train(*TINY_PPO, "collector=multiasync", watch, "collector.frames_per_batch=72", folder="odd")
    assert set(odd.column("rows")) == {8}
    assert "a multiple of the 16 envs" in odd.err


class Rows:
    def on_batch(self, run, batch):
        run.log("rows", len(batch))


def test_a_row_does_not_hold_up_a_collection_that_runs_beside_the_update(tmp_path):
    class Collected:
        def on_log(self, run, row):
            row["collected"] = run.collector.stats()["frames"]

    args = (
        *DIAL[1:],
        "logger=none",
        "collector.overlap=true",
        "total_frames=50",
        "checkpoint.every_frames=30",
    )
    folder = DIAL[0].partition("=")[2]
    rows = runner.train(*args, callbacks=[Collected()], config_dir=folder, folder=tmp_path).metrics
    assert [(row["frames"], row["collected"]) for row in rows] == [
        (10, 20),
        (20, 30),
        (30, 30),
        (40, 50),
        (50, 50),
    ]
    assert [row["train/updates"] for row in rows] == [1, 2, 3, 4, 5]
    assert [row["train/episodes"] for row in rows] == [2, 4, 4, 2, 4]  # two envs end at every third step
