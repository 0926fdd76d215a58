"""MLPs, alone or as an ensemble."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from collectors.runtime.shared_memory import require_memory
from runner.storage.migrations import upgrade_mlp

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
}
SHORT_NAME = re.compile(r"(weight|bias)(\d+)")


def in_float32(layer: Callable[..., Any], x: Tensor, *others: Any) -> Any:
    """Calls the layer outside the autocast of `precision=bfloat16`."""
    if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        return layer(x, *others)
    with torch.autocast(x.device.type, enabled=False):
        return layer(x.float(), *others)


class EnsembleLinear(nn.Module):
    """`members` linear layers as one batched multiplication, from `[members, batch, inputs]` or, if they all
    see the same, `[batch, inputs]`."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(members, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor, select: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`select` is applied to the weight and the bias, to choose members or to detach them."""
        weight, bias = (
            (self.weight, self.bias) if select is None else (select(self.weight), select(self.bias))
        )
        if x.dim() == 2:
            x = x.expand(weight.shape[0], -1, -1)
        return torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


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
        sizes = [inputs, *hidden, outputs]
        weights = (members or 1) * sum(fan_in * fan_out for fan_in, fan_out in pairwise(sizes))
        require_memory(4 * weights, f"the weights of an MLP of sizes {sizes}", "use a smaller algo.hidden")
        self.activation, self.linears = activation, nn.ModuleList()
        for index, (fan_in, fan_out) in enumerate(pairwise(sizes)):
            linear = (
                nn.Linear(fan_in, fan_out) if members is None else EnsembleLinear(members, fan_in, fan_out)
            )
            if output_gain is not None:
                nn.init.zeros_(linear.bias)
                for matrix in linear.weight.detach().view(-1, fan_out, fan_in):
                    nn.init.orthogonal_(matrix, output_gain if index == len(hidden) else math.sqrt(2))
            self.linears.append(linear)
        self.register_load_state_dict_pre_hook(upgrade_mlp)

    def forward(self, features: Tensor, *select: Callable[[Tensor], Tensor]) -> Tensor:
        *hidden, last = self.linears
        for linear in hidden:
            features = ACTIVATIONS[self.activation](linear(features, *select))
        return in_float32(last, features, *select)  # three digits are too few for a value

    def layers(self) -> list[Tensor]:
        """Weight, bias, weight, bias, ..."""
        return list(self.linears.parameters())

    # `weight0` is short for `linears[0].weight`, and so on.

    def __getattr__(self, name: str) -> Any:
        if name[-1].isdigit() and (short := SHORT_NAME.fullmatch(name)):
            return self.get_parameter(f"linears.{short[2]}.{short[1]}")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if short := SHORT_NAME.fullmatch(name):
            return setattr(self.linears[int(short[2])], short[1], value)
        super().__setattr__(name, value)
