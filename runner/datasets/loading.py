"""Finds what `dataset=` names, and fills a replay buffer from it."""

from __future__ import annotations

import os
import re
from pathlib import Path

import gymnasium as gym

from collectors.errors import InputError
from collectors.replay import ReplayBuffer
from runner.datasets.local_minari import METADATA, LocalMinariDataset
from runner.datasets.recorded import MANIFEST, RecordedDataset
from runner.datasets.spaces import describe, require_same


def load_dataset(
    source: str | os.PathLike[str],
    replay: ReplayBuffer,
    observation_space: gym.Space,
    action_space: gym.Space,
) -> int:
    """Add a recorded folder or a local Minari dataset (id or path) to `replay`; returns its steps.

    The capacity grows to hold them all, which it can only before the buffer is allocated.
    """
    dataset = _open(os.fspath(source))
    require_same(dataset.spaces, describe(observation_space, action_space), source, dataset.env_id)
    if dataset.num_steps == 0:
        raise InputError(f"dataset {source} holds no steps; record a longer run")
    replay.capacity = max(replay.capacity, len(replay) + dataset.num_steps)
    for batch in dataset:
        replay.extend(batch)
    return dataset.num_steps


def _open(source: str) -> RecordedDataset | LocalMinariDataset:
    path = Path(source).expanduser()
    if (path / MANIFEST).is_file():
        return RecordedDataset(path)
    for folder in (path / "data", path):
        if (folder / METADATA).is_file():
            return LocalMinariDataset(folder)
    if not path.exists() and re.fullmatch(r"[-\w]+(/[-\w]+)*-v\d+", source):
        return LocalMinariDataset(source)
    problem = f"has no {MANIFEST} and no Minari data" if path.exists() else "does not exist"
    raise InputError(
        f"dataset {path} {problem}; name a folder written with record=DIR, "
        "or a local Minari dataset's id or folder"
    )
