"""The matrix products of a perceptron."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import linear

ACTIVATIONS = {"relu": torch.relu_, "tanh": torch.tanh_}


def perceptron(x: Tensor, layers: list[Tensor], activation: str) -> Tensor:
    for index in range(0, len(layers), 2):
        weight, bias = layers[index], layers[index + 1]
        x = linear(x, weight, bias) if weight.dim() == 2 else x @ weight.mT + bias[:, None]
        if index + 2 < len(layers):
            x = ACTIVATIONS[activation](x)
    return x.float()
