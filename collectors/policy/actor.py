"""Actors choose each step's action, and record it with the policy's other outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from tensordict.nn import set_interaction_type

from collectors.batches.arrays import Array, Arrays, HostArrays
from collectors.batches.layout import Field, Key
from collectors.graphs import Graphs
from collectors.policy.calling import check_outputs, is_trusted, wrap
from collectors.policy.speedups import compiled, graphed, padded
from collectors.runtime.devices import CPU
from collectors.runtime.seeding import PrivateRandom

Columns = Mapping[Key, Array]  # a batch's arrays, viewed as [time, envs, ...]
Act = Callable[[int, list[Array]], list[Array]]  # (t, observation leaves) -> action leaves


class Actor(Protocol):
    def rollout(self, columns: Columns) -> AbstractContextManager[Act]: ...


@dataclass(frozen=True)
class PolicySpec:
    """What a policy is given and must give, and how it is to be run."""

    state: dict[Key, torch.Tensor]
    trust_policy: bool | None
    exploration: str
    compile_policy: bool | Mapping[str, Any]
    graphs: str  # a mode of `Graphs`
    observations: dict[Key, Field] = field(default_factory=dict)  # these two are known once envs exist
    actions: dict[Key, Field] = field(default_factory=dict)


class PolicyActor:
    def __init__(
        self, policy: Any, device: torch.device, policy_spec: PolicySpec, rows: int | None = None
    ) -> None:
        """With `rows`, the policy is always given that many, however few envs are asking."""
        self.policy, self.device, self.policy_spec = policy, device, policy_spec
        self.trusted = is_trusted(policy, policy_spec.trust_policy)
        self.call = wrap(policy, self.trusted, list(policy_spec.observations), list(policy_spec.state))
        if rows:
            self.call = replace(self.call, function=padded(self.call.function, rows))
        self.graphs: Graphs | None = None
        self._function = self.call.function
        self._random: AbstractContextManager[Any] = nullcontext()
        self._arrays: Arrays = HostArrays()
        self._recorded: list[Key] = []
        self._checked = False

    def prepare(self, outputs: list[Key], arrays: Arrays) -> PolicyActor:
        """Get ready to record `outputs`, which are those besides the action."""
        self._recorded, self._arrays = outputs, arrays
        if self.policy_spec.compile_policy:
            self._function = compiled(self._function, self.policy_spec.compile_policy)
        if self.policy_spec.graphs != "off":
            self.graphs = Graphs("the policy", self.policy_spec.graphs, self.device)
            self._function = graphed(
                self._function, self.policy, [*self.policy_spec.actions, *outputs], self.graphs
            )
        return self

    def seed(self, seed: int | None) -> None:
        self._random = nullcontext() if seed is None else PrivateRandom(seed, self.device)

    @contextmanager
    def acting(self) -> Iterator[None]:
        with torch.no_grad(), set_interaction_type(self.policy_spec.exploration), self._random:
            yield

    @contextmanager
    def rollout(self, columns: Columns) -> Iterator[Act]:
        with self.acting():
            yield self.bind(columns)

    def bind(self, columns: Columns) -> Act:
        function, device, from_tensor = self._function, self.device, self._arrays.from_tensor
        on_host = self._arrays.device is None and device == CPU
        send: Any = torch.from_numpy if on_host else lambda array: torch.as_tensor(array).to(device)
        observation_keys = list(self.policy_spec.observations)
        only_key = observation_keys[0] if len(observation_keys) == 1 else None
        reads = [(key, columns[key]) for key in self.call.reads]
        actions = [(key, columns[key]) for key in self.policy_spec.actions]
        only_action = actions[0][1] if len(actions) == 1 else None
        writes = [*actions, *((key, columns[key]) for key in self._recorded)]

        def act(t: int, observation: list[Array]) -> list[Array]:
            if only_key:
                inputs = {only_key: send(observation[0])}
            else:
                inputs = dict(zip(observation_keys, map(send, observation), strict=True))
            for key, column in reads:
                inputs[key] = torch.as_tensor(column[t]).to(device, copy=True)
            outputs = function(inputs)
            if not self._checked:
                check_outputs(outputs, self.policy_spec.actions, len(observation[0]))
                self._checked = True
            for key, column in writes:
                value = outputs[key]
                if type(value) is np.ndarray or not isinstance(value, torch.Tensor):
                    value = torch.as_tensor(value)
                elif value.dtype is torch.bfloat16:  # numpy has no such type
                    value = value.float()
                column[t] = value.numpy() if on_host else from_tensor(value)
            return [only_action[t]] if only_action is not None else [column[t] for _, column in actions]

        return act
