"""PettingZoo's parallel envs: finding one by its id, and checking that one policy can play all its agents."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import gymnasium as gym

from collectors.envs.foreign import comes_from
from collectors.errors import SetupError
from collectors.runtime.imports import import_extra

_IDS = (
    "give a registered id such as sisl/pursuit-v6 (pettingzoo.pprint_registry() lists them), "
    "module:Id for one that a module registers, or "
    "module:factory for a class or function that builds a parallel env"
)


def _pettingzoo() -> Any:
    return import_extra("pettingzoo", "pettingzoo")


def find_factory(env_id: str, import_module: Callable[[str, str], ModuleType]) -> Callable[..., Any]:
    pettingzoo, (module, _, name) = _pettingzoo(), env_id.rpartition(":")
    if module.startswith("."):
        raise SetupError(f"env {env_id!r} names a relative module; {_IDS}")
    if module and callable(factory := getattr(import_module(module, env_id), name, None)):
        return factory
    errors = pettingzoo.env_registry.exceptions
    try:
        return pettingzoo.spec("parallel", name).make
    except errors.PettingZooRegistryError:
        try:
            pettingzoo.spec("aec", name)
        except errors.PettingZooRegistryError:
            raise SetupError(f"unknown PettingZoo env {env_id!r}; {_IDS}") from None
    raise _takes_turns(env_id)


def _takes_turns(name: str) -> SetupError:
    return SetupError(
        f"{name} is an AEC env, whose agents take turns, and the pettingzoo backend needs a parallel one; "
        "name its module's parallel_env, or a function that returns pettingzoo.utils.aec_to_parallel(env). "
        "That conversion needs an env that changes only once every agent has acted; a turn-based game such "
        "as chess has to become a Gymnasium env with the opponent inside"
    )


def require_parallel(env: Any, name: str) -> Any:
    if isinstance(env, _pettingzoo().AECEnv):
        raise _takes_turns(name)
    if not isinstance(env, _pettingzoo().ParallelEnv):
        remedy = "leave out the pettingzoo backend" if comes_from(env, "gymnasium") else "subclass it"
        raise SetupError(f"{name} gave a {type(env).__name__}, not a pettingzoo.ParallelEnv; {remedy}")
    return env


def wrapped(env: Any, wrapper: Callable[[Any], Any], name: str) -> Any:
    kind = getattr(wrapper, "func", wrapper)
    if isinstance(kind, type) and issubclass(kind, gym.Wrapper | gym.vector.VectorWrapper):
        raise SetupError(
            f"{kind.__name__} wraps Gymnasium envs, but {name} is a PettingZoo env; use a wrapper of "
            "parallel envs, such as SuperSuit's or a subclass of pettingzoo.utils.BaseParallelWrapper"
        )
    return require_parallel(wrapper(env), f"{name} with its wrappers")


def agents_of(env: Any, name: str) -> list[Any]:
    agents = list(getattr(env, "possible_agents", ()))
    if not agents or len({*map(str, agents)}) < len(agents):
        raise SetupError(
            f"{name} has possible_agents={agents}; list there, once each, every agent that can take part"
        )
    return agents


def shared_spaces(env: Any, name: str) -> tuple[gym.Space, gym.Space]:
    """The observation and action spaces of one agent, which are those of all."""
    agents = agents_of(env, name)
    for kind in ("observation", "action"):
        groups: list[tuple[gym.Space, list[str]]] = []  # a space cannot be hashed
        for agent in agents:
            space = getattr(env, f"{kind}_space")(agent)
            if (names := next((names for known, names in groups if known == space), None)) is None:
                groups.append((space, names := []))
            names.append(str(agent))
        if len(groups) > 1:
            listed = "; ".join(f"{space} for {', '.join(names)}" for space, names in groups)
            raise SetupError(
                f"the agents of {name} share one policy, but their {kind} spaces differ: {listed}. Give them "
                "one space with a wrapper, such as SuperSuit's pad_observations_v0 or pad_action_space_v0"
            )
    return env.observation_space(agents[0]), env.action_space(agents[0])
