"""Which entries of a Dict observation the actor sees, and which the critic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from collectors.errors import InputError
from runner.algorithms.blocks import settings as rules
from runner.networks.nested import Entries, subspaces

NAMES = ("actor_observations", "critic_observations")


def _entries() -> Any:
    return rules.with_default(rules.rule("a list of one or more entries", bool, optional=True), None)


@dataclass(frozen=True)
class ObservationSettings:
    """The further settings of an algorithm that has both networks. None is the whole observation."""

    actor_observations: list[str] | None = _entries()  # noqa: RUF009
    critic_observations: list[str] | None = _entries()  # noqa: RUF009

    def __init_subclass__(cls) -> None:
        for name in NAMES:
            rules.allow_own(cls, name)


def chosen_entries(settings: Any, space: gym.Space) -> tuple[Entries, Entries]:
    """The actor's and the critic's, in the order of the space."""
    actor, critic = (_chosen(settings, name, space) for name in NAMES)
    return actor, critic


def _chosen(settings: Any, name: str, space: gym.Space) -> Entries:
    if rules.is_own(settings, name) or (wanted := getattr(settings, name)) is None:
        return None
    given = f"algo.{name}=[{','.join(wanted)}]"
    if not (isinstance(space, gym.spaces.Dict) and (parts := subspaces(space))):
        raise InputError(f"{given} needs a Dict observation, but the env's is {space}; leave it out")
    if unknown := [entry for entry in wanted if entry not in parts]:
        raise InputError(f"{given}, but the observation has no {unknown[0]}; use any of {', '.join(parts)}")
    return None if parts.keys() == {*wanted} else tuple(entry for entry in parts if entry in wanted)
