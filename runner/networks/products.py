"""The forward and backward pass of a perceptron, or of an ensemble of them as batched products.

On the CPU, oneDNN's products beat torch's default ones once they are large, and its tanh does much sooner.
Autograd cannot differentiate them, so there a whole perceptron is one node with a hand-written backward pass.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

ACTIVATIONS = {"relu": torch.relu_, "tanh": torch.tanh_}

ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
# Below these sizes, the fixed cost of calling oneDNN outweighs what it saves.
LARGE_PRODUCT, LARGE_TANH = 2**21, 2**12


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], "")


# The compiler accepts oneDNN's operator only with constant weights, so it gets it under another name.
_OPERATORS = torch.library.Library("onecopy", "DEF")
_OPERATORS.define("linear(Tensor x, Tensor weight, Tensor? bias, str activation) -> Tensor")
_OPERATORS.impl("linear", _onednn_linear, "CPU")
_OPERATORS.impl("linear", lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]), "Meta")


def perceptron(x: Tensor, layers: list[Tensor], activation: str) -> Tensor:
    """Apply `layers` (weight, bias, weight, ...) to `[batch, inputs]`. The result is always float32."""
    if not (ONEDNN and x.is_cpu):
        for weight, bias in zip(layers[:-2:2], layers[1:-2:2], strict=True):
            x = ACTIVATIONS[activation](_affine(x, weight, bias))
        # Three digits are too few for a value or a logit.
        with torch.autocast("cuda", enabled=False):
            return _affine(x.float(), layers[-2], layers[-1])
    if torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return _Perceptron.apply(x.float(), activation, True, *layers)
    if torch.is_grad_enabled():
        return _Perceptron.apply(x, activation, False, *layers)
    return _layer_outputs(x, layers, activation, False)[-1]


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dim() == 2:
        return linear(x, weight, bias)
    x = x.expand(weight.shape[0], -1, -1)
    return torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, bfloat16: bool) -> Tensor:
    """`activation(x @ weight.T + bias)` by the fastest means. `bfloat16` applies to large products only."""
    shape = weight.shape
    outputs = x.shape[-2] * shape[-2]
    large = outputs * shape[-1] >= LARGE_PRODUCT
    if not large and (activation != "tanh" or outputs < LARGE_TANH):
        y = _affine(x, weight, bias)
        return y if activation == "none" else ACTIVATIONS[activation](y)
    if bfloat16 and large:
        x, weight, bias = x.bfloat16(), weight.bfloat16(), None if bias is None else bias.bfloat16()
    product = torch.ops.onecopy.linear.default if torch.compiler.is_compiling() else _onednn_linear
    if len(shape) == 2:
        return product(x, weight, bias, activation).float()
    biases = [None] * shape[0] if bias is None else bias.unbind()
    members = zip(x.expand(shape[0], -1, -1).unbind(), weight.unbind(), biases, strict=True)
    return torch.stack([product(*member, activation) for member in members]).float()


def _layer_outputs(x: Tensor, layers: Any, activation: str, bfloat16: bool) -> list[Tensor]:
    """`x`, then what each layer makes of it."""
    outputs, last = [x], len(layers) - 2
    for index in range(0, len(layers), 2):
        x = _product(x, layers[index], layers[index + 1], activation if index < last else "none", bfloat16)
        outputs.append(x)
    return outputs


class _Perceptron(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: str, bfloat16: bool, *layers: Tensor) -> Tensor:
        *inputs, output = _layer_outputs(x, layers, activation, bfloat16)
        ctx.save_for_backward(*inputs, *layers[::2])
        ctx.activation, ctx.bfloat16 = activation, bfloat16
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
        depth, gradient = len(saved) // 2, gradient.contiguous()
        result: list[Tensor | None] = [None] * len(wanted)
        for layer in reversed(range(depth)):
            x, weight = saved[layer], saved[depth + layer]
            if wanted[3 + 2 * layer]:
                result[3 + 2 * layer] = _weight_gradient(gradient, x, ctx.bfloat16)
            if wanted[4 + 2 * layer]:
                result[4 + 2 * layer] = gradient.sum(-2)
            if layer == 0 and not wanted[0]:
                break
            gradient = _product(gradient, weight.mT, None, "none", ctx.bfloat16)
            if layer == 0:
                result[0] = gradient if gradient.dim() == 2 else gradient.sum(0)
            elif ctx.activation == "tanh":
                gradient = torch.ops.aten.tanh_backward.default(gradient, x)
            else:
                gradient = torch.ops.aten.threshold_backward.default(gradient, x, 0)
        return tuple(result)


def _weight_gradient(gradient: Tensor, x: Tensor, bfloat16: bool) -> Tensor:
    # Products with few columns are slow, so a first layer's is worked out transposed.
    if x.shape[-1] < min(gradient.shape[-1], 64):
        return (x.mT @ gradient).mT
    return _product(gradient.mT, x.mT, None, "none", bfloat16)
