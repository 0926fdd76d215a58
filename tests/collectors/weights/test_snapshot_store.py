import random

import pytest
import torch

from collectors.runtime.devices import CPU
from collectors.weights.snapshot_store import SnapshotStore


@pytest.mark.parametrize(("size", "readers"), [(3, 1), (3, 2), (3, 9), (2, 1)])
def test_a_pinned_snapshot_never_changes_and_versions_never_go_back(size, readers):
    rng = random.Random(readers)
    store = SnapshotStore({"w": torch.zeros(3)}, CPU, size, readers, for_workers=True)
    store.write({"w": torch.zeros(3)}, 0)
    version, pinned, last = 0, {}, [0] * readers
    for _ in range(2000):
        reader = rng.randrange(readers)
        if rng.random() < 0.4:
            version += 1
            store.write({"w": torch.full((3,), float(version))}, version)
        elif pinned.pop(reader, None):
            store.unpin(reader)
        else:
            pinned[reader] = store.pin(reader)
            assert pinned[reader][1] >= last[reader]
            last[reader] = pinned[reader][1]
        assert all((store.snapshots[index].weights["w"] == seen).all() for index, seen in pinned.values())


def test_many_readers_in_turn_fall_behind_by_one_round_at_most():
    readers = 8
    store = SnapshotStore({"w": torch.zeros(1)}, CPU, 3, readers, for_workers=True)
    for version in range(200):
        store.write({"w": torch.zeros(1)}, version)
        assert version - store.pin(version % readers)[1] <= readers
