import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from collectors.replay import ReplayBuffer, archive
from tests.collectors.replay.streams import ListModel, counting


def turned_over(capacity=30, **settings):
    model = ListModel(groups=(2, 1), stack=3, nested=True, longest=9)
    buffer = ReplayBuffer(capacity, n_step=3, gamma=0.9, frame_stack=3, seed=0, **settings)
    for turn in range(13):
        model.feed(buffer, 4, turn % 2)
    return model, buffer


@pytest.mark.parametrize("sampler", ["uniform", "without_replacement", "prioritized"])
def test_a_loaded_buffer_gives_the_samples_that_the_saved_one_would(sampler, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_PIECE_BYTES", 40)
    model, buffer = turned_over(sampler=sampler)
    first = buffer.sample(12)
    if sampler == "prioritized":
        buffer.update_priority(first["index"], torch.arange(12.0))
    buffer.save(tmp_path)
    loaded = ReplayBuffer.load(tmp_path, on_disk=sampler == "uniform")
    expected, sample = buffer.sample((4, 20)), loaded.sample((4, 20))
    model.check(sample, 30, n_step=3, gamma=0.9)
    assert torch.equal(sample["action"], expected["action"])
    assert sampler != "prioritized" or torch.equal(sample["weight"], expected["weight"])


@pytest.mark.parametrize("capacity", [7, 30, 100])
@pytest.mark.parametrize("in_use", [False, True])
def test_a_restored_buffer_keeps_the_newest_entries_and_takes_other_envs(capacity, in_use, tmp_path):
    model, buffer = turned_over()
    buffer.save(tmp_path)
    del model.steps[:-30]
    model.latest.clear()  # returns stop where the save did
    target = ReplayBuffer(capacity, sampler="prioritized", n_step=3, gamma=0.9, frame_stack=3)
    if in_use:
        ListModel(seed=1, stack=3, nested=True).feed(target, 11).sample(4)
    target.restore(tmp_path)
    target.allocate(ListModel(groups=(5,), stack=3, nested=True).batch(1), 5)
    for _ in range(8):
        assert len(target) == min(capacity, len(model.steps))
        model.check(target.sample(60), capacity, n_step=3, gamma=0.9)
        model.feed(target, 2)


def test_an_empty_buffer_saves_and_loads_whether_allocated_or_not(tmp_path):
    buffer = ReplayBuffer(5, sampler="prioritized")
    for _ in range(2):
        buffer.save(tmp_path)
        loaded = ReplayBuffer.load(tmp_path)
        loaded.extend(counting(3, 4))
        assert (len(loaded), loaded.sample(1)["action"].item()) == (1, 3)
        buffer.allocate(counting(0, 1), 1)


def test_a_save_is_as_large_as_what_is_filled_and_opens_in_plain_numpy(tmp_path):
    buffer = ReplayBuffer(1_000_000, sampler="prioritized")
    buffer.extend(counting(0, 10, width=100))
    buffer.save(tmp_path)
    assert (tmp_path / "replay.npz").stat().st_size < 10_000
    with np.load(tmp_path / "replay.npz", allow_pickle=False) as saved:
        assert saved["successors"].tolist() == [*range(1, 10), -1]
        assert saved["frames/0"][:, 0].tolist() == list(range(10))
        assert saved["finals/0"][:, 0].tolist() == [10]


def test_damage_anywhere_is_reported_or_harmless_and_never_disturbs_the_buffer(tmp_path):
    model, buffer = turned_over()
    buffer.save(tmp_path)
    path, refusals = tmp_path / "replay.npz", []
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 0x55]) + whole[i + 1 :] for i in range(0, len(whole), 23)]
    for damaged in [b"", whole[: len(whole) // 2], whole[:-1], *flipped]:
        path.write_bytes(damaged)
        try:
            buffer.restore(tmp_path)
        except ValueError as error:
            refusals.append(str(error))
        assert len(buffer) == 30
        model.check(buffer.sample(5), 30, n_step=3, gamma=0.9)
    assert len(refusals) > len(flipped) / 2
    assert all("replay.npz is damaged" in message for message in refusals)


def test_a_failed_save_leaves_the_last_one_whole(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    buffer = ReplayBuffer(10)
    buffer.extend(counting(0, 3))
    buffer.save(tmp_path)
    buffer.extend(counting(3, 6))
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        buffer.save(tmp_path)
    assert len(ReplayBuffer.load(tmp_path)) == 3
    assert [path.name for path in tmp_path.iterdir()] == ["replay.npz"]


def test_a_save_that_does_not_suit_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="holds no saved replay buffer"):
        ReplayBuffer.load(tmp_path)
    turned_over()[1].save(tmp_path)
    with pytest.raises(ValueError, match="frame_stack=3, not 1"):
        ReplayBuffer(10).restore(tmp_path)
    other = ListModel(stack=3).feed(ReplayBuffer(10, frame_stack=3), 2)
    with pytest.raises(ValueError, match=r"has observation\.image.*holds observation uint8"):
        other.restore(tmp_path)
    with zipfile.ZipFile(tmp_path / "replay.npz", "w") as file:
        file.writestr("manifest.json", json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
        other.restore(tmp_path)


def test_a_save_from_the_first_release_still_opens():
    sample = ReplayBuffer.load(Path(__file__).parent / "format_1").sample(500)
    keys = ["observation", ("next", "observation"), ("next", "reward"), "discount", "weight"]
    rows = torch.cat([sample[key] for key in keys], 1).unique(dim=0)
    expected = [[2, 4, 3.5, 0.25, 1], [3, 5, 5, 0.25, 0.5], [4, 6, 6.5, 0.25, 0.25], [5, 6, 5, 0.5, 0.125]]
    np.testing.assert_allclose(rows, expected, 1e-6)
