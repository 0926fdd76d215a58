"""The forward and backward pass of a perceptron, or of an ensemble of them as batched products.

On the CPU, oneDNN's products beat torch's default ones once they are large, and its tanh does much sooner.
Autograd cannot differentiate them, so there a whole perceptron is one node with a hand-written backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

ACTIVATIONS = {"relu": torch.relu_, "tanh": torch.tanh_}

ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
# Below these sizes, the fixed cost of calling oneDNN outweighs what it saves.
LARGE_PRODUCT, LARGE_TANH = 2**21, 2**12
BFLOAT16_PRODUCT = 2**23  # and below this one, converting does


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], "")


# The compiler accepts oneDNN's operator only with constant weights, so it gets it under another name.
_OPERATORS = torch.library.Library("onecopy", "DEF")
_OPERATORS.define("linear(Tensor x, Tensor weight, Tensor? bias, str activation) -> Tensor")
_OPERATORS.impl("linear", _onednn_linear, "CPU")
_OPERATORS.impl("linear", lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]), "Meta")


def perceptron(x: Tensor, layers: Sequence[Tensor], activation: str) -> Tensor:
    """Apply `layers` (weight, bias, weight, ...) to `[batch, inputs]`.

    Under autocast the last layer stays in float32: three digits are too few for a value or a logit.
    """
    if not (ONEDNN and x.is_cpu):
        for weight, bias in zip(layers[:-2:2], layers[1:-2:2], strict=True):
            x = ACTIVATIONS[activation](_affine(x, weight, bias))
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            return _affine(x.float(), layers[-2], layers[-1])
    if torch.is_autocast_enabled("cpu"):
        if _is_large(x, layers, BFLOAT16_PRODUCT):
            layers = [*[layer.bfloat16() for layer in layers[:-2]], *layers[-2:]]
        with torch.autocast("cpu", enabled=False):
            return perceptron(x, layers, activation)
    if layers[0].dim() == 3 and _is_large(x, layers, LARGE_PRODUCT):
        # oneDNN has no batched product, and one member's activations stay in the cache.
        members = zip(*[layer.unbind() for layer in layers], strict=True)
        return torch.stack([perceptron(x, member, activation) for member in members])
    if torch.is_grad_enabled():
        return _Perceptron.apply(x, activation, *layers)
    return _forward(x, layers, activation)[0]


def _is_large(x: Tensor, layers: Sequence[Tensor], size: int) -> bool:
    return x.shape[0] * max([weight.shape[-1] * weight.shape[-2] for weight in layers[::2]]) >= size


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dim() == 2:
        return linear(x, weight, bias)
    x = x.expand(weight.shape[0], -1, -1)
    return torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    """`activation(x @ weight.T + bias)` by the fastest means."""
    shape = weight.shape
    if len(shape) == 2:
        outputs = x.shape[0] * shape[0]
        if outputs * shape[1] >= LARGE_PRODUCT or (activation == "tanh" and outputs >= LARGE_TANH):
            product = torch.ops.onecopy.linear.default if torch.compiler.is_compiling() else _onednn_linear
            return product(x, weight, bias, activation)
    y = _affine(x, weight, bias)
    return y if activation == "none" else ACTIVATIONS[activation](y)


def _forward(x: Tensor, layers: Sequence[Tensor], activation: str) -> tuple[Tensor, list[Tensor]]:
    """The output, and each layer's input."""
    inputs, last = [], len(layers) - 2
    for index in range(0, len(layers), 2):
        weight = layers[index]
        if x.dtype != weight.dtype:
            x = x.to(weight.dtype)
        inputs.append(x)
        x = _product(x, weight, layers[index + 1], activation if index < last else "none")
    return x, inputs


class _Perceptron(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: str, *layers: Tensor) -> Tensor:
        output, inputs = _forward(x, layers, activation)
        ctx.save_for_backward(*inputs, *layers[::2])
        ctx.activation = activation
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
        depth, gradient = len(saved) // 2, gradient.contiguous()
        result: list[Tensor | None] = [None] * len(wanted)
        for layer in reversed(range(depth)):
            x, weight = saved[layer], saved[depth + layer]
            if gradient.dtype != weight.dtype:
                gradient = gradient.to(weight.dtype)
            # Products with few columns are slow, so the first layer's are worked out transposed.
            narrow = layer == 0 and x.shape[-1] < min(gradient.shape[-1], 64)
            if wanted[2 + 2 * layer]:
                result[2 + 2 * layer] = (x.mT @ gradient).mT if narrow else _product(gradient.mT, x.mT)
            if wanted[3 + 2 * layer]:
                result[3 + 2 * layer] = gradient.sum(-2)
            if layer > 0 and ctx.activation == "tanh":
                gradient = torch.ops.aten.tanh_backward.default(_product(gradient, weight.mT), x)
            elif layer > 0:
                gradient = torch.ops.aten.threshold_backward.default(_product(gradient, weight.mT), x, 0)
            elif wanted[0]:
                gradient = (weight.mT @ gradient.mT).mT if narrow else _product(gradient, weight.mT)
                result[0] = gradient if gradient.dim() == 2 else gradient.sum(0)
        return tuple(result)
