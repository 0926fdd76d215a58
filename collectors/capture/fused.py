"""`compile` on a GPU: the work is traced whole, backward pass included, and torch's compiler fuses it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from collectors.capture.cuda import CudaGraphs
from collectors.capture.proof import tensors_of
from collectors.capture.replay import Backend, Replay, Trial, Work

TOLERANCE = 0.05  # fused kernels round otherwise, which TF32 and bfloat16 magnify
_DECOUPLED = {torch.ops.aten._fused_adam_.tensor_lr: False, torch.ops.aten._fused_adamw_.tensor_lr: True}


def fused(trial: Trial) -> Work:
    from torch.fx.experimental.proxy_tensor import make_fx  # here, as it brings in sympy

    results: list[Any] = []

    def tensors_of_work() -> list[Tensor]:
        results[:] = tree_flatten(trial.work())
        return [leaf for leaf in results[0] if isinstance(leaf, Tensor)]

    with torch.compiler.set_stance("force_eager"):
        traced = make_fx(tensors_of_work, {step: partial(_adam, x) for step, x in _DECOUPLED.items()})()
    trial.undo()
    inputs = _constants_as_inputs(traced)
    with torch.no_grad():
        symbolic = make_fx(traced, tracing_mode="fake")(*inputs)
        compiled: Any = torch._inductor.compile(symbolic, inputs, {"fallback_random": True})  # eager noise
    leaves, spec = results

    @torch.no_grad()
    def again() -> Any:
        tensors = iter(compiled(*inputs))
        return tree_unflatten([next(tensors) if isinstance(x, Tensor) else x for x in leaves], spec)

    return again


def _adam(
    decoupled: bool, *lists: list[Tensor], lr: Tensor, beta1: float, beta2: float, eps: float, **more: Any
) -> None:
    """The compiler has no rule for torch's fused step."""
    scale, skip = more.get("grad_scale"), more.get("found_inf")
    decay = more.get("weight_decay", 0.0)
    for weight, grad, mean, square, step in zip(*lists[:4], lists[5], strict=True):
        grad = grad if scale is None else grad / scale
        grad = grad if decoupled else grad + decay * weight
        new_mean, new_square = grad.lerp(mean, beta1), grad.square().lerp(square, beta2)
        direction = new_mean / (1 - beta1**step) / ((new_square / (1 - beta2**step)).sqrt() + eps)
        direction = direction + decay * weight if decoupled else direction
        for state, new in ((weight, weight - lr * direction), (mean, new_mean), (square, new_square)):
            state.copy_(new if skip is None else torch.where(skip == 1, state, new))


def _constants_as_inputs(traced: torch.fx.GraphModule) -> list[Any]:
    """The trace holds the weights and all other state as constants, which the compiler would fold."""
    graph, inputs = traced.graph, dict[Any, tuple[Any, Tensor]]()
    start = next(iter(graph.nodes))
    constants = list(graph.find_nodes(op="get_attr"))
    for node in constants:
        tensor = getattr(traced, node.target).detach()
        if (place := (tensor.data_ptr(), tensor.shape, tensor.stride())) not in inputs:
            with graph.inserting_before(start):
                inputs[place] = graph.placeholder(f"input{len(inputs)}"), tensor
        node.replace_all_uses_with(inputs[place][0])
    for node in constants:
        graph.erase_node(node)
    graph.set_codegen(torch.fx.graph.CodeGen())
    traced.recompile()
    return [tensor for _, tensor in inputs.values()]


class FusedCudaGraphs(CudaGraphs):
    done, tolerance = "compiled, and captured as {} CUDA graph", TOLERANCE

    def capture(self, trial: Trial) -> Replay:
        return super().capture(trial._replace(work=fused(trial)))


class Fused(Backend):
    """With `graphs=off`."""

    done, pending, recheck = "compiled as {} graph", "compiling", 8
    tolerance, is_exact = TOLERANCE, False

    def capture(self, trial: Trial) -> Replay:
        again = fused(trial)
        outputs = again()
        trial.undo()

        def run() -> None:
            for output, value in zip(tensors_of(outputs), tensors_of(again()), strict=True):
                output.copy_(value)

        return Replay(run, outputs)
