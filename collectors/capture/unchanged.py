"""Reads the owners' Python state again only when it may have changed.

Describing every attribute of TD7's modules takes longer than a GPU takes for the update, and is asked for
before each batch. Seeing that each attribute is still the same object takes a small part of that time.
"""

from collections.abc import Callable, Collection
from functools import partial
from itertools import chain
from operator import attrgetter, call, is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from collectors.capture import python_state as full
from collectors.capture.consent import GLOBAL_HOOKS, MODULE_HOOKS, Owners, classes_of
from collectors.capture.python_state import State

FULL_READS = 16  # after a change, so that state that changes all the time costs little more than those reads
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_GRADIENT = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class StateReader:
    """Calling it gives what `python_state` would."""

    def __init__(self) -> None:
        self._known: _Known | None = None
        self._full_reads = 0

    def __call__(self, owners: Owners) -> State:
        if self._known and self._known.owners is owners and self._known.is_unchanged():
            return dict(self._known.state)  # a new object, by which a graph knows to look for dead inputs
        state = full.python_state(owners)
        self._full_reads += 1
        self._known = None if self._full_reads % FULL_READS else _Known(owners, state)
        return state


class _Known:
    """A state, and all that it was read from, laid out in flat lists that need no Python loop."""

    def __init__(self, owners: Owners, state: State) -> None:
        self.owners, self.state = owners, state
        self._getters: list[Callable[[], tuple[Any, ...]]] = []  # of each owner's attributes
        self._namespaces: list[dict[str, Any]] = []
        self._containers: list[Collection[Any]] = [*GLOBAL_HOOKS]
        self._containers += [vars(kind).values() for kind in classes_of(owners)]
        self._tensors: list[Tensor] = []
        self._describers: list[Callable[[], Any]] = []  # for what can change inside, as a user's helper can
        for owner in owners.values():
            self._watch_owner(owner)
        self._objects, self._values = list(self._present_objects()), self._present_values()

    def _watch_owner(self, owner: Any) -> None:
        namespace, attributes = getattr(owner, "__dict__", {}), full.attributes_of(owner)
        names, values = list(attributes), list(attributes.values())
        if isinstance(owner, nn.Module):
            names += (*_MODULE_TABLES, *MODULE_HOOKS)
            self._containers += [namespace[name] for name in MODULE_HOOKS]
            for table in map(namespace.__getitem__, _MODULE_TABLES):
                self._containers += [table, table.values()] if table else [table]
                values += table.values()
        self._namespaces.append(namespace)
        if names:  # with a single name, `itemgetter` would give no tuple
            self._getters.append(partial(itemgetter(*names, names[0]), namespace))
        for value in values:
            self._watch(value)

    def _watch(self, value: Any, depth: int = 0) -> None:
        if type(value) in (list, tuple, dict) and len(value) <= full.MAX_ITEMS and depth < full.MAX_DEPTH:
            self._containers.append(items := value.values() if isinstance(value, dict) else value)
            for item in items:
                self._watch(item, depth + 1)
        elif not _is_plain(value):
            self._describers.append(partial(_description, value))
        elif isinstance(value, Tensor):
            self._tensors.append(value)

    def _present_objects(self) -> chain[Any]:
        return chain.from_iterable(chain(map(call, self._getters), self._containers))

    def _present_values(self) -> list[list[Any]]:
        return [
            list(map(len, chain(self._namespaces, self._containers))),
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(_GRADIENT, self._tensors)),
            list(map(call, self._describers)),
        ]

    def is_unchanged(self) -> bool:
        try:
            same_objects = all(map(is_, self._present_objects(), self._objects))
        except KeyError:  # an attribute has been deleted
            return False
        return same_objects and self._present_values() == self._values


def _is_plain(value: Any) -> bool:
    """Whether its description can change only with its identity, or a tensor's with its address or flags."""
    if isinstance(value, Tensor):
        return value.layout is torch.strided and _GRADIENT(value)[1:] == (None, None)
    return value is None or isinstance(value, int | float | str | nn.Module)


def _description(value: Any) -> tuple[Any, list[int]]:
    held: list[int] = []
    return full.described(value, held), held
