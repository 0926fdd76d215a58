"""A policy that moves for the other players of turn-based games."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import torch

from collectors.batches.arrays import HostArrays
from collectors.batches.layout import BOOKKEEPING, IS_INIT, BatchLayout, Field, Key, as_key, successor
from collectors.envs.interface import Envs
from collectors.policy.actor import PolicyActor, PolicySpec
from collectors.policy.probing import field_of
from collectors.runtime.devices import CPU


class Opponent:
    """Acts in a one-step batch of its own. In self-play it is called while its actor is acting already."""

    def __init__(self, actor: PolicyActor, fields: Mapping[Key, Field], rows: int, acting: Any = nullcontext):
        self._actor, self._acting = actor, acting
        self._columns = BatchLayout(fields, 1, rows).zeros(HostArrays())  # [time, envs]

    @classmethod
    def fixed(cls, policy: Any, state: Mapping[Any, torch.Tensor], exploration: str, envs: Envs) -> Self:
        """With a policy of its own, on the CPU."""
        state = {as_key(key): value for key, value in state.items()}
        spec = PolicySpec(
            state, None, exploration, False, "off", envs.observations.fields, envs.actions.fields
        )
        carried = {name: field_of(value, 0) for key, value in state.items() for name in (key, successor(key))}
        actor = PolicyActor(policy, CPU, spec).prepare([*map(successor, state)], envs.arrays)
        return cls(actor, spec.observations | spec.actions | carried | BOOKKEEPING, envs.count, actor.acting)

    def __call__(self, observation: list[np.ndarray], memories: dict[int, dict[Key, Any]]) -> list[Any]:
        """`memories` has, for each env that is to move, that player's own: empty at its first turn."""
        spec, now = self._actor.policy_spec, {key: column[0] for key, column in self._columns.items()}
        for key, leaf in zip(spec.observations, observation, strict=True):
            now[key][:] = leaf
        for row, memory in memories.items():
            for key, initial in {**spec.state, IS_INIT: True}.items():
                now[key][row] = memory.get(key, initial)
        with self._acting():
            action = self._actor.bind(self._columns)(0, [now[key] for key in spec.observations])
        for row, memory in memories.items():
            memory |= {IS_INIT: False} | {key: now[successor(key)][row].copy() for key in spec.state}
        return action
