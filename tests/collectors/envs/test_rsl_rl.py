import pytest
import torch

from collectors import Collector, EnvRecipe, MultiSyncCollector
from collectors.envs.backends.rsl_rl import RslRlEnv
from collectors.errors import EnvError, SetupError
from tests.collectors.simulators import Clocks

ID = "tests.collectors.simulators:Clocks"


@pytest.fixture(autouse=True)
def none_open(monkeypatch):
    monkeypatch.setattr(Clocks, "opened", [])


def collect(kind=Collector, num_envs=2, **kwargs):
    return kind(EnvRecipe(ID, "rsl_rl", kwargs), num_envs=num_envs, frames_per_batch=6 * num_envs, seed=0)


def check_episodes(batch):
    def of(*key):
        return batch[key][..., 0].cpu().int().tolist()

    assert of("observation", "policy") == [[0, 1, 2, 3, 4, 0], [0, 1, 0, 1, 0, 1]]
    assert of("next", "observation", "policy") == [[1, 2, 3, 4, 4, 1], [1, 1, 1, 1, 1, 1]]
    assert of("next", "truncated") == [[0, 0, 0, 0, 1, 0], [0] * 6]
    assert of("next", "terminated") == [[0] * 6, [0, 1, 0, 1, 0, 1]]


def test_a_time_out_is_a_truncation_that_ends_on_the_last_observation_seen():
    with collect() as collector:
        check_episodes(next(collector))
        collector.reset()
        check_episodes(next(collector))
        collector.set_attr("max_episode_length", 9)
        assert collector.call("max_episode_length") == [9] == [Clocks.opened[0].max_episode_length]
    assert [simulator.closed for simulator in Clocks.opened] == [True]


def test_a_group_that_final_obs_lacks_ends_on_the_last_observation_seen():
    env = RslRlEnv(simulator := Clocks(2), "Clocks")
    env.reset()
    extras = {"final_obs": {"policy": torch.full((2, 1), 9.0)}}
    simulator.step = lambda actions: (*Clocks.step(simulator, actions)[:3], extras)
    final = env.step(torch.zeros(2, 1))[4]["final_obs"]
    assert (final["policy"].tolist(), final["critic"].tolist()) == ([[9], [9]], [[0, 0], [0, 1]])
    for wrong in (torch.zeros(2, 1), {"policy": torch.zeros(1, 1)}):
        extras["final_obs"] = wrong
        with pytest.raises(EnvError, match=r"gave extras\['final_obs'\].* as a tensor of shape"):
            env.step(torch.zeros(2, 1))


def test_batches_stay_on_the_simulators_device(second_device):
    with collect(device=second_device) as collector:
        batch = next(collector)
        assert {leaf.device.type for leaf in batch.values(True, True)} == {second_device.type}
        assert collector.stats()["batch_bytes_copied"] == 0
        check_episodes(batch)


def test_a_step_reads_no_tensor():
    env = RslRlEnv(Clocks(2, device="meta"), "Clocks")  # a meta tensor has no values
    env.simulator.reset = lambda: None
    env.reset()
    assert env.step(torch.zeros(2, 1, device="meta"))[3].is_meta


def test_each_worker_opens_its_own_and_their_logs_are_summed():
    with collect(MultiSyncCollector, 4) as collector:
        check_episodes(next(collector)[2:])
        assert collector.take_env_log() == {"/limit": (5 * 12, 12), "Metrics/falls": (12, 2 * 12)}
        assert collector.take_env_log() == {}
    assert not Clocks.opened


def test_each_logged_element_counts_once_under_either_key():
    env = RslRlEnv(simulator := Clocks(2), "Clocks")
    env.reset()
    for returns in ([9.0], [], [1.0, 1.0, 1.0]):  # of the episodes that ended at each step
        extras = {"log": {"level": 2}, "episode": {"return": torch.tensor(returns)}}
        simulator.step = lambda actions, extras=extras: (*Clocks.step(simulator, actions)[:3], extras)
        env.step(torch.zeros(2, 1))
    assert env.take_log().take() == {"level": (6, 3), "return": (12, 4)}


@pytest.mark.parametrize("limit", [5, 5.0, 4.5, torch.tensor([5.0, 3.0])])
def test_a_reset_keeps_the_dtype_of_the_episode_lengths(limit):
    env = RslRlEnv(Clocks(2, limit), "Clocks")
    assert env.reset()[0]["policy"].tolist() == [[0], [0]]
    assert env.simulator.episode_length_buf.dtype == torch.int64


def with_result(index, change):
    def step(self, actions):
        result = list(Clocks.step(self, actions))
        result[index] = change(result[index])
        return tuple(result)

    return {"step": step, "reset": lambda self: None}


def lacking(name):
    return {name: property(lambda self: None, lambda self, value: None)}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        *(
            (lacking(name), f"lacks {name}")
            for name in ("num_envs", "num_actions", "step", "get_observations")
        ),
        (lacking("max_episode_length"), "lacks max_episode_length"),
        ({"num_actions": (1,)}, r"its num_actions is \(1,\)"),
        ({"get_observations": lambda self: (torch.zeros(2, 1), {})}, "get_observations.* a tuple of 2"),
        (
            {"get_observations": lambda self: {"a": torch.zeros(3, 1)}},
            r"\['a'\] as a tensor of shape \(3, 1\)",
        ),
        ({"step": lambda self, actions: (0,) * 5}, r"step\(\) gave a tuple of 5"),
        (with_result(0, lambda x: x.select("policy")), "without the group 'critic'"),
        (
            with_result(0, lambda x: x.set("critic", x["policy"])),
            r"\['critic'\] as a tensor of shape \(2, 1\)",
        ),
        (with_result(1, lambda x: x[:, None]), r"rewards as a tensor of shape \(2, 1\).* shape \(2,\)"),
        (with_result(1, lambda x: x.to("meta")), "rewards as a tensor on meta, but its device is cpu"),
        (with_result(2, lambda x: x.numpy()), "dones as a numpy array"),
        (with_result(3, lambda x: {"time_outs": False}), r"extras\['time_outs'\] as False"),
        (with_result(3, lambda x: {"log": [1]}), r"extras\['log'\] as \[1\]"),
        ({"step": with_result(2, torch.zeros_like)["step"]}, r"no reset\(\), and its episodes did not end"),
    ],
)
def test_a_broken_part_is_named_and_the_simulator_closed(monkeypatch, body, message):
    monkeypatch.setattr("tests.collectors.simulators.Broken", type("Broken", (Clocks,), body), raising=False)
    recipe = EnvRecipe("tests.collectors.simulators:Broken", "rsl_rl")
    with (
        pytest.raises(SetupError, match=message),
        Collector(recipe, num_envs=2, frames_per_batch=2) as broken,
    ):
        next(broken)
    assert [simulator.closed for simulator in Clocks.opened] == [True]


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("CartPole-v1", {}, "give module:factory"),
        (ID + "s", {}, "give module:factory"),
        (ID, {"speed": 1}, "unexpected keyword argument 'speed'"),
        ("os:getcwd", {}, "cannot be called with num_envs"),
    ],
)
def test_a_factory_that_cannot_be_called_is_refused(env_id, kwargs, message):
    with pytest.raises(SetupError, match=message):
        Collector(EnvRecipe(env_id, "rsl_rl", kwargs), frames_per_batch=2)
