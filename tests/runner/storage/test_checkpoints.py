import contextlib
import os
import resource

import numpy as np
import pytest
import torch

from runner.storage.checkpoints import FORMAT_VERSION, Checkpoints, read_state


@contextlib.contextmanager
def no_room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_write_that_fails_part_way_leaves_the_last_checkpoint_whole(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=1)
    checkpoints.save({"frames": 1, "weights": torch.ones(100_000)}, None)
    checkpoints.save_best({"frames": 1})
    state = {"frames": 2, "weights": torch.zeros(100_000)}
    for save in (lambda: checkpoints.save(state, None), lambda: checkpoints.save_best(state)):
        with pytest.raises(OSError, match="too large"), no_room_for(200_000):
            save()
    assert checkpoints.load_newest(with_replay=False)[1]["weights"].sum() == 100_000
    assert read_state(checkpoints.folder / "best.pt")["frames"] == 1
    assert sorted(path.name for path in checkpoints.folder.iterdir()) == ["best.pt", "frames-000000000001"]


def test_loading_runs_no_code_from_the_file(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format_version": 1, "algorithm": MakesFolder()}, tmp_path / "best.pt")
    with pytest.raises(ValueError, match="more than tensors"):
        read_state(tmp_path / "best.pt")
    assert not (tmp_path / "ran").exists()


def test_a_state_that_could_not_be_loaded_is_refused_when_saved(tmp_path):
    with pytest.raises(TypeError, match="numpy"):
        Checkpoints(tmp_path, keep=1).save({"frames": 1, "algorithm": np.zeros(3)}, None)


def test_a_later_format_is_refused_rather_than_skipped(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=2)
    checkpoints.save({"frames": 1}, None)
    checkpoints.save({"frames": 2, "format_version": FORMAT_VERSION + 1}, None)
    with pytest.raises(ValueError, match="upgrade"):
        checkpoints.load_newest(with_replay=False)
