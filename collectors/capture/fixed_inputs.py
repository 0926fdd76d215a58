"""A graph reads its inputs at fixed addresses, so each call's are copied there."""

from collections import defaultdict
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.utils._pytree import tree_map_only

_COPIED_SINGLY = (torch.uint16, torch.uint32, torch.uint64)  # CUDA cannot copy a list of these at once


def signature_of(nest: Any, tensors: list[Tensor]) -> Any:
    """All about a nest but its tensors' values. The tensors are added to the list.

    Torch's own flattening would take as long as a small compiled step.
    """
    if isinstance(nest, Tensor):
        tensors.append(nest)
        return nest.shape, nest.dtype, nest.requires_grad
    if nest is None or isinstance(nest, int | float | str):
        return nest
    if isinstance(nest, tuple | list):
        return type(nest), *[signature_of(item, tensors) for item in nest]
    if isinstance(nest, dict | TensorDictBase):
        return type(nest), *[(name, signature_of(item, tensors)) for name, item in nest.items()]
    return object()  # nothing says when it is the same, so no graph is ever replayed for it


def copied(nest: Any) -> Any:
    """For tuples, lists and dicts of a graph's outputs, which its next replay overwrites."""
    if isinstance(nest, Tensor | TensorDictBase):
        return nest.clone()
    if isinstance(nest, dict):
        return {name: copied(item) for name, item in nest.items()}
    if isinstance(nest, tuple | list):
        return getattr(nest, "_make", type(nest))(map(copied, nest))  # a named tuple has `_make`
    return nest


class FixedInputs:
    def __init__(self, inputs: Any, device: torch.device) -> None:
        self._nest, tensors = tree_map_only(Tensor, Tensor.clone, inputs), list[Tensor]()
        signature_of(self._nest, tensors)
        self.cursor = torch.zeros(1, dtype=torch.int64, device=device)  # the part that `on_parts` has reached
        self._by_dtype: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for index, tensor in enumerate(tensors):
            self._by_dtype[tensor.dtype][index] = tensor

    def write(self, tensors: list[Tensor]) -> None:
        """One launch for each dtype, where `copy_` would take one for each of a batch's dozen entries."""
        for dtype, targets in self._by_dtype.items():
            if dtype in _COPIED_SINGLY:
                for index, target in targets.items():
                    target.copy_(tensors[index])
            else:
                torch._foreach_copy_(list(targets.values()), [tensors[index] for index in targets])

    def nest(self) -> Any:
        """In new containers each time, since the work may add to them."""
        return tree_map_only(Tensor, lambda tensor: tensor, self._nest)
