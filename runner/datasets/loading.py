"""Finds what `dataset=` names, and fills a replay buffer from it."""

from __future__ import annotations

import os
import re
from pathlib import Path

import gymnasium as gym
import numpy as np

from collectors.batches.layout import MASK, TRAJ_IDS
from collectors.errors import InputError
from collectors.replay import ReplayBuffer
from runner.datasets.local_minari import METADATA, LocalMinariDataset
from runner.datasets.recorded import MANIFEST, RecordedDataset
from runner.datasets.spaces import describe, require_same

Dataset = RecordedDataset | LocalMinariDataset


def load_dataset(
    source: str | os.PathLike[str],
    replay: ReplayBuffer,
    observation_space: gym.Space,
    action_space: gym.Space,
) -> int:
    """Add a recorded folder or a local Minari dataset (id or path) to `replay`; returns its steps.

    The capacity grows to hold them all, which it can only before the buffer is allocated.
    """
    dataset = open_dataset(source, observation_space, action_space)
    fill(replay, dataset)
    return dataset.num_steps


def open_dataset(
    source: str | os.PathLike[str], observation_space: gym.Space, action_space: gym.Space
) -> Dataset:
    """Refuses one that is empty, or was made for other spaces."""
    dataset = _open(os.fspath(source))
    require_same(dataset.spaces, describe(observation_space, action_space), source, dataset.env_id)
    if dataset.num_steps == 0:
        raise InputError(f"dataset {source} holds no steps; record a longer run")
    return dataset


def fill(
    replay: ReplayBuffer, dataset: Dataset, held_out: ReplayBuffer | None = None, fraction: float = 0
) -> None:
    """That `fraction` of the episodes goes to `held_out`. They are evenly spaced, so always the same ones."""
    for buffer in filter(None, (replay, held_out)):
        buffer.capacity = max(buffer.capacity, len(buffer) + dataset.num_steps)
    places: dict[int, int] = {}
    for batch in dataset:
        if held_out:
            ids, index = np.unique(batch[TRAJ_IDS], return_inverse=True)
            place = np.array([places.setdefault(episode, len(places)) for episode in ids.tolist()])
            held = (np.round((place + 1) * fraction) > np.round(place * fraction))[index].reshape(1, -1)
            held_out.extend({**batch, MASK: held})
            batch = {**batch, MASK: ~held}
        replay.extend(batch)


def _open(source: str) -> Dataset:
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
