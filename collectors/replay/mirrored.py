"""Replay on the host with a copy of its frames on a GPU, so that no sample's observations are transferred."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from collectors.batches.arrays import torch_dtype
from collectors.batches.layout import Key
from collectors.replay.buffer import ReplayBuffer
from collectors.replay.storage import Storage, spans
from collectors.runtime.devices import DeviceLike, free_gpu_bytes, queued_to, resolve_device
from collectors.runtime.shared_memory import format_bytes

MOST_OF_FREE_MEMORY = 0.5  # the rest is left for the update, and for other runs
_MOST_PINNED_BYTES = 1 << 24  # torch never gives pinned memory back, so larger transfers use none


class MirroredReplay(ReplayBuffer):
    """It gives the samples that a `ReplayBuffer` would, with their observations on `gpu` while those fit.

    Writers, samplers and saves use the host's storage as ever. Before each sample, the frames that were
    written since the last one are sent. The host then picks the frames, and the GPU gathers them.
    """

    def __init__(self, capacity: int, *, gpu: DeviceLike, **options: Any) -> None:
        super().__init__(capacity, **options)
        self._gpu, self._fits = resolve_device(gpu), True
        self._mirrors: list[_Mirror] = []
        self._head = 0  # entries before this position have been sent

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_mirrors": [], "_head": 0}

    def _read(self, storage: Storage, positions: np.ndarray) -> dict[Key, np.ndarray]:
        if self._fits:
            try:
                self._catch_up(storage)
            except torch.OutOfMemoryError as error:
                self._fits, self._mirrors = False, []
                cause = str(error).partition("\n")[0]
                warnings.warn(f"replay's observations are sent with each sample, as {cause}", stacklevel=2)
        return storage.read(positions, self.n_step, self.gamma, self.clip_reward, self._mirrors)

    def _catch_up(self, storage: Storage) -> None:
        """A frame is written only with a new entry: in that entry's slot, or in the tail that it links to."""
        oldest, head = storage.live()
        if not self._mirrors or storage.nodes_in_use > len(self._mirrors[0].rows):
            self._allocate(storage)
        for span in spans(max(self._head, oldest), head, storage.capacity):
            links = storage.links[span]
            tails = links[links >= storage.capacity]
            for key, mirror in zip(storage.layout.observations, self._mirrors, strict=True):
                mirror.send(span, storage.tail_nodes(tails, key in storage.layout.stacked).ravel())
        self._head = head

    def _allocate(self, storage: Storage) -> None:
        """With spare tails, which are needed in step with the episodes. All entries are then sent anew."""
        self._mirrors, self._head = [], 0
        tails = storage.nodes_in_use - storage.capacity
        nodes = storage.capacity + max(2 * tails, storage.capacity // 16)
        nbytes = nodes * sum(frame.nbytes for frame in storage.layout.frames)
        if nbytes > MOST_OF_FREE_MEMORY * (free := free_gpu_bytes(self._gpu)):
            raise torch.OutOfMemoryError(
                f"they would take {format_bytes(nbytes)}, and {self._gpu} has only {format_bytes(free)} free"
            )
        self._mirrors = [_Mirror(frames, nodes, self._gpu) for frames in storage.frames]


class _Mirror:
    """One array of frames on the GPU. Its rows are bytes, since CUDA cannot index every type."""

    def __init__(self, frames: np.ndarray, nodes: int, gpu: torch.device) -> None:
        self._shape, self._dtype, self._gpu = frames.shape[1:], torch_dtype(frames.dtype), gpu
        self._on_host = frames.reshape(len(frames), -1).view(np.uint8)
        self.rows = torch.empty((nodes, self._on_host.shape[1]), dtype=torch.uint8, device=gpu)

    def send(self, slots: slice, tails: np.ndarray) -> None:
        self.rows[slots].copy_(_staged(self._on_host[slots]), non_blocking=True)
        if len(tails):
            arrived = _staged(self._on_host[tails]).to(self._gpu, non_blocking=True)
            self.rows.index_copy_(0, queued_to(self._gpu, torch.from_numpy(tails)), arrived)

    def take(self, nodes: np.ndarray, axis: int) -> Tensor:
        """As the array's own `take`."""
        rows = self.rows.index_select(axis, queued_to(self._gpu, torch.from_numpy(nodes.ravel())))
        return rows.view(self._dtype).reshape(nodes.shape + self._shape)


def _staged(rows: np.ndarray) -> Tensor:
    """Either way the storage has been read when the transfer returns, so that writers may then change it."""
    tensor = torch.from_numpy(rows)
    return tensor.pin_memory() if rows.nbytes <= _MOST_PINNED_BYTES else tensor
