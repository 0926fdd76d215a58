"""Trains and saves what a subclass adds to an algorithm: layers, parameters, optimisers and schedulers."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from collectors.errors import InputError
from runner.algorithms.blocks.descent import Descent, backward
from runner.algorithms.blocks.state import Parts, check_fit
from runner.compat.search import find_parts
from runner.learners import current_learners
from runner.storage.checkpoints import portable, restored

log = logging.getLogger(__name__)


class Additions(Parts):
    """A parameter that no optimiser has joins the first `Descent` whose loss gives it a gradient."""

    def __init__(self, algorithm: object) -> None:
        super().__init__(algorithm)
        self._title = type(algorithm).__name__
        self._examined: set[Descent] = set()
        self._initial: dict[Tensor, Tensor] | None = None

    def find(self) -> dict[str, Any]:
        return find_parts(self.algorithm)

    def before_update(self) -> None:
        if self._initial is None:
            self._survey()
            self._initial = {parameter: parameter.detach().clone() for parameter in self._unowned}

    def _survey(self) -> None:
        self._parts = self.find()
        self._owned: set[Tensor] = set()
        names: dict[Tensor, str] = {}
        for name, part in self._parts.items():
            if isinstance(part, Descent):
                self._owned.update(part.trained)
            elif isinstance(part, Optimizer):
                self._owned.update(parameter for group in part.param_groups for parameter in group["params"])
            elif isinstance(part, nn.Module):
                names = {parameter: key for key, parameter in part.named_parameters(name)} | names
            elif isinstance(part, nn.Parameter):
                names.setdefault(part, name)
        self._unowned = {p: name for p, name in names.items() if p.requires_grad and p not in self._owned}
        for part in self._parts.values():
            if isinstance(part, Descent) and getattr(part.backward, "__self__", None) is not self:
                part.backward = self._backward

    def _backward(self, descent: Descent, loss: Tensor) -> None:
        candidates = [parameter for parameter in self._unowned if parameter.grad is None]
        if descent not in self._examined:
            self._examined.add(descent)
            candidates += _parameters_behind(loss) - self._owned - self._unowned.keys()
        backward(descent, loss, candidates)
        reached = {parameter for parameter in candidates if parameter.grad is not None}
        if self._unowned:  # every learner adopts what any one's data has reached
            anywhere = current_learners().any(*(parameter in reached for parameter in self._unowned))
            reached.update(itertools.compress(self._unowned, anywhere))
        if not reached:
            return
        self._survey()  # the subclass may have made an optimiser since
        ordered = [parameter for parameter in self._unowned if parameter in reached]  # alike on every rank
        if names := [self._unowned[parameter] for parameter in ordered]:
            log.warning("%s also trains %s; freeze any that must not learn.", _name_of(descent), names)
        for parameter in [*ordered, *reached.difference(ordered)]:
            if parameter in self._owned:
                parameter.grad = None
            elif parameter in self._unowned:
                self._adopt(descent, parameter)
            else:
                raise InputError(
                    f"a parameter of shape {list(parameter.shape)} gets a gradient from {_name_of(descent)}, "
                    "but belongs to no optimiser; detach it, or keep it or its optimiser in an attribute of "
                    f"{self._title}"
                )

    def _adopt(self, descent: Descent, parameter: Tensor) -> None:
        descent.add(parameter, _moments_name(self._unowned.pop(parameter)))
        self._owned.add(parameter)

    def after_update(self) -> None:
        """Refuse a parameter that the subclass's own `backward()` has reached, and nothing has moved."""
        initial, self._initial = self._initial or {}, {}
        if initial:
            self._survey()
        for parameter, before in initial.items():
            if parameter in self._unowned and parameter.grad is not None and torch.equal(parameter, before):
                raise InputError(
                    f"{self._title}.{self._unowned[parameter]} gets a gradient, but belongs to no optimiser; "
                    "give it to one that is an attribute, or call requires_grad_(False) on it"
                )

    def _tensors(self) -> dict[str, Tensor]:
        """Those that `save_modules` does not see."""
        tensors: dict[str, Tensor] = {}
        for name, part in self._parts.items():
            if isinstance(part, nn.Module) and name not in vars(self.algorithm):
                tensors |= part.state_dict(prefix=f"{name}.")
            elif isinstance(part, nn.Parameter) or (isinstance(part, Tensor) and part in self._owned):
                tensors[name] = part.detach()
        return tensors

    def _optimizers(self) -> dict[str, Optimizer | LRScheduler]:
        return {name: part for name, part in self._parts.items() if isinstance(part, Optimizer | LRScheduler)}

    def state_dict(self) -> dict[str, Any]:
        """All of the algorithm's tensors, and those of its own optimisers."""
        self._survey()
        optimizers = {name: part.state_dict() for name, part in self._optimizers().items()}
        added = portable({"added": self._tensors(), "optimizers": optimizers})
        return super().state_dict() | added

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """An addition that one side lacks is passed over."""
        self._survey()
        saved = {**state["tensors"], **state.get("added", {})}
        for owner, part in self._parts.items():
            for parameter, name in list(self._unowned.items()):
                if isinstance(part, Descent) and f"{owner}.mean{_moments_name(name)}" in saved:
                    self._adopt(part, parameter)
        tensors = {name: tensor for name, tensor in self._tensors().items() if name in saved}
        check_fit(tensors, {name: saved[name] for name in tensors})
        super().load_state_dict(state)
        for name, tensor in tensors.items():
            tensor.copy_(saved[name].to(tensor.device))
        optimizers, theirs = self._optimizers(), state.get("optimizers", {})
        for name in optimizers.keys() & theirs.keys():
            optimizers[name].load_state_dict(_on_devices_of(optimizers[name], restored(theirs[name])))
        if lost := [*(state.get("added", {}).keys() - tensors.keys()), *(theirs.keys() - optimizers.keys())]:
            log.warning("%s has no %s yet, so it is not loaded; make it in __init__", self._title, min(lost))
        return not optimizers


def _on_devices_of(optimizer: Optimizer | LRScheduler, state: dict[str, Any]) -> dict[str, Any]:
    """Torch moves the moments to the parameters' device, but not a rate that is a tensor."""
    groups = getattr(optimizer, "param_groups", ())  # a scheduler has none
    for mine, saved in zip(groups, state.get("param_groups", ()), strict=False):
        if isinstance(mine["lr"], Tensor):
            saved["lr"] = mine["lr"].fill_(saved["lr"]).clone()
    return state


def _moments_name(name: str) -> str:
    return "_" + name.replace(".", "/")


def _name_of(descent: Descent) -> str:
    return getattr(descent.loss, "__qualname__", "the loss")


def _parameters_behind(loss: Tensor) -> set[Tensor]:
    def leaves() -> Iterator[Any]:
        seen, nodes = set(), [loss.grad_fn]
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes.extend(source for source, _ in node.next_functions)
                yield getattr(node, "variable", None)

    return {leaf for leaf in leaves() if isinstance(leaf, nn.Parameter)}
