"""Random numbers for acting, drawn many steps at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict.nn import InteractionType
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor

BLOCK_STEPS = 128


def exploring() -> bool:
    return interaction_type() is not InteractionType.DETERMINISTIC


def gumbel(like: Tensor) -> Tensor:
    """Added to logits, this makes their argmax a draw from their softmax."""
    return -(-torch.rand_like(like).clamp(min=1e-20).log()).log()


def logistic(like: Tensor) -> Tensor:
    """Added to a logit, this makes its sign a draw from its sigmoid."""
    return torch.rand_like(like).logit()


class Noise:
    """Stands in for `draw(like)`. On the CPU, one step's small draw costs about as much as a whole block."""

    def __init__(self, draw: Callable[[Tensor], Tensor]) -> None:
        self.draw = draw
        self.blocks: dict[torch.Size, Iterator[Tensor]] = {}

    def __call__(self, like: Tensor) -> Tensor:
        # A compiled or captured graph has to hold the draw itself, or it would repeat one for ever.
        if torch.compiler.is_compiling() or not like.is_cpu:
            return self.draw(like)
        try:
            return next(self.blocks[like.shape])
        except (KeyError, StopIteration):
            self.blocks[like.shape] = iter(self.draw(like.new_empty(BLOCK_STEPS, *like.shape)))
            return next(self.blocks[like.shape])

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy starts empty, so that no two workers explore with the same numbers.
        return Noise, (self.draw,)
