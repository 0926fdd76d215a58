"""Replay for an env whose tensors are on a device: a plain `[time, envs]` ring there."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from collectors.batches.arrays import torch_dtype
from collectors.batches.layout import (
    DONE,
    IS_INIT,
    MASK,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Key,
    as_key,
    nest,
    successor,
)
from collectors.errors import InputError
from collectors.replay import archive
from collectors.replay.buffer import ReplayBuffer
from collectors.replay.layout import ReplayLayout, missing, to_arrays
from collectors.replay.storage import Storage
from collectors.runtime.checks import require_count
from collectors.runtime.devices import DeviceLike, free_gpu_bytes, resolve_device
from collectors.runtime.shared_memory import format_bytes, require_memory

MAX_N_STEP = 32  # each step is a handful of launches for every sample
_LINK: Key = ("link",)  # how many entries ahead the env's next step lies, or 0
_PIECE_BYTES = 1 << 26


class DeviceReplay(ReplayBuffer):
    """The newest `capacity // num_envs` steps of each env. Neither writing nor sampling waits for the device.

    Samples are uniform, from torch's generator for the device. Its saves and a `ReplayBuffer`'s are alike.
    """

    device: torch.device

    def __init__(
        self,
        capacity: int,
        num_envs: int,
        device: DeviceLike,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        clip_reward: bool = False,
    ) -> None:
        super().__init__(capacity, n_step=n_step, gamma=gamma, clip_reward=clip_reward)
        self.num_envs, self.device = require_count("num_envs", num_envs), resolve_device(device)
        require_count("capacity", self.capacity, least=num_envs)
        require_count("n_step", self.n_step, most=MAX_N_STEP)
        self._layout: ReplayLayout | None = None
        self._ring: dict[Key, Tensor] = {}
        self._written = 0  # time steps, in all
        self._goes_on: Tensor | None = None  # the envs whose newest step ended no episode
        self._masked = False

    @property
    def _rows(self) -> int:
        return len(self._ring[_LINK])

    def __len__(self) -> int:
        """Steps that an env spent on a reset count here, though they are never sampled."""
        return min(self._written, self._rows) * self.num_envs if self._ring else 0

    def __getstate__(self) -> dict[str, Any]:
        raise InputError("a DeviceReplay cannot be shared with other processes; use a ReplayBuffer")

    def allocate(self, example: Any, num_envs: int | None = None) -> None:
        if num_envs not in (None, self.num_envs):
            raise InputError(f"the replay is for {self.num_envs} envs, not {num_envs}; use the same num_envs")
        self._reserve(ReplayLayout.of(to_arrays(example)))

    def _reserve(self, layout: ReplayLayout) -> None:
        if self._layout is not None:
            if layout != self._layout:
                raise InputError(f"the replay buffer holds {self._layout}, not {layout}; use a new buffer")
            return
        size = self.capacity // self.num_envs, self.num_envs
        nbytes = size[0] * size[1] * (sum(field.nbytes for _, field in layout.inputs) + 9)
        _require_room(nbytes, f"a replay buffer of {self.capacity:,} entries", self.device)
        kinds = {key: (shape, torch_dtype(dtype)) for key, (shape, dtype) in layout.inputs}
        kinds |= {_LINK: ((), torch.int64), MASK: ((), torch.bool)}
        self._layout = layout
        self._ring = {
            key: torch.empty(size + shape, dtype=dtype, device=self.device)
            for key, (shape, dtype) in kinds.items()
        }

    def extend(self, batch: Any, first_env: int = 0) -> None:
        """Add a collector's `[envs, time]` batch, which must hold every env and follow the last one."""
        leaves = batch.items(True, True) if isinstance(batch, TensorDictBase) else batch.items()
        steps = {as_key(key): torch.as_tensor(x).swapaxes(0, 1) for key, x in leaves}
        if self._layout is None:
            self._reserve(ReplayLayout.of({key: x[:1, :1].numpy(force=True) for key, x in steps.items()}))
        self._check(steps, first_env)
        goes_on, follows = ~(steps[TERMINATED] | steps[TRUNCATED])[..., 0], ~steps[IS_INIT][..., 0]
        if MASK in steps:
            self._masked, follows = True, follows & steps[MASK]
        if self._goes_on is not None:
            self._ring[_LINK][(self._written - 1) % self._rows] = (self._goes_on & follows[0]) * self.num_envs
        real = steps.setdefault(MASK, torch.ones_like(follows))
        linked = torch.cat([goes_on[:-1] & follows[1:], torch.zeros_like(follows[:1])])
        steps[_LINK], self._goes_on = (linked & real) * self.num_envs, goes_on[-1] & real[-1]
        self._write(steps)

    def _check(self, steps: Mapping[Key, Tensor], first_env: int) -> None:
        for key in (IS_INIT, *self._ring):
            if key not in (_LINK, MASK) and key not in steps:
                raise missing(key)
        for key, ring in self._ring.items():
            if key in steps and (first_env or steps[key].shape[1:] != ring.shape[1:]):
                raise InputError(
                    f"the batch has {'.'.join(key)} {list(steps[key].swapaxes(0, 1).shape)} from env "
                    f"{first_env}, but a DeviceReplay takes {list(ring.shape[2:])} for each of its "
                    f"{self.num_envs} envs at once"
                )

    def _write(self, steps: Mapping[Key, Tensor]) -> None:
        count = len(steps[_LINK])
        done = max(0, count - self._rows)
        while done < count:
            row = (self._written + done) % self._rows
            length = min(count - done, self._rows - row)
            for key, ring in self._ring.items():
                ring[row : row + length] = steps[key][done : done + length]
            done += length
        self._written += count

    def sample(self, batch_size: Any) -> TensorDict:
        """As a `ReplayBuffer`'s, but on the device, and with no "index"."""
        shape = self._sample_shape(batch_size)
        if not (self._layout and len(self)):
            raise InputError("the replay buffer is empty; extend it first")
        ring = {key: x.flatten(0, 1) for key, x in self._ring.items()}
        last = first = self._draw(ring[MASK], int(np.prod(shape)))

        def take(key: Key, entries: Tensor) -> Tensor:
            values = ring[key].index_select(0, entries)
            return values.clamp(-1, 1) if key == REWARD and self.clip_reward else values

        reward = take(REWARD, first)
        discount = torch.full_like(reward, self.gamma)
        for _ in range(self.n_step - 1):
            link = take(_LINK, last)
            last, goes_on = (last + link) % len(ring[_LINK]), link[:, None] > 0
            reward = torch.where(goes_on, reward + discount * take(REWARD, last), reward)
            discount = torch.where(goes_on, discount * self.gamma, discount)
        of_last = [TERMINATED, TRUNCATED, *map(successor, self._layout.observations)]
        out = {key: take(key, last) for key in of_last} | {REWARD: reward}
        out |= {key: take(key, first) for key, _ in self._layout.inputs if key not in out}
        out |= {DONE: out[TERMINATED] | out[TRUNCATED], ("discount",): discount * ~out[TERMINATED]}
        return nest({key: x.reshape(shape + x.shape[1:]) for key, x in out.items()}, shape)

    def _draw(self, real: Tensor, count: int) -> Tensor:
        if not self._masked:
            return torch.randint(len(self), (count,), device=self.device)
        so_far = real[: len(self)].cumsum(0)
        ranks = torch.randint(2**62, (count,), device=self.device) % so_far[-1:].clamp(min=1)
        return torch.searchsorted(so_far, ranks, right=True).clamp(max=len(self) - 1)

    def update_priority(self, index: Any, priority: Any) -> None:
        raise InputError("a DeviceReplay has no priorities; use a ReplayBuffer with sampler='prioritized'")

    def save(self, folder: str | os.PathLike[str]) -> None:
        """The host holds one column of the ring at a time."""
        with archive.writing(Path(folder).expanduser()) as file:
            if self._layout:
                real, link = self._oldest_first(MASK), self._oldest_first(_LINK)
                following = (real.cumsum() - 1)[np.arange(len(link)) + link]
                successors = np.where(link > 0, following, -1)[real]
                archive.write_columns(file, self._layout, successors, lambda k: self._oldest_first(k)[real])
            archive.write_manifest(file, self._manifest(self._layout))

    def _oldest_first(self, key: Key) -> np.ndarray:
        values = self._ring[key].flatten(0, 1)[: len(self)].numpy(force=True)
        return np.roll(values, -(self._written % self._rows) * self.num_envs, axis=0)

    def restore(self, folder: str | os.PathLike[str]) -> None:
        with self.refilling() as host:
            host.restore(folder)

    @contextmanager
    def refilling(self) -> Iterator[ReplayBuffer]:
        host = ReplayBuffer(self.capacity)
        yield host
        if host._storage is not None:
            self._reserve(host._storage.layout)
        self._written, self._goes_on = 0, None
        if host._storage is not None:
            self._take_over(host._storage)

    def _take_over(self, storage: Storage) -> None:
        """Its newest entries, in a multiple of `num_envs`. Each keeps its link, whichever env it is from."""
        oldest, head = storage.live()
        rows = np.arange(oldest + (head - oldest) % self.num_envs, head).reshape(-1, self.num_envs)
        row_bytes = self.num_envs * sum(field.nbytes for _, field in storage.layout.inputs)
        size = max(1, _PIECE_BYTES // row_bytes)
        for start in range(0, len(rows), size):
            slots = rows[start : start + size] % storage.capacity
            arrays, after = storage.read(slots, 1, 1.0, False), storage.links[slots]
            arrays[_LINK] = np.where(after < storage.capacity, (after - slots) % storage.capacity, 0)
            arrays[MASK] = np.ones(slots.shape, bool)
            self._write({key: torch.as_tensor(arrays[key]).to(self.device) for key in self._ring})


def _require_room(nbytes: int, what: str, device: torch.device) -> None:
    remedy = "lower its capacity"
    if device.type != "cuda":
        require_memory(nbytes, what, remedy)
        return
    if nbytes > (free := free_gpu_bytes(device)):
        raise InputError(
            f"{what} would take {format_bytes(nbytes)}, and {device} has {format_bytes(free)} free; "
            f"{remedy}, or keep it on the host (algo.replay.on_device=false)"
        )
