"""Reads a Minari dataset that is already on this machine. Nothing is downloaded."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from collectors.batches.layout import ACTION, IS_INIT, OBSERVATION, REWARD, TERMINATED, TRUNCATED, Key
from collectors.envs.spaces import FlatSpace
from collectors.errors import InputError
from collectors.replay.layout import FlatBatch
from collectors.runtime.imports import import_extra
from runner.datasets.spaces import describe

METADATA = "metadata.json"


class LocalMinariDataset:
    def __init__(self, source: Path | str) -> None:
        """`source` is the folder that holds the metadata, or a dataset id."""
        minari = import_extra("minari", "minari")
        from minari.dataset.minari_storage import MinariStorage
        from minari.storage import get_dataset_path

        self._folder = folder = source if isinstance(source, Path) else get_dataset_path(source) / "data"
        if not (folder / METADATA).is_file():
            raise InputError(
                f"dataset {source} is no folder and no local Minari dataset (looked in {folder.parent}); "
                f"check the path, or fetch it with: minari download {source}"
            )
        try:
            # Without stored spaces, Minari would import and run whatever env the file names.
            if not {"observation_space", "action_space"} <= set(MinariStorage.read_raw_metadata(folder)):
                raise InputError("its metadata gives no spaces")
            self._dataset = dataset = minari.MinariDataset(folder)
            self.num_steps = int(dataset.total_steps)
        except (AssertionError, KeyError, OSError, ValueError) as error:
            raise self._unreadable(error) from error
        self.env_id = dataset.env_spec.id if dataset.env_spec else None
        self.spaces = describe(dataset.observation_space, dataset.action_space)

    def __iter__(self) -> Iterator[FlatBatch]:
        try:
            for episode in self._dataset.iterate_episodes():
                if len(episode.rewards):
                    yield self._to_batch(episode)
        except (KeyError, OSError, ValueError) as error:
            raise self._unreadable(error) from error

    def _to_batch(self, episode: Any) -> FlatBatch:
        """One episode as `[1, steps, ...]` arrays."""
        steps = len(episode.rewards)
        arrays: dict[Key, np.ndarray] = {
            REWARD: np.asarray(episode.rewards, np.float32).reshape(steps, 1),
            TERMINATED: np.asarray(episode.terminations, bool).reshape(steps, 1),
            TRUNCATED: np.asarray(episode.truncations, bool).reshape(steps, 1),
            IS_INIT: np.arange(steps)[:, None] == 0,
        }
        arrays |= _leaves(episode.actions, FlatSpace(self._dataset.action_space, ACTION), steps)
        flat = FlatSpace(self._dataset.observation_space, OBSERVATION)
        for key, observations in _leaves(episode.observations, flat, steps + 1).items():
            arrays[key], arrays["next", *key] = observations[:-1], observations[1:]
        return {key: array[None] for key, array in arrays.items()}

    def _unreadable(self, error: Exception) -> InputError:
        return InputError(
            f"the Minari dataset in {self._folder} cannot be read ({error}); fetch or make it again"
        )


def _leaves(values: Any, flat: FlatSpace, count: int) -> dict[Key, np.ndarray]:
    pairs = zip(flat.fields.items(), flat.split(values), strict=True)
    return {key: np.asarray(leaf, dtype).reshape(count, *shape) for (key, (shape, dtype)), leaf in pairs}
