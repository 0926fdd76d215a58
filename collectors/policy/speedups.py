"""`compile_policy`, `cudagraph_policy`, and a user's own CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from collectors.batches.layout import Key
from collectors.graphs import Graphs
from collectors.policy.calling import Flat
from collectors.policy.tensors import weights_of

Function = Callable[[Flat], Flat]


def compiled(function: Function, settings: bool | Mapping[str, Any]) -> Function:
    """Weights are inputs of the compiled code, not constants, so it follows updates."""
    return torch.compile(function, **(dict(settings) if isinstance(settings, Mapping) else {}))


def graphed(function: Function, policy: Any, out_keys: list[Key], graphs: Graphs) -> Function:
    """Replays a graph of the function.

    A graph reads weights at fixed addresses, so it follows updates made in place. A snapshot moves them
    between a few places, and each place is a phase.
    """
    a_weight = next(iter(weights_of(policy).values()), torch.empty(0))

    def outputs(inputs: Flat) -> Flat:
        given = function(inputs)
        return {key: given.get(key) for key in out_keys}

    captured = graphs.capture(outputs)
    return lambda inputs: captured(inputs, phase=a_weight.data_ptr())


def padded(function: Function, rows: int) -> Function:
    """For a policy that takes one batch size only, as a `CudaGraphModule` does once it has been captured."""

    def call(inputs: Flat) -> Flat:
        count = len(next(iter(inputs.values())))
        if count == rows:
            return function(inputs)
        repeated = {key: x[torch.arange(rows, device=x.device) % count] for key, x in inputs.items()}
        return {key: value[:count] for key, value in function(repeated).items()}

    return call
