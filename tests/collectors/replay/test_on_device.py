import pytest
import torch

from collectors import Collector
from collectors.errors import InputError
from collectors.replay import DeviceReplay, ReplayBuffer
from collectors.replay.shares import restore_share
from tests.collectors.tensor_envs import Walk

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
RETURNS = {"n_step": 3, "gamma": 0.5}


def fill(replay, steps, batches, device="cpu", autoreset="SameStep", envs=4):
    env, options = Walk(envs, device, autoreset), {"frames_per_batch": envs * steps, "seed": 0}
    with Collector(env, replay_buffer=replay, **options) as collector:
        return [next(collector) for _ in range(batches)]


def contents(replay):
    """Every transition that it gives. No two steps have the same random action."""
    sample = replay.sample((20, 100)).exclude("index").flatten(0, 1)
    columns = [sample[key].float().cpu() for key in sorted(sample.keys(True, True), key=str)]
    return set(map(tuple, torch.cat(columns, 1).tolist()))


def by_hand(batches, rows):
    """The n-step transitions of the newest `rows` steps."""
    expected = set()
    for env in torch.cat(batches, 1)[:, -rows:].cpu():
        for t in range(len(env)):
            if not env[t].get(("collector", "mask"), True):
                continue
            reward, discount = 0.0, 1.0
            for after in env["next"][t : t + 3]:
                reward, discount = reward + discount * after["reward"].item(), discount / 2
                if after["done"]:
                    break
            values = [after["done"], after["observation"], reward, after["terminated"], after["truncated"]]
            values += [env[t]["action"], discount * ~after["terminated"], env[t]["observation"]]
            expected.add(tuple(map(float, values)))
    return expected


@DEVICES
@pytest.mark.parametrize("autoreset", ["SameStep", "NextStep"])
@pytest.mark.parametrize(("steps", "count"), [(1, 11), (3, 1), (3, 4), (9, 2)])
def test_it_gives_the_n_step_transitions_of_each_envs_newest_steps(device, autoreset, steps, count):
    replay = DeviceReplay(30, 4, device, **RETURNS)
    batches = fill(replay, steps, count, device, autoreset)
    assert contents(replay) == by_hand(batches, 7)
    assert len(replay) == 4 * min(7, steps * count)


@DEVICES
@pytest.mark.parametrize("autoreset", ["SameStep", "NextStep"])
def test_a_save_restores_on_the_host_and_for_other_envs(device, autoreset, tmp_path):
    replay = DeviceReplay(28, 4, device, **RETURNS)
    expected = by_hand(fill(replay, 3, 4, device, autoreset), 7)
    replay.save(tmp_path)
    host, ring, dealt = ReplayBuffer.load(tmp_path), *(DeviceReplay(40, 1, device, **RETURNS) for _ in "ab")
    assert contents(host) == expected
    host.save(tmp_path / "host")
    ring.restore(tmp_path / "host")
    assert contents(ring) == expected
    with dealt.refilling() as buffer:
        restore_share(buffer, [tmp_path], 0, 1, tmp_path)
    assert contents(dealt) == expected
    fill(ring, 2, 1, device, envs=1)  # new episodes, to which no saved step leads
    assert contents(ring) > expected


@DEVICES
def test_one_that_would_not_fit_is_refused_before_a_step(device):
    with pytest.raises(InputError, match=r"10,000,000,000,000 entries would take .* GB.*lower its capacity"):
        fill(DeviceReplay(10**13, 4, device), 1, 0, device)


def test_it_takes_only_all_the_envs_of_a_tensor_env():
    with pytest.raises(InputError, match="an env whose tensors are there"):
        Collector("CartPole-v1", frames_per_batch=4, replay_buffer=DeviceReplay(8, 1, "cpu"))
    replay = DeviceReplay(8, 4, "cpu")
    with pytest.raises(InputError, match="for each of its 4 envs at once"):
        replay.extend(fill(replay, 1, 1)[0][:1])
