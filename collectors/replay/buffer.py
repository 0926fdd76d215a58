"""The replay buffer, which checks arguments, and joins storage, sampler and archive."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from collectors.batches.layout import INFO, Key, as_key, nest
from collectors.errors import InputError, InputTypeError
from collectors.replay import archive
from collectors.replay.layout import FlatBatch, ReplayLayout, to_arrays, to_numpy
from collectors.replay.samplers import Prioritized, Uniform, WithoutReplacement
from collectors.replay.steps import split
from collectors.replay.storage import Storage
from collectors.runtime.checks import require, require_count, require_fraction, require_one_of
from collectors.runtime.shared_memory import require_memory

SAMPLERS = ("uniform", "without_replacement", "prioritized")
_SAVED_SETTINGS = (
    "capacity",
    "sampler",
    "alpha",
    "beta",
    "n_step",
    "gamma",
    "frame_stack",
    "clip_reward",
    "extra_keys",
)
MAX_N_STEP = 1_000_000
_SURELY_FITS = 10_000  # transitions in a sample
_EMPTY = "the replay buffer is empty; extend it first"


class ReplayBuffer:
    """The newest `capacity` transitions, with each observation stored once.

    Once it is allocated, pickling it for another process shares its memory. Any number of processes may
    write while one samples. With `folder`, it is memory-mapped on that folder's disk.
    """

    device: torch.device | None = None  # None is the host's shared memory

    def __init__(
        self,
        capacity: int,
        *,
        sampler: str = "uniform",
        alpha: float = 0.6,
        beta: float = 0.4,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        clip_reward: bool = False,
        extra_keys: Sequence[str | Key] = (),
        folder: str | os.PathLike[str] | None = None,
        seed: int | None = None,
    ) -> None:
        require_one_of("sampler", sampler, SAMPLERS)
        if isinstance(extra_keys, str):
            raise InputTypeError(f"extra_keys={extra_keys!r} must be a list of keys; use [{extra_keys!r}]")
        self._capacity = _count("capacity", capacity)
        self.sampler = sampler
        self.alpha = require_fraction("alpha", alpha)
        self.beta = beta
        self.n_step = require_count("n_step", _count("n_step", n_step), most=MAX_N_STEP)
        self.gamma = require_fraction("gamma", gamma)
        self.frame_stack = _count("frame_stack", frame_stack)
        self.clip_reward = bool(clip_reward)
        self.extra_keys = list(map(as_key, extra_keys))
        self.folder = None if folder is None else Path(folder).expanduser()
        self._rng = np.random.default_rng(seed)
        self._storage: Storage | None = None
        self._chooser: Uniform | None = None  # made by the process that samples

    @property
    def capacity(self) -> int:
        """May be changed until the buffer is allocated."""
        return self._capacity

    @capacity.setter
    def capacity(self, capacity: int) -> None:
        if self._storage is not None and capacity != self._capacity:
            raise InputError(
                f"the buffer is already allocated for {self._capacity:,} entries; "
                f"make a new one with capacity={capacity}"
            )
        self._capacity = _count("capacity", capacity)

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._beta = require_fraction("beta", beta)

    @property
    def stored_info(self) -> set[str]:
        """The entries of `info` that its steps have. After `restore`, they are the save's."""
        columns = self._storage.layout.columns if self._storage else ()
        return {key[len(INFO)] for key in columns if key[: len(INFO)] == INFO}

    def __len__(self) -> int:
        if self._storage is None:
            return 0
        with self._storage:
            oldest, head = self._storage.live()
        return head - oldest

    def bytes_to_come(self, steps: int) -> int:
        """How much more of the host's memory the buffer will hold after that many further steps."""
        if self._storage is None:
            return 0
        return min(steps, self._capacity - len(self)) * self._storage.entry_bytes

    def __bool__(self) -> bool:
        return True  # so that `if buffer:` does not mistake an empty one for none

    def __getstate__(self) -> dict[str, Any]:
        if self._storage is None:
            raise InputError("a replay buffer has no memory to share yet; call allocate(example) first")
        return {**self.__dict__, "_chooser": None}

    def allocate(self, example: TensorDictBase | FlatBatch, num_envs: int = 1) -> None:
        """Reserve room for batches like `example`, or check that the room already reserved suits them."""
        layout = ReplayLayout.of(to_arrays(example), self.frame_stack, self.extra_keys)
        self._storage_for(layout, _count("num_envs", num_envs), "the batch")

    def _storage_for(self, layout: ReplayLayout, num_envs: int, source: str) -> Storage:
        if self._storage is None:
            self._storage = Storage.allocate(layout, self._capacity, num_envs, self.folder)
        elif (layout, layout.inputs) != (self._storage.layout, self._storage.layout.inputs):  # in order
            raise InputError(
                f"{source} has {layout}, but the replay buffer holds {self._storage.layout}; use a new buffer"
            )
        return self._storage

    def extend(self, batch: TensorDictBase | FlatBatch, first_env: int = 0) -> None:
        """Add the unmasked steps of an `[envs, time]` batch, whose envs are numbered from `first_env`."""
        if first_env < 0:
            raise InputError(f"first_env={first_env} must be 0 or more")
        storage = self._storage
        arrays = to_arrays(batch, storage.layout.names if storage else None)
        layout = storage.layout if storage else ReplayLayout.of(arrays, self.frame_stack, self.extra_keys)
        steps = split(arrays, layout, self._capacity)
        if steps is not None:
            storage = storage or self._storage_for(layout, len(steps.stops), "the batch")
            with storage:
                storage.write(steps, first_env)

    def sample(self, batch_size: int | Sequence[int]) -> TensorDict:
        """A minibatch of n-step transitions or, given `(k, batch_size)`, k of them."""
        shape = self._sample_shape(batch_size)
        storage = self._storage
        if storage is None:
            raise InputError(_EMPTY)
        if (count := math.prod(shape)) > _SURELY_FITS:
            frame_bytes = sum(frame.nbytes for frame in storage.layout.frames)
            nbytes = count * (2 * frame_bytes + 24)
            require_memory(nbytes, f"a sample of {count:,}", "use a smaller batch_size")
        chooser = self._chooser or self._make_chooser()
        with storage:
            oldest, head = storage.live()
            if head == oldest:
                raise InputError(_EMPTY)
            positions = chooser.draw(shape, oldest, head)
            arrays = self._read(storage, positions)
            if isinstance(chooser, Prioritized):
                arrays["weight",] = chooser.weights(positions, self._beta)
        arrays["index",] = positions
        return nest(arrays, shape)

    def _read(self, storage: Storage, positions: np.ndarray) -> dict[Key, np.ndarray]:
        return storage.read(positions, self.n_step, self.gamma, self.clip_reward)

    @staticmethod
    def _sample_shape(batch_size: int | Sequence[int]) -> tuple[int, ...]:
        sizes = batch_size if isinstance(batch_size, (tuple, list)) and batch_size else (batch_size,)
        return tuple([_count("batch_size", size) for size in sizes])

    def _make_chooser(self) -> Uniform:
        if self.sampler == "prioritized":
            self._chooser = Prioritized(self._rng, self._capacity, self.alpha)
        else:
            self._chooser = (Uniform if self.sampler == "uniform" else WithoutReplacement)(self._rng)
        return self._chooser

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities, such as |TD error|, of a sample's "index". Overwritten entries are skipped."""
        if self._storage is None:
            raise InputError(_EMPTY)
        chooser = self._chooser or self._make_chooser()
        if not isinstance(chooser, Prioritized):
            raise InputError(f"sampler={self.sampler!r} has no priorities; use sampler='prioritized'")
        positions, priorities = _flat(index), _flat(priority).astype(np.float64)
        if len(priorities) == 1:
            priorities = priorities.repeat(len(positions))
        if len(priorities) != len(positions):
            raise InputError(f"got {len(priorities)} priorities for {len(positions)} indices; give one each")
        if not len(positions):
            return
        # Indexing by argmax is several times quicker than max() on a minibatch, and finds a NaN too.
        if not (priorities[priorities.argmin()] >= 0 and priorities[priorities.argmax()] < math.inf):
            bad = priorities[~(np.isfinite(priorities) & (priorities >= 0))][0]
            raise InputError(f"a priority must be finite and 0 or more, got {bad}; pass |TD error|")
        with self._storage:
            oldest, head = self._storage.live()
            if positions.dtype.kind != "i" or positions[positions.argmax()] >= head:
                raise InputError(f"index {positions.max()} was never sampled; pass a sample's 'index'")
            chooser.update(positions, priorities, oldest, head)

    def reset_max_priority(self) -> None:
        """New entries get the largest priority so far. This lowers it to the largest that one has now."""
        if isinstance(self._chooser, Prioritized):
            self._chooser.reset_largest()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the buffer as it is at one instant; writers wait meanwhile. A failure keeps the last save."""
        storage = self._storage
        with archive.writing(Path(folder).expanduser()) as file:
            if storage is not None:
                chooser = self._chooser or self._make_chooser()
                with storage:
                    archive.write_entries(file, storage, chooser.export(*storage.live()))
            archive.write_manifest(file, self._manifest(storage.layout if storage else None))

    def _manifest(self, layout: ReplayLayout | None) -> dict[str, Any]:
        return {
            "settings": {name: getattr(self, name) for name in _SAVED_SETTINGS},
            "layout": layout and layout.to_json(),
            "random_state": self._rng.bit_generator.state,
        }

    @contextmanager
    def refilling(self) -> Iterator[ReplayBuffer]:
        """A buffer that takes batches of any shape, and whose entries are this one's afterwards."""
        yield self

    @classmethod
    def load(cls, folder: str | os.PathLike[str], *, on_disk: bool = False) -> Self:
        """A new buffer with a save's settings and contents; `on_disk` maps it on the disk of the save."""
        saved = archive.Saved(Path(folder).expanduser())
        buffer = cls(**saved.manifest["settings"], folder=folder if on_disk else None)
        buffer._adopt(saved)
        return buffer

    def restore(self, folder: str | os.PathLike[str]) -> None:
        """Replace the contents with a save's, keeping these settings, and the newest entries that fit."""
        self._adopt(archive.Saved(Path(folder).expanduser()))

    def _adopt(self, saved: archive.Saved) -> None:
        saved.require_frame_stack(self.frame_stack)
        if saved.layout is not None:
            self._storage_for(saved.layout, 1, str(saved.path))
        if (storage := self._storage) is not None:
            with storage:
                saved.fill(storage)
                oldest, head = storage.live()
                self._make_chooser().adopt(saved.sampler, len(saved) - (head - oldest), oldest, head)
        self._rng.bit_generator.state = saved.manifest["random_state"]


def _count(name: str, value: Any) -> int:
    if type(value) is int and value > 0:  # the usual case, which every sample goes through
        return value
    if isinstance(value, float | np.floating):  # 1e6 is a fine capacity
        require(name, value, float(value).is_integer(), "a whole number")
        value = int(value)
    return require_count(name, value)


def _flat(values: Any) -> np.ndarray:
    return (to_numpy(values) if isinstance(values, torch.Tensor) else np.asarray(values)).ravel()
