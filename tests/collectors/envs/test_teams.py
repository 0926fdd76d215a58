import gymnasium as gym
import pytest
import torch
from mpe2 import simple_spread_v4
from pettingzoo.utils import BaseParallelWrapper

from collectors import Collector, EnvRecipe
from collectors.errors import EnvError, SetupError
from tests.collectors.conftest import only
from tests.collectors.team_envs import AGENTS, PAY, SHIFTS

SHIFTS_ID = "tests.collectors.team_envs:Shifts"


def recipe(id=SHIFTS_ID, wrappers=(), **kwargs):
    return EnvRecipe(id, "pettingzoo", kwargs, wrappers)


@only("single-shared", "multisync-central")
def test_an_agents_row_is_real_just_while_it_plays(setup):
    collector = setup(recipe(), frames_per_batch=6 * 12)
    assert (collector.agents, collector.num_envs) == (AGENTS, 6)
    batch = next(collector)
    for row, name in zip(batch, AGENTS * 2, strict=True):
        (first, stop), times, after = SHIFTS[name], [*range(6)] * 2, row["next"]
        real, number = row["collector", "mask"], AGENTS.index(name)
        assert real.tolist() == [first <= t < stop for t in times]
        assert row["observation"][real].tolist() == [[number, t] for t in range(first, stop)] * 2
        assert after["observation"][real].tolist() == [[number, t + 1] for t in range(first, stop)] * 2
        assert after["reward"][:, 0].tolist() == (PAY[name] * real).tolist()
        assert row["is_init"][:, 0].tolist() == [t == first for t in times]
        assert after["terminated"][:, 0].tolist() == [t == stop - 1 and name != "steady" for t in times]
        assert after["truncated"][:, 0].tolist() == [t == stop - 1 and name == "steady" for t in times]
        assert row["collector", "team_is_init"].tolist() == [t == 0 for t in times]
        assert row["collector", "team_done"].tolist() == [t == 5 for t in times]
    assert len(batch["collector", "traj_ids"][batch["collector", "mask"]].unique()) == 2 * len(batch)


@pytest.mark.parametrize("cut", [{"max_frames_per_traj": 4}, {"reset_at_each_iter": True}])
def test_a_cut_truncates_the_agents_that_are_playing_and_restarts_the_env(cut):
    with Collector(recipe(), frames_per_batch=12, **cut) as collector:
        for batch in (next(collector), next(collector)):
            assert batch["collector", "mask"].sum(1).tolist() == [2, 4, 1]
            assert batch["next", "truncated"][..., 0].nonzero().tolist() == [[1, 3], [2, 3]]
            assert batch["collector", "team_done"][0].tolist() == [False, False, False, True]


def test_a_real_envs_steps_are_those_of_stepping_it_by_hand():
    seeds = []

    class Noting(BaseParallelWrapper):
        def reset(self, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed, options)

    spread = recipe("mpe2:mpe/simple_spread-v4", [Noting], max_cycles=4)
    with Collector(spread, num_envs=2, frames_per_batch=24, seed=0) as collector:
        batch = next(collector)
    assert seeds[0] != seeds[1]
    env = simple_spread_v4.parallel_env(max_cycles=4)
    env.reset(seed=seeds[1])
    for step in batch[3:].unbind(1):
        seen, rewards, *_ = env.step(dict(zip(env.agents, step["action"].tolist(), strict=True)))
        assert step["next", "observation"].tolist() == [x.tolist() for x in seen.values()]
        assert torch.equal(step["next", "reward"][:, 0], torch.tensor([*rewards.values()]).float())
    assert step["next", "truncated"].all()


def test_set_attr_reaches_the_env_inside_its_wrappers():
    with Collector(recipe(wrappers=[BaseParallelWrapper]), frames_per_batch=3) as collector:
        collector.set_attr("bonus", 0.5)
        assert collector.call("bonus") == [0.5]
        assert next(collector)["next", "reward"].flatten().tolist() == [1.5, 10.5, 0]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            recipe("mpe2:mpe/simple_adversary-v3"),
            r"observation spaces differ: Box.*\(8,\).* for adversary_0; Box.*\(10,\).* for agent_0, agent_1",
        ),
        (recipe("mpe2.simple_adversary_v3:env"), "observation spaces differ: .* for adversary_0"),
        (recipe("mpe2.simple_spread_v4"), "unknown PettingZoo env.*module:factory"),
        (recipe("gymnasium.envs.classic_control:CartPoleEnv"), "leave out the pettingzoo backend"),
        (recipe(wrappers=[gym.wrappers.ClipAction]), "ClipAction wraps Gymnasium envs"),
        (recipe(size=3), "does not take the kwargs"),
        (recipe(), r"frames_per_batch=64 is not a multiple of 1 envs \* 3 agents=3; use 63 or 66"),
        ("mpe2:mpe/simple_spread-v4", "PettingZoo env needs the pettingzoo backend"),
        (simple_spread_v4.parallel_env, "use env.backend=pettingzoo"),
    ],
)
def test_what_one_policy_cannot_play_is_refused_with_a_remedy(env, message):
    with pytest.raises(SetupError, match=message):
        Collector(env, frames_per_batch=64)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda env, seen, *_: seen.pop("early"), r"agent early\) at step 2: .* out of its observations"),
        (lambda env, _, pay, *rest: pay.update(steady=[1, 2]), "agent steady.*not a number"),
        (lambda env, *result: result[2].update(early=False), "agent early.*neither terminated nor truncated"),
        (lambda env, *_: env.agents.append("early"), "agent early.*still in `agents`"),
        (lambda env, *_: env.agents.append("guest"), "'guest', which is not in possible_agents"),
    ],
)
def test_a_faulty_result_names_the_agent(spoil, message):
    env = recipe("tests.collectors.team_envs:Spoiled", spoil=spoil)
    with Collector(env, frames_per_batch=9) as collector, pytest.raises(EnvError, match=message):
        next(collector)
