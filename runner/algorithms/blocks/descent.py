"""One step of gradient descent on a loss: precision, compiling, clipping and the optimiser."""

from __future__ import annotations

from collections.abc import Callable, Iterable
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
        self.lr, self.lr_factor, self.max_grad_norm, self.epsilon = lr, 1.0, max_grad_norm, epsilon
        # RMSprop is Adam without momentum and with a shorter memory.
        self.betas = (0.9, 0.999) if optimizer == "adam" else (0.0, 0.99)
        self.fused = setup.device.type in ("cpu", "cuda")
        self.graphed = setup.compile == "reduce-overhead" and setup.device.type == "cuda"
        if setup.precision == "bfloat16":
            loss = torch.autocast(setup.device.type, torch.bfloat16)(loss)
        self.loss = loss if setup.compile == "off" else torch.compile(loss, mode=setup.compile, dynamic=False)

        self.register_buffer("steps", torch.zeros((), device=setup.device))
        self.means = [torch.zeros_like(parameter) for parameter in self.trained]
        self.squares = [torch.zeros_like(parameter) for parameter in self.trained]
        for index, (mean, square) in enumerate(zip(self.means, self.squares, strict=True)):
            self.register_buffer(f"mean{index}", mean)
            self.register_buffer(f"square{index}", square)

    def forward(self, *inputs: Any, skip: Tensor | None = None) -> Metrics:
        """`skip` is a float scalar, 1 to leave everything as it is: the device decides, not the host."""
        if self.graphed:
            torch.compiler.cudagraph_mark_step_begin()
        loss, metrics = self.loss(*inputs)
        gradients = torch.autograd.grad(loss, self.trained, materialize_grads=True)
        with torch.no_grad():
            self._step([gradient.contiguous() for gradient in gradients], skip)
        # A CUDA graph's next replay overwrites its outputs.
        return {name: x.detach().clone() if self.graphed else x.detach() for name, x in metrics.items()}

    def _step(self, gradients: list[Tensor], skip: Tensor | None) -> None:
        excess = None
        if self.max_grad_norm is not None:
            norm = torch.linalg.vector_norm(torch.cat([gradient.view(-1) for gradient in gradients]))
            excess = (norm / self.max_grad_norm).clamp_(min=1.0)
        self.steps.add_(1.0 if skip is None else 1.0 - skip)
        lr, (beta1, beta2) = self.lr * self.lr_factor, self.betas
        if self.fused:
            # The kernel behind Adam(fused=True), without the bookkeeping that costs more than it does.
            torch._fused_adam_(
                self.trained,
                gradients,
                self.means,
                self.squares,
                [],
                [self.steps] * len(gradients),
                lr=lr,
                beta1=beta1,
                beta2=beta2,
                weight_decay=0.0,
                eps=self.epsilon,
                amsgrad=False,
                maximize=False,
                grad_scale=excess,
                found_inf=skip,
            )
            return
        taken, steps = 1.0 if skip is None else 1.0 - skip, self.steps.clamp(min=1.0)
        step_size, square_bias = taken * lr / (1 - beta1**steps), 1 - beta2**steps
        states = zip(self.trained, gradients, self.means, self.squares, strict=True)
        for parameter, gradient, mean, square in states:
            gradient = gradient if excess is None else gradient / excess
            mean += taken * (1 - beta1) * (gradient - mean)
            square += taken * (1 - beta2) * (gradient.square() - square)
            parameter -= step_size * mean / ((square / square_bias).sqrt() + self.epsilon)
