"""`compile_policy` and `cudagraph_policy`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict.nn import CudaGraphModule

from collectors.batches.layout import Key
from collectors.policy.calling import Flat
from collectors.policy.tensors import weights_of

Function = Callable[[Flat], Flat]


def compiled(function: Function, settings: bool | Mapping[str, Any]) -> Function:
    """Weights are inputs of the compiled code, not constants, so it follows updates."""
    return torch.compile(function, **(dict(settings) if isinstance(settings, Mapping) else {}))


class Graphed:
    """Replays a CUDA graph of the function.

    A graph reads weights at fixed addresses, so it follows updates made in place. A snapshot moves them
    between a few places, and `central` serves groups of several sizes: each case gets a graph of its own.
    """

    def __init__(self, function: Function, policy: Any, out_keys: list[Key], device: torch.device) -> None:
        self._function, self._out_keys, self._device = function, out_keys, device
        self._a_weight = next(iter(weights_of(policy).values()), torch.empty(0))
        self._graphs: dict[tuple[int, int], Any] = {}

    def __call__(self, inputs: Flat) -> Flat:
        case = self._a_weight.data_ptr(), len(next(iter(inputs.values())))
        if case not in self._graphs:
            in_keys = list(inputs)

            def on_tensors(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
                outputs = self._function(dict(zip(in_keys, tensors, strict=True)))
                return tuple(outputs[key] for key in self._out_keys)

            self._graphs[case] = CudaGraphModule(on_tensors, device=self._device)
        return dict(zip(self._out_keys, self._graphs[case](*inputs.values()), strict=True))
