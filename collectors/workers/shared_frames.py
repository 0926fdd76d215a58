"""Device memory in which workers that act on the learner's GPU leave their observations for it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from collectors.batches.frames import new_frames
from collectors.batches.layout import BatchLayout, Key
from collectors.runtime.devices import synchronize
from collectors.weights.sharing import FlatWeights


class SharedFrames:
    """A `FrameMemory` that pickling shares, by the same means as a snapshot of weights."""

    def __init__(self, layout: BatchLayout, keys: Sequence[Key], slots: int, device: torch.device) -> None:
        like = new_frames(layout, keys, torch.device("meta"))
        self._keys = list(like)
        stacked = {repr(key): tensor.expand(slots, *tensor.shape) for key, tensor in like.items()}
        self._memory = FlatWeights(stacked, device, for_workers=True)
        synchronize(device)  # or its zeros might land on a worker's first frames

    def __call__(self, slot: int) -> dict[Key, Tensor]:
        return {key: self._memory.weights[repr(key)][slot] for key in self._keys}
