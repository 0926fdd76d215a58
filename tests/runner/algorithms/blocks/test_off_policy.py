import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.testing import assert_close

from runner.algorithms.blocks import OffPolicy
from runner.algorithms.ddpg import DDPGSettings
from runner.algorithms.interface import Clock
from runner.networks.replay_policies import ActionScale, DeterministicPolicy
from runner.training.trainer import learn_from
from tests.runner.algorithms.building import feed, rollout, small


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("sizes", [[120], [4] * 30, [12, 100, 8]])
@pytest.mark.parametrize(("ratio", "expected"), [(0.29, 29), (0.01, 1), (1.25, 125)])
def test_the_ratio_of_updates_to_frames_holds_whatever_the_batch_sizes(sizes, ratio, expected):
    dqn = small("dqn", {"init_random_frames": 20, "updates_per_frame": ratio})
    for size, frames in zip(sizes, np.cumsum(sizes).tolist(), strict=True):
        feed(dqn, rollout(dqn, envs=1, time=size), frames)
    assert dqn.descend.steps == expected


def test_updates_wait_for_data_and_are_then_made_up():
    dqn = small("dqn")
    dqn.update(None, Clock(16, 0))
    assert dqn.descend.steps == 0
    feed(dqn, rollout(dqn), frames=32)
    assert dqn.descend.steps == 4


def test_a_resumed_policy_is_greedy_at_once_and_stays_so_in_a_longer_run():
    settings = {"epsilon_end": 0.0, "epsilon_frames": 16}
    first, resumed = small("dqn", settings), small("dqn", settings, total_frames=10**9)
    feed(first, rollout(first))
    observation = torch.randn(200, 3)
    assert not torch.equal(resumed.policy(observation), resumed.policy.q(observation).argmax(1))
    resumed.load_state_dict(first.state_dict())
    assert torch.equal(resumed.policy(observation), first.policy.q(observation).argmax(1))
    assert feed(resumed, rollout(resumed), frames=32)["train/epsilon"] == 0


def test_epsilon_is_the_chance_of_a_uniform_action():
    policy = small("dqn", {"epsilon_start": 0.3}).policy
    counts = policy(torch.zeros(6000, 3)).bincount().sort().values
    assert_close(counts / 6000, torch.tensor([0.1, 0.1, 0.8]), rtol=0, atol=0.03)


@pytest.mark.parametrize("name", ["ddpg", "td3", "sac"])
def test_actions_span_the_envs_bounds_and_reach_the_critic_from_minus_one_to_one(name):
    space = Box(np.float32([[0.1, -8]]), np.float32([[0.7, 0]]))
    algorithm = small(name, {} if name == "sac" else {"exploration_noise": 1.0}, action_space=space)
    actions = rollout(algorithm, time=400)["action"].flatten(0, 1)
    assert all(space.contains(action) for action in actions.numpy())
    expected = (actions[:, 0] - torch.tensor([0.4, -4])) / torch.tensor([0.3, 4])
    assert expected.amin(0).max() < -0.9 < 0.9 < expected.amax(0).min()
    assert_close(algorithm.policy.from_env(actions), expected)


def test_rewards_are_clipped_then_summed_over_n_steps_then_scaled():
    dqn = small("dqn", {"n_step": 2, "gamma": 0.5, "clip_reward": True, "reward_scale": 10.0})
    batch = rollout(dqn)
    batch["next", "reward"].fill_(7.0)
    dqn.replay.extend(batch)
    sample = dqn.transitions(dqn.replay.sample((4, 64)))
    assert set(zip(sample.reward.tolist(), sample.discount.tolist(), strict=True)) == {
        (15, 0.25),
        (15, 0),
        (10, 0),
    }


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_prioritised_replay_comes_to_favour_the_surprising_transition(name):
    algorithm = small(name, {"replay": {"sampler": "prioritized", "alpha": 1.0}, "updates_per_frame": 3.0})
    batch = rollout(algorithm)
    batch["next", "reward"][1, 2] = 1000.0
    feed(algorithm, batch)
    assert (algorithm.replay.sample(500)["next", "reward"] == 1000).float().mean() > 0.9


def test_replay_on_disk_goes_to_the_scratch_folder_and_not_before_it_is_used(tmp_path):
    dqn = small("dqn", {"replay": {"on_disk": True}}, scratch_dir=tmp_path / "scratch")
    assert not (tmp_path / "scratch").exists()
    assert "loss/q" in feed(dqn, rollout(dqn))
    assert (tmp_path / "scratch").is_dir()


@pytest.mark.parametrize("name", ["td3", "redq"])
def test_the_actor_waits_for_policy_delay(name):
    algorithm = small(name, {"policy_delay": 3, "updates_per_frame": 0.5})
    feed(algorithm, rollout(algorithm))
    assert (algorithm.train_critics.steps, algorithm.train_actor.steps) == (8, 2)


def test_the_dqn_target_holds_still_between_its_updates():
    dqn = small("dqn", {"target_update_interval": 4})
    start = dqn.target.copy.tower.mlp.linears[0].weight.clone()
    feed(dqn, rollout(dqn))
    assert torch.equal(dqn.target.copy.tower.mlp.linears[0].weight, start)
    feed(dqn, rollout(dqn), frames=32)
    assert torch.equal(dqn.target.copy.tower.mlp.linears[0].weight, dqn.policy.q.tower.mlp.linears[0].weight)


class Cloning(OffPolicy):
    """It has no critic."""

    Settings = DDPGSettings

    def build(self, plan):
        self.policy = DeterministicPolicy(plan, ActionScale(self.setup.action_space, "Cloning"), False, 0.0)
        self.descend = self.descent(self.loss, self.policy.parameters())

    def loss(self, batch):
        loss = (self.policy.actor(batch.observation).tanh() - batch.action).square().mean()
        return loss, {"loss/actor": loss}

    def learn(self, batch):
        return self.descend(batch)


def test_an_algorithm_with_no_td_error_trains_under_uniform_replay():
    cloning = small("ddpg", {"lr": 0.05, "updates_per_frame": 6.0}, cls=Cloning)
    batch = rollout(cloning)
    batch["action"].fill_(0.5)
    assert feed(cloning, batch).keys() == {"loss/actor", "train/grad_norm", "train/lr"}
    assert_close(cloning.policy(batch["observation"][0]), torch.full((8, 2), 0.5), rtol=0, atol=0.05)


def test_prioritised_replay_refuses_an_algorithm_with_no_td_error():
    cloning = small("ddpg", {"replay": {"sampler": "prioritized"}}, cls=Cloning)
    with pytest.raises(
        ValueError, match=r"needs 'td_error' among the metrics of Cloning\.learn.*sampler=uniform"
    ):
        feed(cloning, rollout(cloning))


def test_a_learner_sees_each_batch_once_whoever_puts_it_into_replay():
    dqn, seen = small("dqn"), []
    dqn.observe_batch = seen.append
    first, second = rollout(dqn), rollout(dqn)
    dqn.update(first, Clock(16, 0))
    dqn.replay.extend(second)  # as a collector does
    learn_from(dqn, second, Clock(32, 0))
    assert (list(map(id, seen)), len(dqn.replay)) == ([id(first), id(second)], 32)
