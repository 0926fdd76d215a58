"""A replay proves itself: from one snapshot of its tensors and random state, it must give eager results."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from collectors.capture.recorder import Recording, View
from collectors.capture.replay import Replay, Work
from collectors.runtime.devices import synchronize

ROUNDING = 1e-5


class Snapshot:
    """The values of all that some work reads or writes, and of its random generators."""

    def __init__(self, recording: Recording, device: torch.device, inputs_move: bool) -> None:
        """With `inputs_move`, another process may write to what the work only reads."""
        self._device, self._generators = device, [torch.default_generator, *recording.generators]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._random = [generator.get_state() for generator in self._generators]
        self._own: list[Tensor] = []
        self._foreign: list[Tensor] = []
        for view in _spans(recording):
            foreign = inputs_move and view.buffer not in recording.written
            (self._foreign if foreign else self._own).append(view.on(recording.inputs[view.buffer]))
        self._before, self._foreign_before = self._copies(self._own), self._copies(self._foreign)

    def _copies(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        synchronize(self._device)  # pinned memory is written by queued copies
        return [tensor.detach().clone() for tensor in tensors]

    def restore(self) -> None:
        synchronize(self._device)
        for tensor, before in zip(self._own, self._before, strict=True):
            if not _same_bytes(tensor, before):  # some may be read-only
                tensor.copy_(before)
        for generator, state in zip(self._generators, self._random, strict=True):
            generator.set_state(state)

    @property
    def was_disturbed(self) -> bool:
        return not all(map(_same_bytes, self._foreign, self._foreign_before))

    def prove(self, replay: Replay, work: Work, tolerance: float) -> tuple[Any, str | None]:
        """The work's outputs, and how the replay differs. The eager call is the one that counts."""
        replay.run()
        replayed = self._copies(tensors_of(replay.outputs))
        pairs = zip(self._own, self._before, strict=True)
        state = [before if _same_bytes(tensor, before) else tensor.clone() for tensor, before in pairs]
        self.restore()
        outputs = work()
        synchronize(self._device)
        for ours, eager, before in zip(state, self._own, self._before, strict=True):
            if not _agree(ours, eager, before, tolerance):
                return outputs, (
                    f"a replay leaves other values than an eager call in a tensor of {eager.numel()} "
                    f"{eager.dtype}, as when numpy or a kernel of your own writes to it"
                )
        for ours, eager in zip(replayed, tensors_of(outputs), strict=True):
            if not _agree(ours, eager.detach(), torch.zeros_like(ours), tolerance, ROUNDING):
                return outputs, (
                    "a replay gives other values than an eager call in a result of shape "
                    f"{list(eager.shape)}, as when numpy or a kernel of your own has a part in it"
                )
        return outputs, None


def _spans(recording: Recording) -> list[View]:
    """Flat views that cover all that the work uses of its inputs, and not their neighbours in a storage."""
    extents = defaultdict(list)
    for buffer, dtype, first, shape, stride in recording.input_views:
        if all(shape):
            length = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
            extents[buffer, dtype].append((first, first + length))
    spans = []
    for key, parts in extents.items():
        (start, end), *later = sorted(parts)
        for first, stop in later:
            if first >= end:
                spans.append(View(*key, start, (end - start,), (1,)))
                start = first
            end = max(end, stop)
        spans.append(View(*key, start, (end - start,), (1,)))
    return spans


def tensors_of(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def _same_bytes(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def _agree(ours: Tensor, eager: Tensor, before: Tensor, tolerance: float, floor: float = 0.0) -> bool:
    """Within a share of how far the eager call has moved the values, plus their rounding."""
    if (same := torch.equal(ours, eager)) or not eager.is_floating_point():
        return same
    if not torch.equal(ours.isfinite(), eager.isfinite()):
        return False
    ours, eager, before = (x.float().nan_to_num(0.0, 0.0, 0.0) for x in (ours, eager, before))
    allowed = tolerance * (eager - before).norm() + ROUNDING * eager.norm() + floor
    return bool((ours - eager).norm() <= allowed)
