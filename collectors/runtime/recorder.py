"""Watches torch operations as they run, to find what a CUDA graph would get wrong, or to replay them."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Torch documents this class as the way to see every operation, and has no public path to it.
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_TORCH = str(Path(torch.__file__).parent)
_READS = {Tensor.numpy, Tensor.tolist, Tensor.cpu, Tensor.__array__, Tensor.__repr__, Tensor.__format__}
_BUILDERS = {torch.tensor, torch.as_tensor, torch.asarray}
_current: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


class RecordedCall(NamedTuple):
    operation: Any
    args: Any
    kwargs: dict[str, Any]
    outputs: list[Tensor | None]  # None where the result is an argument, or a view of one


def forbid_in_graph(what: str) -> None:
    """Tell the dry run, if one is under way, of something that no torch operation would show it."""
    if not torch.compiler.is_compiling() and (recorder := _current.get()):
        recorder.note(what)


class Recorder(TorchDispatchMode):
    """`run` does the work for real, once.

    Attributes:
        fault: The first thing that a graph could not repeat, with its file and line.
        trace: Every operation with its arguments. A graph is right only for work that gives one trace always.
    """

    def __init__(self, device: torch.device, for_replay: bool = False) -> None:
        super().__init__()
        self.fault: str | None = None
        self.trace: list[tuple[Any, ...]] = []
        self._device, self._for_replay = device, for_replay
        self._calls: list[RecordedCall] = []
        self._host_scalar: Tensor | None = None
        self._made: set[int] = set()  # addresses of memory that the work itself allocated

    def run(self, work: Callable[[], Any]) -> Any:
        token = _current.set(self)
        try:
            # A compiled kernel would hide its operations.
            with torch.compiler.set_stance("force_eager"), _PythonReads(self), self:
                return work()
        finally:
            _current.reset(token)

    @torch.no_grad()
    def replay(self) -> None:
        """The same operations on the same memory, with none of the Python that chose them."""
        for operation, args, kwargs, outputs in self._calls:
            for output, value in zip(outputs, _tensors(operation(*args, **kwargs)), strict=True):
                if output is not None:
                    output.copy_(value)

    def note(self, what: str) -> None:
        if self.fault is None:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            outside = (f for f in frames if not f.f_code.co_filename.startswith((_TORCH, __file__)))
            frame = next(outside, None)
            self.fault = f"{what} ({frame.f_code.co_filename}:{frame.f_lineno})" if frame else what

    def difference_from(self, other: Recorder) -> str | None:
        for mine, theirs in zip([*self.trace, None], [*other.trace, None], strict=False):
            if mine != theirs:
                if mine is None or theirs is None or mine[0] != theirs[0]:
                    return "its operations differ from one call to the next, as after a Python branch"
                return (
                    f"the arguments of {mine[0]} differ from one call to the next: a Python number changes, "
                    "or a tensor is bound anew and not written in place"
                )
        return None

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation.namespace == "profiler":
            return operation(*args, **kwargs)
        if operation is aten.lift_fresh.default:  # a tensor made from Python values
            if args[0].dim() or not args[0].is_cpu:
                self.note("it makes a tensor from host data")
            self._made.add(_address(args[0]))
            self._host_scalar = args[0]
            self.trace.append((operation, repr(args[0].flatten()[:1].tolist())))
            return operation(*args)
        if operation is aten.copy_.default and args[1] is self._host_scalar:
            self.note("it copies a number from the host, as x[0] = 1 does; use x[0].fill_(1)")
        if _reads_back(operation, args):
            self.note(f"{operation} reads a value back to the host, as .item() or a boolean index does")
        self.trace.append((operation, self._described(args), self._described(list(kwargs.values()))))
        given = _tensors([args, list(kwargs.values())])
        # Aliases keep their shape and memory, whatever is done to the arguments later.
        frozen = _aliased((args, kwargs)) if self._for_replay else None
        result = operation(*args, **kwargs)

        results, addresses = _tensors(result), set(map(_address, given))
        new = [None if _address(tensor) in addresses else tensor for tensor in results]
        self._made.update(_address(tensor) for tensor in new if tensor is not None)
        allowed = operation.is_view or self._is_queued_transfer(operation, args, kwargs)
        if not allowed and self._involves_another_device(operation, given, results):
            self.note(f"{operation} uses a tensor that is not on {self._device}")
        if frozen and not (operation.is_view or torch.Tag.inplace_view in operation.tags):
            self._calls.append(RecordedCall(operation, frozen[0], frozen[1], _aliased(new)))
        return result

    def _is_queued_transfer(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """A graph can hold a copy to or from pinned memory that outlives it, if the host does not wait."""
        if operation is aten.copy_.default:
            ends, queued = args[:2], any(args[2:]) or kwargs.get("non_blocking")
        elif operation is aten._to_copy.default and kwargs.get("device", args[0].device).type != "cpu":
            ends, queued = args[:1], kwargs.get("non_blocking")
        else:
            return False
        on_host = [tensor for tensor in ends if tensor.is_cpu]
        return bool(
            queued and len(on_host) == 1 and _address(on_host[0]) not in self._made and on_host[0].is_pinned()
        )

    def _involves_another_device(self, operation: Any, given: list[Tensor], results: list[Tensor]) -> bool:
        """A host scalar that the work makes from constants is one; any other would be worked out once."""
        kind = self._device.type
        if any(x.device.type != kind and (x.dim() or _address(x) not in self._made) for x in given):
            return True
        if not results or any(result.device.type == kind for result in results):
            return False
        varies = torch.Tag.nondeterministic_seeded in operation.tags or any(
            x.device.type == kind for x in given
        )
        return varies or any(result.dim() for result in results)

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            address = _address(value)
            return value.shape, None if address in self._made else (address, value.storage_offset())
        if isinstance(value, list | tuple):
            return [self._described(item) for item in value]
        return repr(value) if isinstance(value, int | float | complex | str | torch.dtype) else None


class _PythonReads(TorchFunctionMode):
    """On the CPU these reach no operation, though on a GPU each is a transfer."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _READS:
            self._recorder.note(f"Tensor.{function.__name__} reads a value back to the host")
        elif function in _BUILDERS and kwargs.get("device") and not isinstance(args[0], Tensor):
            self._recorder.note(f"torch.{function.__name__} copies host data; use torch.full for a constant")
        return function(*args, **kwargs)


@functools.cache
def _depends_on_values(operation: Any) -> bool:
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operation.tags))


def _reads_back(operation: Any, args: Any) -> bool:
    if operation in (aten.index.Tensor, aten.index_put_.default):
        masked = any(index is not None and index.dtype is torch.bool for index in args[1])
        return masked and (operation is aten.index.Tensor or args[2].dim() > 0)
    return _depends_on_values(operation)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _aliased(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_aliased(item) for item in value]
    if isinstance(value, dict):
        return {name: _aliased(item) for name, item in value.items()}
    return aten.alias.default(value) if isinstance(value, Tensor) else value
