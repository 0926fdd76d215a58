"""Multi-layer perceptrons, alone or as an ensemble."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from runner.networks.products import perceptron


class MLP(nn.Module):
    """`[batch, inputs]` to `[batch, outputs]`, or with `members` to `[members, batch, outputs]`.

    With `output_gain`, weights start orthogonal, as policy gradients prefer; otherwise as in `nn.Linear`.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        activation: str,
        *,
        members: int | None = None,
        output_gain: float | None = None,
    ) -> None:
        super().__init__()
        self.activation = activation
        stack = () if members is None else (members,)
        for index, (fan_in, fan_out) in enumerate(pairwise([inputs, *hidden, outputs])):
            weight, bias = torch.empty(*stack, fan_out, fan_in), torch.zeros(*stack, fan_out)
            if output_gain is None:
                weight.uniform_(-(fan_in**-0.5), fan_in**-0.5)
                bias.uniform_(-(fan_in**-0.5), fan_in**-0.5)
            else:
                for matrix in weight.view(-1, fan_out, fan_in):
                    nn.init.orthogonal_(matrix, output_gain if index == len(hidden) else math.sqrt(2))
            self.register_parameter(f"weight{index}", nn.Parameter(weight))
            self.register_parameter(f"bias{index}", nn.Parameter(bias))

    def layers(self) -> list[Tensor]:
        """Weight, bias, weight, bias, ..."""
        return list(self._parameters.values())  # type: ignore[arg-type]

    def forward(self, features: Tensor) -> Tensor:
        return perceptron(features, self.layers(), self.activation)
