"""Gives a new algorithm the networks and normalisers of another's state, and nothing else of it."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from collectors.errors import InputError
from runner.algorithms.blocks.learner import Learner
from runner.algorithms.blocks.parts import find_parts
from runner.algorithms.blocks.state import upgraded
from runner.algorithms.blocks.target import Target
from runner.algorithms.blocks.temperature import Temperature
from runner.networks.distributions import Gaussian, MultiCategorical
from runner.networks.encoders import OneHot
from runner.networks.mlp import MLP
from runner.networks.replay_policies import (
    ActionScale,
    BoundedPolicy,
    EpsilonGreedyPolicy,
    SquashedGaussianPolicy,
)

log = logging.getLogger(__name__)

FROM_SPACES = ActionScale, Gaussian, MultiCategorical, OneHot  # their buffers describe the env
CRITICS = {"critic", "critics", "value"}
MOMENT = re.compile(r"(mean|square|steps)(\d+|_.*)?")  # a buffer of a `Descent`


@torch.no_grad()
def transfer(algorithm: Any, state: Mapping[str, Any]) -> None:
    """A part that both sides have must fit whole, unless it is a critic. Nothing changes unless all do."""
    parts: dict[str, Any] = {name: x for name, x in vars(algorithm).items() if isinstance(x, nn.Module)}
    for name, part in find_parts(algorithm).items():
        if isinstance(part, nn.Module | nn.Parameter) or (isinstance(part, Tensor) and part.requires_grad):
            parts[name] = part
    mine = _without_optimizers(_tensors_of(parts))
    theirs = _without_optimizers({**upgraded(algorithm, state["tensors"]), **state.get("added", {})})
    is_clone = any(name.endswith(".squashed") for name in theirs) and not any(
        x.startswith("critic") for x in theirs
    )
    _as_tower(algorithm.policy, theirs)
    _widen_actor(algorithm.policy, mine, theirs)

    def part_of(name: str) -> str:
        return max((part for part in parts if f"{name}.".startswith(f"{part}.")), key=len, default="")

    shared = {"policy"} | (set(map(part_of, mine)) & set(map(part_of, theirs)))
    for name in mine | theirs:
        here, there = (list(side[name].shape) if name in side else "absent" for side in (mine, theirs))
        if (part := part_of(name)) in shared and here != there:
            misfit = f"{name} is {there} in that run but {here} in this one"
            if part in CRITICS:
                log.warning("That run's critic does not fit: %s.", misfit)
            elif not isinstance(parts.get(part), Target):
                raise InputError(misfit)
            shared.remove(part)
    names = [name for name in mine if part_of(name) in shared]

    from_spaces, from_settings = _not_learned(part for part in parts.values() if isinstance(part, nn.Module))
    if is_clone:  # which has not learned how to explore
        from_settings |= {mine[name] for name in names if name.endswith(".log_std")}
    for name in names:
        if mine[name] not in from_spaces and mine[name] not in from_settings:
            mine[name].copy_(theirs[name])
    if moved := [n for n in names if mine[n] in from_spaces and not torch.equal(mine[n].cpu(), theirs[n])]:
        log.warning("The env's spaces differ from that run's, in %s; this env's hold.", moved[0])

    loaded = {mine[name] for name in names}
    fresh = {part_of(name) for name, tensor in mine.items() if tensor not in loaded}
    for name in sorted(fresh):
        if isinstance(target := parts[name], Target):
            target.follow(1.0)
            fresh.remove(name)
    if fresh:
        log.warning("Starting untrained, as that run has none: %s", ", ".join(sorted(fresh)))
    if isinstance(algorithm, Learner) and (fresh & CRITICS or state.get("warming_up")):
        algorithm.warm_up_critic()
    if unused := sorted({name.partition(".")[0] for name in theirs.keys() - names}):
        log.info("Left out, as %s has none: %s", type(algorithm).__name__, ", ".join(unused))


def _tensors_of(parts: Mapping[str, nn.Module | Tensor]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, part in parts.items():
        tensors |= (
            {name: part} if isinstance(part, Tensor) else part.state_dict(prefix=f"{name}.", keep_vars=True)
        )
    return tensors


def _without_optimizers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By their names, since the other run's algorithm is not at hand."""

    def is_moment(name: str) -> bool:
        owner, _, last = name.rpartition(".")
        return bool(MOMENT.fullmatch(last)) and f"{owner}.steps" in tensors and f"{owner}.square0" in tensors

    return {name: tensor for name, tensor in tensors.items() if not is_moment(name)}


def _not_learned(parts: Iterable[nn.Module]) -> tuple[set[Tensor], set[Tensor]]:
    """The tensors that the new run's spaces decide, and those that its settings do."""
    from_spaces: set[Tensor] = set()
    from_settings: set[Tensor] = set()
    for module in (module for part in parts for module in part.modules()):
        if isinstance(module, FROM_SPACES):
            from_spaces.update(module.buffers(recurse=False))
        elif isinstance(module, EpsilonGreedyPolicy):
            from_settings.add(module.epsilon)
        elif isinstance(module, Temperature) and not module.log_alpha.requires_grad:
            from_settings.add(module.log_alpha)
    return from_spaces, from_settings


def _as_tower(policy: nn.Module, theirs: dict[str, Tensor]) -> None:
    """A Gaussian policy whose mean is a tanh, as a clone's is, has IQL's actor under other names."""
    if not (isinstance(policy, BoundedPolicy) and "policy.distribution.squashed" in theirs):
        return
    homes = {"policy.actor.": "policy.actor.mlp.", "policy.encoder.": "policy.actor.encoder."}
    homes["policy.distribution."] = "gaussian."
    moves = {
        name: new + name.removeprefix(old)
        for old, new in homes.items()
        for name in theirs
        if name.startswith(old)
    }
    theirs |= {new: theirs.pop(name) for name, new in moves.items()}
    theirs |= {f"policy.scale.{bound}": theirs[f"gaussian.{bound}"].flatten() for bound in ("low", "high")}
    del theirs["gaussian.squashed"]


def _widen_actor(policy: nn.Module, mine: Mapping[str, Tensor], theirs: dict[str, Tensor]) -> None:
    """IQL's actor gives a mean, and has one log std for all states. SAC's last layer gives both."""
    if not (isinstance(policy, SquashedGaussianPolicy) and "gaussian.log_std" in theirs.keys() - mine.keys()):
        return
    if not isinstance(policy.actor.mlp, MLP):
        return
    last, log_std = (
        f"policy.actor.mlp.linears.{len(policy.actor.mlp.linears) - 1}",
        theirs["gaussian.log_std"],
    )
    weight = theirs.get(f"{last}.weight")
    if weight is not None and (2 * len(weight), *weight.shape[1:]) == mine[f"{last}.weight"].shape:
        theirs[f"{last}.weight"] = torch.cat([weight, torch.zeros_like(weight)])
        theirs[f"{last}.bias"] = torch.cat([theirs[f"{last}.bias"], log_std])
        for name in [name for name in theirs if name.startswith("gaussian.")]:
            del theirs[name]
