"""What every collector promises about its batches. The first test runs on every set-up."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import InteractionType, TensorDictModule, interaction_type

from collectors import env_seed
from collectors.replay import ReplayBuffer
from tests.collectors.checks import assert_counts, assert_whole_transitions, real_steps, rows_by_env, values
from tests.collectors.conftest import each_scheduler, each_transport
from tests.collectors.policies import Balancer, Recurrent, echo
from tests.collectors.tiny_envs import Counter, Mirror, counters, vector_of_counters


def test_batches_agree_with_a_hand_stepped_gymnasium_loop(setup):
    collector = setup("CartPole-v1", Balancer(), envs=4, steps=40, seed=3)
    for index, row in rows_by_env(setup.rounds(collector, 3), 4).items():
        env = gym.make("CartPole-v1")
        observation, _ = env.reset(seed=env_seed(3, index))
        expected = []
        for _ in range(len(row)):
            action = int(observation[2] > 0)
            after, reward, terminated, truncated, _ = env.step(action)
            expected.append([*observation, action, *after, reward, terminated, truncated])
            observation = env.reset()[0] if terminated or truncated else after
        after = [row["next", key] for key in ("observation", "reward", "terminated", "truncated")]
        assert torch.cat([row["observation"], row["action"][:, None], *after], -1).tolist() == expected
        assert row["next", "done"].any()


@each_transport
def test_a_batch_has_the_documented_layout_and_flattens_without_a_copy(setup):
    batch = next(setup("CartPole-v1", Balancer(), envs=4, steps=5))
    assert batch.batch_size == (2 if setup.asynchronous else 4, 5)
    assert {key: (value.shape[2:], value.dtype) for key, value in batch.items(True, True)} == {
        "observation": ((4,), torch.float32),
        "action": ((), torch.int64),
        "is_init": ((1,), torch.bool),
        ("next", "observation"): ((4,), torch.float32),
        ("next", "reward"): ((1,), torch.float32),
        ("next", "terminated"): ((1,), torch.bool),
        ("next", "truncated"): ((1,), torch.bool),
        ("next", "done"): ((1,), torch.bool),
        ("collector", "traj_ids"): ((), torch.int64),
        ("collector", "policy_version"): ((), torch.int64),
    }
    assert all(
        value.data_ptr() == batch[key].data_ptr() for key, value in batch.reshape(-1).items(True, True)
    )


@pytest.mark.parametrize("seed", range(4))
@each_transport
def test_any_sizes_give_unbroken_episodes_with_unique_ids(setup, seed):
    rng = random.Random(f"{seed}{setup.kind}{setup.weights}")
    lengths = [rng.randint(1, 9) for _ in range(2 * rng.randint(1, 4))]
    ending = rng.choice(["terminated", "truncated"])
    envs = counters(lengths, truncates=ending == "truncated")
    collector = setup(envs, echo, envs=len(lengths), steps=rng.randint(1, 12))
    rows = rows_by_env(setup.rounds(collector, rng.randint(2, 8)), len(lengths))
    for index, row in rows.items():
        assert_counts(row, lengths[index], ending)
        assert values(row, "action") == values(row, "observation")  # the policy saw this env's own episodes
    ids = [set(values(row, "collector", "traj_ids")) for row in rows.values()]
    assert len(set.union(*ids)) == sum(map(len, ids))


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled", "opaque"])
@each_transport
def test_only_real_steps_count_under_each_autoreset_mode(setup, mode):
    collector = setup(lambda: vector_of_counters([3, 2], mode), echo, envs=2 * setup.workers, steps=5)
    batches = setup.rounds(collector, 4)
    assert (("collector", "mask") in batches[0].keys(True)) == (mode == "opaque")
    for index, row in rows_by_env(batches, collector.num_envs).items():
        assert_counts(row, [3, 2][index % 2])
        assert len(real_steps(row)) >= 13


@each_scheduler
def test_len_is_the_total_rounded_up_and_iteration_ends_there(setup):
    collector = setup(Counter, echo, frames_per_batch=10, total_frames=41)
    assert len(collector) == 5
    assert [batch.numel() for batch in collector] == [10] * 5
    assert collector.next() is None
    assert collector.stats()["frames"] == 50


@each_scheduler
def test_the_usual_loop_copies_no_batch(setup):
    collector = setup(Counter, echo, total_frames=240)
    for batch in collector:
        assert_whole_transitions(batch, 3)
    stats = collector.stats()
    assert (stats["batch_bytes_copied"] > 0) == setup.kind.startswith("ray")  # Ray's cross the object store
    assert min(stats["env_seconds"], stats["policy_seconds"], stats["wait_seconds"]) > 0


@each_scheduler
def test_no_view_of_a_batch_is_ever_overwritten(setup):
    collector = setup(lambda: Counter(10_000), echo)
    views = [
        lambda b: b["observation"][:, 1:],
        lambda b: b["action"].numpy()[0],
        lambda b: b.reshape(-1)["action"],
    ]
    kept = []
    for turn in range(15):
        view = views[turn % 3](next(collector))
        kept.append((view, view.tolist()))
    collector.shutdown()
    assert all(view.tolist() == original for view, original in kept)
    if setup.kind.startswith("multi"):
        assert collector.stats()["batch_bytes_copied"] > 0


@each_transport
def test_an_episode_cap_truncates_and_real_terminations_survive(setup):
    collector = setup(counters([3, 9]), echo, steps=4, max_frames_per_traj=3)
    rows = rows_by_env(setup.rounds(collector, 3), 2)
    assert_counts(rows[0], 3, "terminated")
    assert_counts(rows[1], 3, "truncated")


@each_transport
def test_reset_at_each_iter_truncates_and_real_terminations_survive(setup):
    collector = setup(counters([2, 9]), echo, steps=4, reset_at_each_iter=True)
    rows = rows_by_env(setup.rounds(collector, 3), 2)
    assert_counts(rows[0], 2, "terminated")
    assert_counts(rows[1], 4, "truncated")


@each_scheduler
def test_recurrent_state_runs_across_batches_and_resets_only_where_an_episode_ended(setup):
    state = {"hidden": torch.tensor([10.0])}
    collector = setup(
        counters([4, 1000]), Recurrent(), steps=3, policy_state=state, init_random_frames=6, seed=0
    )
    for index, row in rows_by_env(setup.rounds(collector, 5), 2).items():
        warming_up = (row["action"] != row["hidden"]).flatten().tolist()
        assert warming_up == [True] * 3 + [False] * (len(row) - 3)
        expected, hidden = [], 10
        for t in range(len(row)):
            hidden = 10 if t % [4, 1000][index] == 0 else hidden
            expected.append(hidden)
            hidden += t >= 3
        assert values(row, "hidden") == expected


@pytest.mark.parametrize("random_policy", [True, False])
@each_transport
def test_nested_spaces_keep_their_structure_and_dtypes(setup, random_policy):
    def policy(observation):
        rows = len(observation["image"])
        pair = (5 + observation["image"][:, 0, 0, 0].long(), torch.ones(rows, 4, dtype=torch.int8))
        return {"box": observation["echo", "box"] + 0.5, "pair": pair, "many": torch.ones(rows, 2).long()}

    batch = next(setup(Mirror, None if random_policy else policy, steps=60, seed=0))
    assert (batch["action"] == batch["next", "observation", "echo"]).all()
    assert batch["action", "box"].dtype == torch.float32
    assert batch["observation", "image"].dtype == torch.uint8
    assert batch["next", "observation", "image"][0, :4, 0, 0, 0].tolist() == [1, 2, 3, 1]
    assert set(values(batch, "action", "pair", "0")) == {5, 6, 7}


@each_scheduler
def test_a_seed_gives_the_same_numbers_again_and_another_seed_others(setup):
    def noisy(observation):
        return torch.randint(2, (len(observation),))

    def first_steps(collector):
        rows = rows_by_env(setup.rounds(collector), 2)
        return [(values(rows[env][:20], "observation"), values(rows[env][:20], "action")) for env in (0, 1)]

    collector = setup("CartPole-v1", noisy, steps=20, seed=5)
    first = first_steps(collector)
    assert first[0][1] != first[1][1]
    assert collector.set_seed(6) == 6
    assert first_steps(collector) != first
    collector.set_seed(5)
    assert first_steps(collector) == first


@each_scheduler
def test_reset_starts_new_episodes_with_new_ids(setup):
    collector = setup(lambda: Counter(1000), echo)
    before = {i for batch in setup.rounds(collector) for i in values(batch, "collector", "traj_ids")}
    collector.reset()
    for row in rows_by_env(setup.rounds(collector), 2).values():
        assert_counts(row, 1000)
        assert not before & set(values(row, "collector", "traj_ids"))


@each_scheduler
def test_a_curriculum_reaches_wrapped_live_envs(setup):
    collector = setup(lambda: gym.wrappers.TimeLimit(Counter(), 100), echo)
    next(collector)
    pids = collector.worker_pids
    with pytest.raises(AttributeError, match="'wage'"):
        collector.set_attr("wage", 5.0)
    collector.set_attr("pay", 5.0)
    assert collector.call("pay") == [5.0, 5.0]
    assert collector.call("add", 1, b=2) == [6, 6]
    assert all(row["next", "reward"][-1] == 5 for row in rows_by_env(setup.rounds(collector, 3), 2).values())
    assert collector.worker_pids == pids
    assert len(set(pids)) == (0 if setup.kind == "single" else 2)


@each_scheduler
def test_a_loaded_state_carries_on_the_counts_without_reusing_ids_or_episodes(setup):
    options = {"frames_per_batch": 40, "total_frames": 200, "seed": 1}
    first = setup("CartPole-v1", Balancer(), **options)
    before = [next(first) for _ in range(3)]
    first.update_policy_weights_()
    first.shutdown()
    second = setup("CartPole-v1", Balancer(), envs=4, **options)
    second.load_state_dict(first.state_dict())
    after = list(second)
    assert len(after) == 2
    assert all((batch["collector", "policy_version"] == 1).all() for batch in after)
    for key in (("collector", "traj_ids"), ("observation",)):
        old, new = ({v for batch in batches for v in values(batch, *key)} for batches in (before, after))
        assert not old & new


@each_transport
def test_chosen_info_entries_are_those_of_the_step(setup):
    batch = next(setup(Counter, echo, steps=4, info_keys=["count", "score"]))
    assert values(batch[0], "next", "info", "count") == [2, 3, 4, 2]
    np.testing.assert_equal(values(batch[0], "next", "info", "score"), [np.nan, np.nan, 10, np.nan])


@each_transport
def test_postproc_and_exploration_type_apply(setup):
    def tell(observation):
        return observation * 0 + (interaction_type() is InteractionType.DETERMINISTIC), observation * 2

    policy = TensorDictModule(tell, ["observation"], ["action", ("extra", "double")])
    batch = next(setup(Counter, policy, exploration_type="deterministic", postproc=lambda b: b.reshape(-1)))
    assert batch.ndim == 1
    assert (batch["action"] == 1).all()
    assert torch.equal(batch["extra", "double"], batch["observation"] * 2)


@each_scheduler
def test_a_replay_buffer_receives_every_frame(setup):
    replay = ReplayBuffer(1000, seed=0)
    assert len(list(setup(Counter, echo, total_frames=120, replay_buffer=replay))) > 1
    assert len(replay) == 120
    sample = replay.sample(200)
    assert torch.equal(sample["next", "observation"], sample["observation"] + 1)
    assert torch.equal(sample["next", "terminated"], sample["action"] == 3)


@each_transport
def test_shutdown_twice_is_safe_and_later_use_says_so(setup):
    collector = setup(Counter, echo)
    collector.shutdown()
    collector.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        next(collector)
