import sys

import gymnasium as gym
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from collectors.replay import ReplayBuffer
from runner.datasets import load_dataset

NAME = "tiny/count-v0"
COUNT = gym.spaces.Box(0, 100, (1,), np.float64)
OBSERVATIONS = gym.spaces.Dict(count=COUNT, pair=gym.spaces.Tuple([gym.spaces.Discrete(9), COUNT]))
ACTIONS = gym.spaces.Box(-9, 9, (1,), np.float64)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for authors and links


def episode(first, length, terminated):
    counts = np.arange(first, first + length + 1)
    last = np.arange(length) == length - 1
    return EpisodeBuffer(
        observations={"count": counts[:, None] * 1.0, "pair": (counts, counts[:, None] * 2.0)},
        actions=counts[:-1, None] * 1.0,
        rewards=[1.0] * length,
        terminations=list(last & terminated),
        truncations=list(last & (not terminated)),
    )


@pytest.fixture(autouse=True)
def _dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [episode(1, 3, terminated=True), episode(4, 2, terminated=False)]
    minari.create_dataset_from_buffers(NAME, episodes, observation_space=OBSERVATIONS, action_space=ACTIONS)


@pytest.mark.parametrize("source", [NAME, f"{{}}/{NAME}", f"{{}}/{NAME}/data/"])
def test_a_dataset_loads_by_id_or_by_path_as_a_collector_would_give_it(source, tmp_path):
    replay = ReplayBuffer(2, sampler="without_replacement", n_step=2, gamma=0.5)
    assert load_dataset(source.format(tmp_path), replay, OBSERVATIONS, ACTIONS) == 5
    sample = replay.sample(5)
    sample = sample[sample["action"].flatten().argsort()]
    assert sample["observation", "count"].numpy().dtype == sample["action"].numpy().dtype == np.float32
    assert sample["observation", "pair", "0"].tolist() == [1, 2, 3, 4, 5]
    assert sample["next", "observation", "pair", "1"].flatten().tolist() == [6, 8, 8, 12, 12]
    assert sample["next", "reward"].flatten().tolist() == [1.5, 1.5, 1, 1.5, 1]
    assert sample["discount"].flatten().tolist() == [0.25, 0, 0, 0.25, 0.5]


def test_other_action_bounds_are_named():
    with pytest.raises(ValueError, match=r"action is .*low=-9, high=9.*low=-1, high=1"):
        load_dataset(NAME, ReplayBuffer(2), OBSERVATIONS, gym.spaces.Box(-1, 1, (1,)))


def test_a_dataset_that_is_not_here_is_not_downloaded():
    with pytest.raises(ValueError, match="minari download tiny/other-v0"):
        load_dataset("tiny/other-v0", ReplayBuffer(2), OBSERVATIONS, ACTIONS)


def test_a_damaged_dataset_is_named(tmp_path):
    (tmp_path / NAME / "data" / "main_data.hdf5").write_bytes(b"half a download")
    with pytest.raises(ValueError, match=r"count-v0.*cannot be read"):
        load_dataset(NAME, ReplayBuffer(2), OBSERVATIONS, ACTIONS)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[minari\]'"):
        load_dataset(NAME, ReplayBuffer(2), OBSERVATIONS, ACTIONS)
