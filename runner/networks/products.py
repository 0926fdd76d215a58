"""The forward and backward pass of a perceptron, or of an ensemble of them as batched products.

On the CPU a whole perceptron is one autograd node with a hand-written backward pass. That saves most of
autograd's bookkeeping, and allows the fastest kernel for each product, even one that has no derivative.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

ACTIVATIONS = {"relu": torch.relu_, "tanh": torch.tanh_}
_MINUS_ONE = torch.tensor(-1.0)
_TANH_BACKWARD, _RELU_BACKWARD = (
    torch.ops.aten.tanh_backward.default,
    torch.ops.aten.threshold_backward.default,
)

_CPU_FLAGS = Path("/proc/cpuinfo").read_text() if torch.backends.mkldnn.is_available() else ""
NATIVE_BFLOAT16 = "avx512_bf16" in _CPU_FLAGS
# In float32, oneDNN wins only where AVX-512 is full width and torch's default products leave it unused: on
# AMD's Zen 5, which this flag marks, it is up to twice as fast. On Zen 3 and 4 it is slower.
ONEDNN_DTYPES = {torch.bfloat16} if NATIVE_BFLOAT16 else set()
ONEDNN_DTYPES |= {torch.float32} if "avx512_vp2intersect" in _CPU_FLAGS else set()
# Below these sizes, the fixed cost of the faster means outweighs what it saves.
LARGE_PRODUCT, LARGE_TANH, BFLOAT16_PRODUCT = 2**21, 2**12, 2**23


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
    if not x.is_cpu:
        for weight, bias in zip(layers[:-2:2], layers[1:-2:2], strict=True):
            x = ACTIVATIONS[activation](_affine(x, weight, bias))
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            return _affine(x.float(), layers[-2], layers[-1])
    if torch.is_autocast_enabled("cpu"):
        if _is_large(x, layers, BFLOAT16_PRODUCT):
            layers = [*[layer.bfloat16() for layer in layers[:-2]], *layers[-2:]]
        with torch.autocast("cpu", enabled=False):
            return perceptron(x, layers, activation)
    if layers[0].dim() == 3 and layers[0].dtype in ONEDNN_DTYPES and _is_large(x, layers, LARGE_PRODUCT):
        # oneDNN has no batched product, and one member's activations stay in the cache.
        members = zip(*[layer.unbind() for layer in layers], strict=True)
        return torch.stack([perceptron(x, member, activation) for member in members])
    if torch.is_grad_enabled():
        return _Perceptron.apply(x, activation, *layers)
    return _forward(x, layers, activation)[0]


def _is_large(x: Tensor, layers: Sequence[Tensor], size: int) -> bool:
    return x.shape[0] * max([weight.shape[-1] * weight.shape[-2] for weight in layers[::2]]) >= size


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if weight.dim() == 2:
        return linear(x, weight, bias)
    return torch.baddbmm(bias.unsqueeze(1), x.expand(weight.shape[0], -1, -1), weight.mT)


def _suits_onednn(x: Tensor, outputs: int, activation: str) -> bool:
    return x.numel() * outputs >= LARGE_PRODUCT or (activation == "tanh" and len(x) * outputs >= LARGE_TANH)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    product = torch.ops.onecopy.linear.default if torch.compiler.is_compiling() else _onednn_linear
    return product(x, weight, bias, activation)


def _layer(x: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
    """`activation(x @ weight.T + bias)` by the fastest means."""
    if (
        x.dtype in ONEDNN_DTYPES
        and x.dim() == weight.dim() == 2
        and _suits_onednn(x, weight.shape[0], activation)
    ):
        return _onednn(x, weight, bias, activation)
    y = _affine(x, weight, bias)
    if activation == "tanh" and y.numel() >= LARGE_TANH and y.dtype is torch.float32:
        return torch.add(_MINUS_ONE, y.add_(y).sigmoid_(), alpha=2, out=y)  # in half the time of torch's tanh
    return y if activation == "none" else ACTIVATIONS[activation](y)


def _times(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` by the fastest means."""
    if left.shape[-1] == 1:
        return left * right
    if left.dim() == 3 or right.dim() == 3:
        return left @ right
    if left.dtype in ONEDNN_DTYPES and _suits_onednn(left, right.shape[1], "none"):
        return _onednn(left, right.mT, None, "none")
    return left.mm(right)


def _forward(x: Tensor, layers: Sequence[Tensor], activation: str) -> tuple[Tensor, list[Tensor]]:
    """The output, and each layer's input."""
    inputs, last = [], len(layers) - 2
    for index in range(0, len(layers), 2):
        weight = layers[index]
        if x.dtype is not weight.dtype:
            x = x.to(weight.dtype)
        inputs.append(x)
        x = _layer(x, weight, layers[index + 1], activation if index < last else "none")
    return x, inputs


def _differentiable_backward(
    x: Tensor, activation: str, layers: Sequence[Tensor], gradient: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Under `create_graph`, as for a gradient penalty, autograd itself must see every operation."""
    sources: list[Any] = [source.view_as(source) for source in (x, *layers)]  # x may depend on the layers
    y = sources[0]
    for index in range(1, len(sources), 2):
        y = _affine(y.to(sources[index].dtype), sources[index], sources[index + 1])
        y = ACTIVATIONS[activation](y) if index < len(layers) - 1 else y
    sources.insert(1, activation)
    found = iter(torch.autograd.grad(y, list(compress(sources, wanted)), gradient, create_graph=True))
    return tuple(next(found) if want else None for want in wanted)


class _Perceptron(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: str, *layers: Tensor) -> Tensor:
        output, inputs = _forward(x, layers, activation)
        ctx.save_for_backward(x, *layers, *inputs)
        ctx.activation = activation
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
        depth = len(saved) // 3
        layers, inputs = saved[1:-depth], saved[-depth:]
        if torch.is_grad_enabled():
            return _differentiable_backward(saved[0], ctx.activation, layers, gradient, wanted)
        gradient = gradient.contiguous()
        result: list[Tensor | None] = [None] * len(wanted)
        for layer in reversed(range(depth)):
            x, weight = inputs[layer], layers[2 * layer]
            if gradient.dtype is not weight.dtype:
                gradient = gradient.to(weight.dtype)
            # Products with few columns are slow, so the first layer's are worked out transposed.
            narrow = layer == 0 and x.shape[-1] < min(gradient.shape[-1], 64)
            if wanted[2 + 2 * layer]:
                result[2 + 2 * layer] = (x.mT @ gradient).mT if narrow else _times(gradient.mT, x)
            if wanted[3 + 2 * layer]:
                result[3 + 2 * layer] = gradient.sum(-2)
            if layer > 0 and ctx.activation == "tanh":
                gradient = _TANH_BACKWARD(_times(gradient, weight), x)
            elif layer > 0:
                gradient = _RELU_BACKWARD(_times(gradient, weight), x, 0)
            elif wanted[0]:
                gradient = (weight.mT @ gradient.mT).mT if narrow else _times(gradient, weight)
                result[0] = gradient if gradient.dim() == 2 else gradient.sum(0)
        return tuple(result)
