"""One step of gradient descent on a loss: precision, compiling, clipping and the optimiser."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from runner.algorithms.interface import Setup

Metrics = dict[str, Tensor]
Loss = Callable[..., tuple[Tensor, Metrics]]

COMPILE_MODES = ("off", "default", "reduce-overhead")
PRECISIONS = ("float32", "bfloat16")
OPTIMIZERS = ("adam", "rmsprop")


class Descent(nn.Module):
    """Calling it with the arguments of `loss` takes one step, and returns the metrics of `loss`.

    Its buffers are the optimiser's state. Nothing in a step waits for the device.
    """

    steps: Tensor

    def __init__(
        self,
        loss: Loss,
        parameters: Iterable[Tensor],
        setup: Setup,
        lr: float,
        *,
        max_grad_norm: float | None = None,
        optimizer: str = "adam",
        epsilon: float = 1e-8,
    ) -> None:
        super().__init__()
        for name, allowed in (("compile", COMPILE_MODES), ("precision", PRECISIONS)):
            if getattr(setup, name) not in allowed:
                raise ValueError(f"{name}={getattr(setup, name)} is unknown; use one of {', '.join(allowed)}")
        self.trained = [parameter for parameter in parameters if parameter.requires_grad]
        self.lr, self.max_grad_norm, self.epsilon = lr, max_grad_norm, epsilon
        # RMSprop is Adam without momentum and with a shorter memory.
        self.betas = (0.9, 0.999) if optimizer == "adam" else (0.0, 0.99)
        self.fused = setup.device.type in ("cpu", "cuda") and setup.compile == "off"
        self.graphed = setup.compile == "reduce-overhead" and setup.device.type == "cuda"
        self.loss, self.device_type, self.autocast = loss, setup.device.type, setup.precision == "bfloat16"
        self.step = _step if setup.compile == "off" else _compiled_step(setup.compile)
        # Unless the kernel is fused, the rate is a tensor: a compiled step would be compiled for each number.
        self.rate, self.rate_factor = torch.full((), lr, device=setup.device), 1.0

        self.register_buffer("steps", torch.zeros((), device=setup.device))
        self.means = [torch.zeros_like(parameter) for parameter in self.trained]
        self.squares = [torch.zeros_like(parameter) for parameter in self.trained]
        for index, (mean, square) in enumerate(zip(self.means, self.squares, strict=True)):
            self.register_buffer(f"mean{index}", mean)
            self.register_buffer(f"square{index}", square)
        if self.graphed:
            for tensor in [self.rate, *self.buffers(), *self.trained]:
                torch._dynamo.mark_static_address(tensor)

    def scale_rate(self, factor: float) -> None:
        if factor != self.rate_factor:
            self.rate_factor = factor
            self.rate.fill_(self.lr * factor)

    def forward(self, *inputs: Any, skip: Tensor | None = None) -> Metrics:
        """`skip` is a float scalar, 1 to leave everything as it is: the device decides, not the host."""
        if not self.graphed:
            return self.step(self, inputs, skip)
        torch.compiler.cudagraph_mark_step_begin()
        # A CUDA graph's next replay overwrites its outputs.
        return {name: metric.clone() for name, metric in self.step(self, inputs, skip).items()}

    def _fused_adam(self, gradients: Sequence[Tensor], skip: Tensor | None) -> None:
        """The kernel behind `Adam(fused=True)`, without the bookkeeping that costs more than it does."""
        gradients, steps, excess = [gradient.contiguous() for gradient in gradients], self.steps, None
        if self.max_grad_norm is not None:
            flat = torch._utils._flatten_dense_tensors(gradients)
            excess = flat.dot(flat).sqrt_().clamp_(min=self.max_grad_norm).div_(self.max_grad_norm)
        steps.add_(1)
        if skip is not None:
            steps.sub_(skip)
        torch._fused_adam_(
            self.trained,
            gradients,
            self.means,
            self.squares,
            [],
            [steps] * len(gradients),
            lr=self.lr * self.rate_factor,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=0.0,
            eps=self.epsilon,
            amsgrad=False,
            maximize=False,
            grad_scale=excess,
            found_inf=skip,
        )

    @torch.no_grad()
    def _plain_adam(self, gradients: Sequence[Tensor], skip: Tensor | None) -> None:
        """The same step, for the compiler to fuse or for a device that lacks the kernel."""
        if self.max_grad_norm is not None:
            norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
            scale = self.max_grad_norm / norm.clamp(min=self.max_grad_norm)
            gradients = [gradient * scale for gradient in gradients]
        taken, (beta1, beta2) = 1 if skip is None else 1 - skip, self.betas
        steps = self.steps.add_(taken).clamp(min=1)
        # Stacked, or the compiler would work the powers out again for every weight.
        factors = torch.stack([taken * self.rate / (1 - beta1**steps), (1 - beta2**steps).rsqrt()])
        states = zip(self.trained, gradients, self.means, self.squares, strict=True)
        for parameter, gradient, mean, square in states:
            mean += taken * (1 - beta1) * (gradient - mean)
            square += taken * (1 - beta2) * (gradient.square() - square)
            parameter -= factors[0] * mean / (square.sqrt() * factors[1] + self.epsilon)


def _step(descent: Descent, inputs: Sequence[Any], skip: Tensor | None) -> Metrics:
    if descent.autocast:
        with torch.autocast(descent.device_type, torch.bfloat16):
            loss, metrics = descent.loss(*inputs)
    else:
        loss, metrics = descent.loss(*inputs)
    gradients = torch.autograd.grad(loss, descent.trained, materialize_grads=True)
    if descent.fused:
        descent._fused_adam(gradients, skip)
    else:
        descent._plain_adam(gradients, skip)
    return {name: metric.detach() for name, metric in metrics.items()}


def _compiled_step(mode: str) -> Callable[..., Metrics]:
    """The loss, its gradient and the optimiser as one graph."""
    # The compiler keeps only a few graphs for each code object, so each optimiser gets a copy of the code.
    compiled = torch.compile(FunctionType(_step.__code__.replace(), globals()), mode=mode, dynamic=False)
    return torch._dynamo.config.patch(trace_autograd_ops=True)(compiled)
