"""Moves finished batches to the storing device."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from collectors.batches.arrays import Array
from collectors.batches.layout import Key
from collectors.batches.pools import Slot
from collectors.runtime.counters import Counters
from collectors.runtime.devices import canonical

_MAX_PINNED_SLOTS = 64


class Transfer:
    """For a GPU, slots are pinned where they lie, so a batch crosses once with no staging copy."""

    def __init__(self, device: torch.device, counters: Counters) -> None:
        self._device, self._counters = device, counters
        self._pinned: dict[Slot, int] = {}
        self._in_flight: dict[Key, Array] = {}  # holds the lease, so that the slot is not written meanwhile
        self._arrived: Any = torch.cuda.Event() if device.type == "cuda" else None

    def __call__(self, slot: Slot, arrays: dict[Key, Array]) -> dict[Key, Array]:
        source = canonical(next(iter(arrays.values())).device)
        if source == self._device:
            return arrays
        tensors = {key: torch.as_tensor(array) for key, array in arrays.items()}
        overlap = self._arrived is not None and source.type == "cpu"
        if overlap:
            self._arrived.synchronize()
            self._pin(slot)
        moved = {key: tensor.to(self._device, non_blocking=overlap) for key, tensor in tensors.items()}
        if overlap:
            self._arrived.record(torch.cuda.current_stream(self._device))
            self._in_flight = arrays
        self._counters.batch_bytes_copied += sum(tensor.nbytes for tensor in tensors.values())
        return moved

    def _pin(self, slot: Slot) -> None:
        if slot not in self._pinned and len(self._pinned) < _MAX_PINNED_SLOTS:
            memory = np.asarray(slot.memory)
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, 0))
            self._pinned[slot] = memory.ctypes.data

    def close(self) -> None:
        if self._pinned:
            self._arrived.synchronize()
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.popitem()[1])
        self._in_flight = {}
