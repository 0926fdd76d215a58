"""Seeds the building of an algorithm, and saves and loads its parts."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from collectors.errors import InputError
from runner.algorithms.blocks.descent import Descent, moment_names
from runner.algorithms.blocks.parts import modules_in, not_saved, parameters_in
from runner.networks.memory import Memory
from runner.networks.mlp import MLP
from runner.storage import migrations
from runner.storage.checkpoints import portable, restored

log = logging.getLogger(__name__)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Initialise weights from `seed`, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _modules(owner: object) -> dict[str, nn.Module]:
    skipped = not_saved(type(owner))
    return {name: x for name, x in vars(owner).items() if isinstance(x, nn.Module) and name not in skipped}


def _tensors(owner: object) -> dict[str, Tensor]:
    return {
        key: tensor
        for name, module in _modules(owner).items()
        for key, tensor in module.state_dict(prefix=f"{name}.").items()
    }


def _added_tensors(owner: object, parts: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the tensors that are parts themselves, and those of the modules in lists and dicts."""
    tensors: dict[str, Tensor] = {}
    for name, part in parts.items():
        if isinstance(part, nn.Module) and name not in vars(owner):
            tensors |= part.state_dict(prefix=f"{name}.")
        elif isinstance(part, Tensor):
            tensors[name] = part
    return tensors


def _torch_optimizers(parts: Mapping[str, Any]) -> dict[str, Optimizer | LRScheduler]:
    return {name: part for name, part in parts.items() if isinstance(part, Optimizer | LRScheduler)}


def save_parts(owner: object, parts: Mapping[str, Any]) -> dict[str, Any]:
    optimizers = {name: part.state_dict() for name, part in _torch_optimizers(parts).items()}
    state = {"tensors": _tensors(owner), "added": _added_tensors(owner, parts), "optimizers": optimizers}
    # This lists the tensors that take no gradient, and says of each whether it is on the CPU. If the
    # algorithm lacks one of them at a resume, that tensor is made again on the right device.
    plain = {name: x.is_cpu for name, x in parts.items() if type(x) is Tensor and not x.requires_grad}
    return portable(state | {"plain": plain})


@torch.no_grad()
def load_parts(owner: Any, parts: Mapping[str, Any], state: Mapping[str, Any]) -> bool:
    """Copies in place, as a collector or a graph may use the storage. Returns whether none had to move.

    No weight changes unless the modules fit. Another part that the checkpoint lacks stays as it was built.
    """
    title, added = type(owner).__name__, state.get("added", {})
    saved = upgraded(owner, state["tensors"]) | added
    unstepped = _add_as_saved(parts, saved)
    others = {name: tensor for name, tensor in _added_tensors(owner, parts).items() if name in saved}
    tensors = _tensors(owner) | others
    saved = {name: torch.zeros_like(tensors[name]) for name in unstepped if name in tensors} | saved
    absent = [name for name in added if name not in tensors]
    # A plain tensor may have been bound anew with another shape, and an expanded one cannot be written.
    rebound = [
        name
        for name, tensor in others.items()
        if name in parts and not isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        if tensor.shape != saved[name].shape or 0 in tensor.stride()
    ]
    check_fit(
        *(
            {k: x for k, x in side.items() if k not in absent and k not in rebound}
            for side in (tensors, saved)
        )
    )
    for name, tensor in tensors.items():
        if name in rebound:
            tensor.data = saved[name].to(tensor.device, copy=True)
        else:
            tensor.copy_(saved[name].to(tensor.device))

    plain, device = state.get("plain", {}), owner.setup.device
    made = [
        x
        for x in absent
        if x in plain and _put(owner, x, added[x].to("cpu" if plain[x] else device, copy=True))
    ]
    lost = [name for name in absent if name not in made]

    optimizers, theirs = _torch_optimizers(parts), state.get("optimizers", {})
    for name in optimizers.keys() & theirs.keys():
        optimizers[name].load_state_dict(_on_devices_of(optimizers[name], restored(theirs[name])))
    if lost := lost + [name for name in theirs if name not in optimizers]:
        log.warning(
            "%s has no %s yet, so it is not loaded; make it in __init__ or build", title, ", ".join(lost)
        )
    return not (optimizers or rebound or made)


def _put(owner: object, path: str, tensor: Tensor) -> bool:
    """Binds a tensor that the run made late, or that began as an alias. Returns whether it has a place."""
    *outer, last = path.split(".")
    holder: Any = vars(owner)
    if path.partition(".")[0] in not_saved(type(owner)):
        return False
    for key in outer:
        holder = holder.get(key) if isinstance(holder, dict) else None
    if isinstance(holder, list) and last.isdecimal() and int(last) <= len(holder):
        holder[int(last) : int(last) + 1] = [tensor]
    elif isinstance(holder, dict) and last.isidentifier():  # Any other key may not have been text.
        holder[last] = tensor
    else:
        return False
    return True


def _add_as_saved(parts: Mapping[str, Any], saved: Mapping[str, Tensor]) -> list[str]:
    """Repeats each `add` that the checkpoint shows. Returns the names of the moments that it has none for."""
    names, unstepped = parameters_in(parts), []
    for path, descent in modules_in(parts).items():
        if isinstance(descent, Descent):
            for parameter, name in names.items():
                keys = [f"{path}.{key}" for key in moment_names(name)]
                if keys[0] in saved:
                    descent.add(parameter)
                else:
                    unstepped += keys
            descent.name_parameters(names)
    return unstepped


def _on_devices_of(optimizer: Optimizer | LRScheduler, state: dict[str, Any]) -> dict[str, Any]:
    """Torch moves the moments to the parameters' device, but not a learning rate that is a tensor."""
    groups = getattr(optimizer, "param_groups", ())  # A scheduler has no groups.
    for mine, saved in zip(groups, state.get("param_groups", ()), strict=False):
        if isinstance(mine["lr"], Tensor):
            saved["lr"] = mine["lr"].fill_(saved["lr"]).clone()
    return state


def check_fit(tensors: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    for name in {**tensors, **saved}:
        here, there = (list(side[name].shape) if name in side else "absent" for side in (tensors, saved))
        if here != there:
            raise InputError(
                f"{name} is {there} in the checkpoint but {here} with these settings; "
                "keep the algorithm, networks and env that it was trained with"
            )


def upgraded(owner: object, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state, modules = dict(saved), {}
    for name, module in _modules(owner).items():
        modules.update(module.named_modules(prefix=name, remove_duplicate=False))
    cells = {
        m.cell for name, m in modules.items() if isinstance(m, Memory) and f"{name}.cell.bias_ih" not in state
    }
    for name, module in modules.items():
        if isinstance(module, MLP):
            migrations.upgrade_mlp(module, state, f"{name}.")
        elif isinstance(module, Memory):
            migrations.upgrade_memory(module, state, f"{name}.")
        elif isinstance(module, Descent):
            migrations.upgrade_descent(module, state, f"{name}.", cells)
    return state
