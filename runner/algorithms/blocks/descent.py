"""One step of gradient descent on a loss: precision, compiling, clipping and Adam."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from collectors.runtime.checks import require_one_of
from runner.algorithms.interface import Setup
from runner.learners import current_learners

Metrics = dict[str, Tensor]
Loss = Callable[..., tuple[Tensor, Metrics]]

COMPILE_MODES = ("off", "default", "reduce-overhead")
PRECISIONS = ("float32", "tf32", "bfloat16")
OPTIMIZERS = ("adam", "rmsprop")


class Descent(nn.Module):
    """Calling it with the arguments of `loss` takes one step, and returns the metrics of `loss`.

    Its buffers are the optimiser's state. Nothing in a step waits for the device, so a graph can hold it.
    With `norm_metric`, the gradient's norm before clipping is among the metrics, under that name.
    The gradient and the scalar metrics are means over all learners, so a branch on a metric is safe.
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
        norm_metric: str | None = None,
    ) -> None:
        super().__init__()
        require_one_of("compile", setup.compile, COMPILE_MODES)
        require_one_of("precision", setup.precision, PRECISIONS)
        self.loss, self._lr, self.max_grad_norm, self.epsilon = loss, lr, max_grad_norm, epsilon
        # RMSprop is Adam without momentum and with a shorter memory.
        self.betas = (0.9, 0.999) if optimizer == "adam" else (0.0, 0.99)
        self.norm_metric = norm_metric
        self.rate_factor: Any = 1.0
        self.rate = torch.full((), lr, device=setup.device)
        self.device_type, self.autocast = setup.device.type, setup.precision == "bfloat16"
        self._tf32 = setup.precision == "tf32" and self.device_type == "cuda"
        self._compiled_gradients = None if setup.compile == "off" else _compiled(_gradients)
        self._on_compile_failure: Callable[[Exception], None] | None = None
        self._has_stepped = False
        # An algorithm sets these two, to look after the parameters that a subclass has added.
        self.backward: Callable[[Descent, Tensor], None] = _backward
        self.unowned: list[Tensor] = []

        self.trained = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
        self.means = [self._zeros(f"mean{index}", like) for index, like in enumerate(self.trained)]
        self.squares = [self._zeros(f"square{index}", like) for index, like in enumerate(self.trained)]
        self._zeros("steps", self.rate)
        # Adam wants a count for each parameter. These are filled from `steps`.
        self._copies_of_steps = torch.zeros(len(self.trained), device=setup.device)
        self._counts = [self._copies_of_steps[index] for index in range(len(self.trained))]

    def _zeros(self, name: str, like: Tensor) -> Tensor:
        self.register_buffer(name, torch.zeros_like(like))
        return self.get_buffer(name)

    def add(self, parameter: Tensor, name: str) -> None:
        """Train one more parameter from now on. Its state is saved under `name`."""
        self.trained.append(parameter)
        self.means.append(self._zeros(f"mean{name}", parameter))
        self.squares.append(self._zeros(f"square{name}", parameter))
        self._counts.append(self._zeros(f"steps{name}", self.steps))

    def compile_loss(self, on_failure: Callable[[Exception], None]) -> None:
        """If only the compiled loss raises, the step is taken eagerly, and `on_failure` gets the error."""
        self._compiled_gradients, self._on_compile_failure = _compiled(_gradients), on_failure

    def run_eagerly(self) -> None:
        self._compiled_gradients = None

    @property
    def lr(self) -> float:
        return self._lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self._lr = lr
        self.rate.fill_(lr * self.rate_factor)

    def scale_rate(self, factor: float | Tensor) -> None:
        """Set the learning rate to `lr` times `factor`."""
        if isinstance(factor, Tensor) or factor != self.rate_factor:
            self.rate_factor = factor
            self.rate.fill_(self.lr * factor)

    def forward(self, *inputs: Any, skip: Tensor | None = None) -> Metrics:
        """`skip` is a float scalar, 1 to leave everything as it is: the device decides, not the host."""
        self._zero_grad()
        with _tensor_cores() if self._tf32 else nullcontext():
            metrics = self._fill_grad(inputs)
        metrics = {name: metric.detach() for name, metric in metrics.items()}
        metrics = current_learners().average_step(self, self.trained, metrics)
        with torch.no_grad():
            norm = self._step(skip)
        self._zero_grad()  # a subclass's own optimiser may share these parameters
        return metrics if self.norm_metric is None or norm is None else {**metrics, self.norm_metric: norm}

    def _fill_grad(self, inputs: Sequence[Any]) -> Metrics:
        """The first step is never compiled, nor one that reaches a parameter which has no optimiser yet."""
        if not (self._compiled_gradients and self._has_stepped):
            return self._fill_grad_eagerly(inputs)
        try:
            gradients, metrics = self._compiled_gradients(self, inputs)
        except Exception as error:
            if self._on_compile_failure is None:
                raise
            metrics = self._fill_grad_eagerly(inputs)
            self._on_compile_failure(error)
            return metrics
        if any(gradient is not None for gradient in gradients[len(self.trained) :]):
            return self._fill_grad_eagerly(inputs)
        for parameter, gradient in zip(self.trained, gradients, strict=False):
            parameter.grad = gradient
        return metrics

    def _fill_grad_eagerly(self, inputs: Sequence[Any]) -> Metrics:
        loss, metrics = compute_loss(self, inputs)
        self.backward(self, loss)
        self._has_stepped = True
        return metrics

    def _zero_grad(self) -> None:
        for parameter in self.trained:
            parameter.grad = None

    def _step(self, skip: Tensor | None) -> Tensor | None:
        """`clip_grad_norm_` and `Adam(fused=True).step()`, by the function that the class calls.

        The class's own bookkeeping would make a small network's update a tenth slower.
        """
        states = zip(self.trained, self.means, self.squares, self._counts, strict=True)
        reached = [(p, grad, *state) for p, *state in states if (grad := p.grad) is not None]
        if not reached:
            return None
        parameters, gradients, means, squares, counts = map(list, zip(*reached, strict=True))
        for gradient, mean, square in zip(gradients, means, squares, strict=True):
            if mean.dim() > 3 and mean.stride() != gradient.stride():  # since made channels_last
                mean.data, square.data = (torch.empty_like(gradient).copy_(old) for old in (mean, square))
        norm = excess = None
        if self.max_grad_norm is not None or self.norm_metric is not None:
            norm = torch.linalg.vector_norm(torch.cat([gradient.flatten() for gradient in gradients]))
            if self.max_grad_norm is not None:
                excess = (norm / self.max_grad_norm).clamp_(min=1.0)
        fused = self.device_type in ("cpu", "cuda")
        if not fused:  # only the fused kernel clips and skips by itself
            if skip is not None and skip.item():
                return norm
            gradients = gradients if excess is None else [gradient / excess for gradient in gradients]
            excess = skip = None
        self._copies_of_steps.copy_(self.steps.expand_as(self._copies_of_steps))
        self.steps.add_(1 if skip is None else 1 - skip)
        adam(
            parameters,
            gradients,
            means,
            squares,
            [],
            counts,
            fused=fused,
            capturable=fused,
            grad_scale=excess,  # the gradients are divided by it
            found_inf=skip,
            lr=self.rate if fused else self.rate.item(),
            beta1=self.betas[0],
            beta2=self.betas[1],
            eps=self.epsilon,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )
        return norm


