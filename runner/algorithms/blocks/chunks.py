"""A CPU takes a huge minibatch in chunks, whose activations stay in its cache. The gradient is the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.algorithms.blocks.descent import Descent, Metrics, compute_loss
from runner.networks.nested import split_rows

CHUNK_ROWS = 4096


def in_chunks(function: Callable[..., Tensor], rows: int, *inputs: Any) -> Tensor:
    """For a function that takes each of the inputs' rows by itself."""
    if rows < 2 * CHUNK_ROWS:
        return function(*inputs)
    chunks = zip(*(split_rows(nest, rows // CHUNK_ROWS) for nest in inputs), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks])


class ChunkedDescent(Descent):
    """For a loss whose metrics and value are means over the rows of its first argument."""

    def _fill_grad(self, inputs: Sequence[Any]) -> Metrics:
        batch, *rest = inputs
        if (rows := len(batch.weight)) < 2 * CHUNK_ROWS:
            return super()._fill_grad(inputs)
        means: Metrics = {}
        for chunk in split_rows(batch, rows // CHUNK_ROWS):
            loss, metrics = compute_loss(self, [chunk, *rest])
            share = len(chunk.weight) / rows
            self.backward(self, share * loss)
            means = {name: means.get(name, 0) + share * mean.detach() for name, mean in metrics.items()}
        return means
