import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from collectors.replay import ReplayBuffer
from collectors.replay.sum_tree import SumTree
from tests.collectors.replay.streams import counting


def filled(capacity, count, **settings):
    buffer = ReplayBuffer(capacity, seed=0, **settings)
    buffer.extend(counting(0, count))
    return buffer


def assert_drawn_in_proportion(drawn, masses):
    expected = len(drawn) * np.array(masses) / np.sum(masses)
    counts = np.bincount(drawn, minlength=len(masses))
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected)).all()


def test_uniform_sampling_covers_just_the_live_entries_evenly():
    buffer = filled(10, 7)
    buffer.extend(counting(7, 14))
    assert_drawn_in_proportion(buffer.sample(20_000)["action"], [0] * 4 + [1] * 10)


@pytest.mark.parametrize("sampler", ["uniform", "without_replacement", "prioritized"])
def test_a_seed_fixes_the_samples(sampler):
    first, second = (filled(50, 50, sampler=sampler).sample((3, 20))["action"] for _ in range(2))
    assert torch.equal(first, second)


def test_without_replacement_deals_each_entry_once_a_pass_and_once_a_minibatch():
    minibatches = filled(10, 10, sampler="without_replacement").sample((50, 7))["action"]
    assert all(len(set(minibatch)) == 7 for minibatch in minibatches.tolist())
    assert all(sorted(one_pass) == list(range(10)) for one_pass in minibatches.view(-1, 10).tolist())


def test_without_replacement_skips_entries_that_were_overwritten():
    buffer = filled(10, 10, sampler="without_replacement")
    dealt = set(buffer.sample(2)["action"].tolist())
    buffer.extend(counting(10, 15))
    rest = set(range(5, 10)) - dealt
    assert set(buffer.sample(len(rest))["action"].tolist()) == rest
    assert sorted(buffer.sample(10)["action"].tolist()) == list(range(5, 15))
    with pytest.raises(ValueError, match="11 different entries from 10"):
        buffer.sample(11)


def test_priorities_set_frequencies_and_weights_as_in_the_paper():
    buffer = filled(8, 4, sampler="prioritized", alpha=0.5, beta=1.0)
    buffer.update_priority(torch.arange(4), torch.tensor([[1.0], [4.0], [9.0], [16.0]], requires_grad=True))
    buffer.beta = 0.5
    sample = buffer.sample((2, 10_000))
    for minibatch in sample["action"]:
        assert_drawn_in_proportion(minibatch, [1, 2, 3, 4])
    weights = (4 * np.array([0.1, 0.2, 0.3, 0.4])) ** -0.5
    np.testing.assert_allclose(sample["weight"][..., 0], (weights / weights.max())[sample["action"]], 1e-6)


def test_new_entries_get_the_largest_priority_and_keep_it_through_a_late_update():
    buffer = filled(4, 4, sampler="prioritized", alpha=1.0)
    buffer.update_priority([0, 1, 2, 3], [1, 5, 1, 1])
    buffer.extend(counting(4, 6))
    buffer.update_priority([0, 1, 2], [1000, 0, 2])
    buffer.update_priority([0], [1000])
    buffer.extend(counting(6, 7))
    assert_drawn_in_proportion(buffer.sample(20_000)["action"], [0, 0, 0, 1, 5, 5, 5])


def test_entries_with_no_error_are_still_drawn():
    buffer = filled(4, 4, sampler="prioritized")
    buffer.update_priority(range(4), 0.0)
    sample = buffer.sample(1000)
    assert_drawn_in_proportion(sample["action"], [1] * 4)
    assert (sample["weight"] == 1).all()


@pytest.mark.parametrize("size", [5, 4097, 70_000])
def test_the_tree_agrees_with_a_plain_array(size):
    rng, tree, plain = np.random.default_rng(size), SumTree(size), np.zeros(size)
    for _ in range(40):
        start, stop = sorted(rng.choice(size + 1, 2, replace=False))
        plain[start:stop] = mass = rng.choice([0.0, 0.5, 2.0])
        tree.fill(start, stop, mass)
        slots, masses = rng.integers(size, size=8), rng.exponential(size=8) ** 4
        for slot, mass in zip(slots, masses, strict=True):
            plain[slot] = mass
        tree.set(slots, masses)
        assert tree.least() == plain[plain > 0].min()
        assert plain[tree.draw(100, rng)].all()
    drawn = tree.draw(50_000, rng)
    for bins in (np.arange(size) % 16, np.arange(size) // 16 % 16, np.arange(size) * 4 // size):
        assert_drawn_in_proportion(bins[drawn], np.bincount(bins, plain))


LARGE_DRAWS = """
import time
import numpy as np
from collectors.replay.sum_tree import SumTree

tree, rng = SumTree(1_000_000), np.random.default_rng(0)
whole, own = time.process_time(), time.thread_time()
for _ in range(5):
    tree.fill(0, 1_000_000, 1.0)
    tree.set(tree.draw(65_536, rng), np.full(65_536, 2.0))
print((time.thread_time() - own) / (time.process_time() - whole))
"""


@pytest.mark.slow
def test_the_tree_wakes_none_of_numpys_threads():
    env, root = os.environ | {"OPENBLAS_NUM_THREADS": "2"}, Path(__file__).parents[3]
    own_share = subprocess.check_output([sys.executable, "-c", LARGE_DRAWS], cwd=root, env=env)
    assert float(own_share) > 0.95


@pytest.mark.parametrize(
    ("index", "priority", "message"),
    [
        ([0], [float("nan")], "got nan"),
        ([0], [float("inf")], "got inf"),
        ([0], [-1], "got -1"),
        ([0, 1, 2], [1, 2], "2 priorities for 3"),
        ([4], [1], "index 4"),
    ],
)
def test_bad_priorities_are_named(index, priority, message):
    with pytest.raises(ValueError, match=message):
        filled(8, 4, sampler="prioritized").update_priority(index, priority)


def test_a_uniform_buffer_has_no_priorities():
    with pytest.raises(ValueError, match="sampler='prioritized'"):
        filled(8, 4).update_priority([0], [1])
