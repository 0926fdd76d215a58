"""Reads a Minari dataset that is already on this machine. Nothing is downloaded."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from collectors.errors import InputError
from collectors.replay.layout import FlatBatch
from collectors.runtime.imports import import_extra
from runner.datasets.episodes import as_batch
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
        self._spaces = dataset.observation_space, dataset.action_space
        self.spaces = describe(*self._spaces)

    def __iter__(self) -> Iterator[FlatBatch]:
        try:
            for number, episode in enumerate(self._dataset.iterate_episodes()):
                if len(episode.rewards):
                    arrays = {name: getattr(episode, name) for name in ("observations", "actions", "rewards")}
                    yield as_batch(number, arrays | {"terminated": episode.terminations}, *self._spaces)
        except (KeyError, OSError, ValueError) as error:
            raise self._unreadable(error) from error

    def _unreadable(self, error: Exception) -> InputError:
        return InputError(
            f"the Minari dataset in {self._folder} cannot be read ({error}); fetch or make it again"
        )