def compute_loss(descent: Descent, inputs: Sequence[Any]) -> tuple[Tensor, Metrics]:
    if not descent.autocast:
        return descent.loss(*inputs)
    with torch.autocast(descent.device_type, torch.bfloat16, cache_enabled=False):  # a graph cannot cache
        return descent.loss(*inputs)


def _backward(descent: Descent, loss: Tensor) -> None:
    loss.backward(inputs=descent.trained)


def _gradients(descent: Descent, inputs: Sequence[Any]) -> tuple[Sequence[Tensor | None], Metrics]:
    """Each in its parameter's layout and in memory of its own, as `backward` leaves them."""
    loss, metrics = compute_loss(descent, inputs)
    parameters = [*descent.trained, *descent.unowned]
    pairs = zip(parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True)
    gradients = [None if grad is None else torch.empty_like(p).copy_(grad) for p, grad in pairs]
    return gradients, {name: metric.detach() for name, metric in metrics.items()}


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # The compiler keeps only a few graphs for each code object, so each optimiser gets a copy of the code.
    compiled = torch.compile(FunctionType(function.__code__.replace(), globals()), dynamic=False)
    # These switches have no public names. With the backward pass compiled apart, SAC is slower than it is
    # eager; and by default, a hook that is added after compiling would never be called.
    return torch._dynamo.config.patch(trace_autograd_ops=True, skip_nnmodule_hook_guards=False)(compiled)


@contextmanager
def _tensor_cores() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
