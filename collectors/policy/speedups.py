"""`compile_policy`, `cudagraph_policy`, and a user's own CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from collectors.batches.layout import Key
from collectors.policy.calling import Flat
from collectors.policy.tensors import weights_of

Function = Callable[[Flat], Flat]


def compiled(function: Function, settings: bool | Mapping[str, Any]) -> Function:
    """Weights are inputs of the compiled code, not constants, so it follows updates."""
    return torch.compile(function, **(dict(settings) if isinstance(settings, Mapping) else {}))


def selecting(function: Function, out_keys: list[Key]) -> Function:
    """A graph keeps what its work returns, so that should be no more than is recorded."""

    def call(inputs: Flat) -> Flat:
        given = function(inputs)
        return {key: given.get(key) for key in out_keys}

    return call


def modules_of(policy: Any) -> dict[str, torch.nn.Module]:
    return dict(policy.named_modules(prefix="policy")) if isinstance(policy, torch.nn.Module) else {}


def phase_of(policy: Any) -> Hashable:
    """A graph reads weights at fixed addresses, so it follows updates made in place.

    A snapshot moves them between a few places, and each place needs a graph. So does `eval()`.
    """
    places = tuple(weight.data_ptr() for weight in weights_of(policy).values())
    return places, tuple(module.training for module in modules_of(policy).values())


def padded(function: Function, rows: int) -> Function:
    """For a policy that takes one batch size only, as a `CudaGraphModule` does once it has been captured."""

    def call(inputs: Flat) -> Flat:
        count = len(next(iter(inputs.values())))
        if count == rows:
            return function(inputs)
        repeated = {key: x[torch.arange(rows, device=x.device) % count] for key, x in inputs.items()}
        return {key: value[:count] for key, value in function(repeated).items()}

    return call
