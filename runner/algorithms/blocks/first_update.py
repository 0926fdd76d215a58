"""Watches one update as it runs, to find state that lies outside the algorithm's parts."""

from __future__ import annotations

import inspect
import sys
import traceback
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

# Torch documents this class as the way to see every operation, and has no public path to it.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from collectors.errors import InputError
from runner.algorithms.blocks.descent import Descent
from runner.algorithms.blocks.parts import Parts, how_to_save, modules_in, parameters_in, tensors_in

_TORCH = str(Path(torch.__file__).parent)
_LIBRARY = Path(inspect.getfile(InputError)).parent
_RUNNER = Path(__file__).parents[2]
# The tensors that this code writes are scratch space, or are saved by other means, as replay is.
_OURS = tuple(f"{x}/" for x in (_LIBRARY, _RUNNER / "algorithms", _RUNNER / "distributed"))


def has_users_code(algorithm: object, parts: Parts) -> bool:
    owners = [algorithm, *modules_in(parts.find()).values()]
    return not all(type(owner).__module__.startswith(("runner.", "torch.")) for owner in owners)


class Watch(TorchDispatchMode):
    """Notes the line that first writes each tensor that existed before, or that uses each parameter."""

    def __init__(self) -> None:
        super().__init__()
        self._made = weakref.WeakSet[UntypedStorage]()
        self._written: dict[UntypedStorage, tuple[list[int], str]] = {}
        self._used: dict[Tensor, str] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler, which takes a second, only to disable it here."""
        return False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, operation._schema
        if torch.is_grad_enabled() and operation is not torch.ops.aten.detach.default:
            for tensor in _dense(args):
                if isinstance(tensor, nn.Parameter) and tensor.requires_grad and tensor not in self._used:
                    self._used[tensor] = _calling_line()
        if schema.is_mutable:
            for index, argument in enumerate(schema.arguments):
                if argument.alias_info and argument.alias_info.is_write:
                    self._note_writes(args[index] if index < len(args) else kwargs.get(argument.name))
        result = operation(*args, **kwargs)
        if not (schema.is_mutable or operation.is_view) or operation is torch.ops.aten.lift_fresh.default:
            self._made.update(tensor.untyped_storage() for tensor in _dense(result))
        return result

    def _note_writes(self, value: Any) -> None:
        for tensor in _dense(value):
            if (storage := tensor.untyped_storage()) not in self._made and storage not in self._written:
                self._written[storage] = list(tensor.shape), _calling_line()

    def refuse_strays(self, title: str, parts: Parts, batch: Any) -> None:
        """The update may write to its parts, to their gradients and to its `batch`."""
        held = {*tensors_in([*parts.find().values(), *parts.left_out()])}
        trained = parts.have_optimisers()
        for parameter, line in self._used.items():
            if parameter not in trained:
                raise InputError(
                    f"a parameter of shape {list(parameter.shape)} is used at {line}, but would be neither "
                    f"trained nor saved; make it an attribute of {title} that `not_saved` does not list, "
                    "or call requires_grad_(False) on it"
                )
        gradients = [tensor.grad for tensor in held if tensor.is_leaf]
        allowed = {x.untyped_storage() for x in _dense([*held, *gradients, *tree_leaves(batch)])}
        for storage, (shape, line) in self._written.items():
            # A storage that cannot be resized is borrowed, as from NumPy, and may be new at each call.
            if storage not in allowed and storage.resizable() and not line.startswith(_OURS):
                raise InputError(
                    f"{line} changes a tensor of shape {shape} that no checkpoint would hold; "
                    + how_to_save(title)
                )

    def refuse_misplaced(self, title: str, parts: Parts, stepped: Sequence[Descent]) -> None:
        """Refuses a parameter that the update uses, and that was added to an optimiser for another loss."""
        found = parts.find()
        names = parameters_in(found)
        for path, descent in modules_in(found).items():
            for parameter in (
                descent.never_reached() if isinstance(descent, Descent) and descent in stepped else ()
            ):
                if parameter in self._used and parts.optimisers_of(parameter) == 1:
                    raise InputError(
                        f"{title}.{names.get(parameter)} is used at {self._used[parameter]}, but the loss "
                        f"of {path}, to which it was added, gives it no gradient; "
                        "add it to the optimiser whose loss uses it"
                    )


def _dense(value: Any) -> Iterable[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _dense(item)]
    return (value,) if isinstance(value, Tensor) and value.layout is torch.strided else ()


def _calling_line() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if not (code.co_filename.startswith((_TORCH, __file__)) or code.co_name == "__torch_function__"):
            return f"{code.co_filename}:{line}"
    return _OURS[0]  # A GPU's backward pass runs in a thread that has no Python caller.
