"""The settings of every learner's networks and optimisers, and the `Architecture` that they describe."""

# ruff: noqa: RUF009, as each of these calls gives a `field`

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym

from collectors.errors import InputError
from runner.algorithms.blocks import settings as rules
from runner.algorithms.blocks.schedules import SCHEDULES
from runner.networks.grids import ENCODERS, with_grids
from runner.networks.mlp import ACTIVATIONS
from runner.networks.nested import Entries, subspaces
from runner.networks.norms import NORMS
from runner.networks.towers import Architecture


def _betas() -> Any:
    def accepts(betas: list[float]) -> bool:
        return len(betas) == 2 and all(0 <= beta < 1 for beta in betas)

    return rules.rule("two numbers from 0 to below 1, such as [0.9,0.999]", accepts, optional=True)


def _entries() -> Any:
    return rules.rule("a list of one or more entries", bool, optional=True)


@dataclass(frozen=True)
class LearnerSettings:
    lr: float = rules.positive()
    lr_schedule: str = rules.one_of(SCHEDULES)
    betas: list[float] | None = rules.with_default(_betas(), None)
    weight_decay: float = rules.with_default(rules.at_least(0), 0.0)
    max_grad_norm: float | None = rules.positive(optional=True)
    gamma: float = rules.fraction()
    normalize_observations: bool = rules.flag()
    clip_reward: bool = rules.flag()
    hidden: list[int] = rules.layer_sizes()
    activation: str = rules.one_of(ACTIVATIONS)
    norm: str | None = rules.with_default(rules.one_of(NORMS, optional=True), None)
    residual: bool = rules.with_default(rules.flag(), False)
    encoder: str = rules.with_default(rules.one_of(ENCODERS), "auto")
    network: Any = rules.factory()

    def __post_init__(self) -> None:
        rules.check(self)


@dataclass(frozen=True)
class ActorCriticSettings:
    """The further settings of a learner with both networks. None is `hidden`, `lr`, or every entry."""

    actor_hidden: list[int] | None = rules.with_default(rules.layer_sizes(optional=True), None)
    critic_hidden: list[int] | None = rules.with_default(rules.layer_sizes(optional=True), None)
    actor_lr: float | None = rules.with_default(rules.positive(optional=True), None)
    critic_lr: float | None = rules.with_default(rules.positive(optional=True), None)
    critic_warmup_frames: int | None = rules.with_default(rules.at_least(0, optional=True), None)
    actor_observations: list[str] | None = rules.with_default(_entries(), None)
    critic_observations: list[str] | None = rules.with_default(_entries(), None)


@dataclass(frozen=True)
class ImitationSettings(LearnerSettings):
    """For a policy that learns another's actions, and so has no use for rewards."""

    gamma: float = field(default=1.0, init=False)
    clip_reward: bool = field(default=False, init=False)
    initial_std: float = rules.with_default(rules.positive(), 0.3)
    tanh_mean: bool = rules.with_default(rules.flag(), True)
    actor_observations: list[str] | None = rules.with_default(_entries(), None)


def architecture(settings: Any, space: gym.Space, grid: str | None = "auto") -> Architecture:
    encoder = rules.optional(settings, "encoder") or "auto"
    if settings.network is None:
        space = with_grids(space, grid, encoder, settings.normalize_observations)
    elif encoder != "auto":
        raise InputError(f"algo.encoder={encoder} and algo.network each name the encoder; give only one")
    actor, critic = (_chosen(settings, name, space) for name in ("actor_observations", "critic_observations"))
    critic = actor if isinstance(settings, ImitationSettings) else critic
    layers = {x: rules.optional(settings, x) for x in ("actor_hidden", "critic_hidden", "residual", "norm")}
    return Architecture(
        space, settings.hidden, settings.activation, settings.network, actor, critic, **layers
    )


def _chosen(settings: Any, name: str, space: gym.Space) -> Entries:
    """The entries of a Dict observation that a network sees, in the order of the space."""
    if (wanted := rules.optional(settings, name)) is None:
        return None
    given = f"algo.{name}=[{','.join(wanted)}]"
    if not (isinstance(space, gym.spaces.Dict) and (parts := subspaces(space))):
        raise InputError(f"{given} needs a Dict observation, but the env's is {space}; leave it out")
    if unknown := [entry for entry in wanted if entry not in parts]:
        raise InputError(f"{given}, but the observation has no {unknown[0]}; use any of {', '.join(parts)}")
    return None if parts.keys() == {*wanted} else tuple(entry for entry in parts if entry in wanted)
