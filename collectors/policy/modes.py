"""Puts layers in evaluation mode for a while, and gives each its own mode back afterwards."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import jit, nn


@contextmanager
def evaluation_mode(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Unlike `eval()` followed by `train()`, this leaves alone a layer that was in evaluation mode."""
    training = [layer for layer in layers if layer.training]
    try:
        _set_mode(training, False)
        yield
    finally:
        _set_mode(training, True)


def _set_mode(layers: list[nn.Module], training: bool) -> None:
    for layer in layers:
        if isinstance(layer, jit.ScriptModule) or torch.compiler.is_compiling():
            layer.training = training
        else:  # A module's own `__setattr__` takes ten times as long, and this runs for every batch.
            object.__setattr__(layer, "training", training)
