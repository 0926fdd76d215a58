"""What a policy is trained or scored on, and the one comparison of two such tasks. It imports no torch."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from collectors.errors import InputError

NOT_OF_THE_TASK = ("device", "render_mode")  # among an env's kwargs

# What is found by looking at the env.
OBJECT = "object"  # the digest of an env that was given as one
OBSERVATION_SPACE, OBSERVATION_BOUNDS = "observation space", "observation bounds"
OBSERVATION_ORDER, ACTION_SPACE = "order of observation entries", "action space"
NORMALIZATION = "normalising wrapper"
# A policy acts rightly only where these are as it learned them. Bounds of observations may differ, as a
# larger maze's do.
OF_THE_POLICY = (OBSERVATION_SPACE, ACTION_SPACE, NORMALIZATION)


@dataclass(frozen=True)
class Task:
    settings: dict[str, str] = field(default_factory=dict)  # the env's id, arguments and wrappers, and limits
    found: dict[str, str] = field(default_factory=dict)  # an older run lacks what it did not record
    named: bool = False  # by `env_name=`, which then says what the object is

    @classmethod
    def of(cls, config: Mapping[str, Any], evaluated: bool) -> Self:
        """From dotted keys: training's `env`, or with `eval.env` over it and how episodes are played."""
        kwargs = _kwargs(config, "env.kwargs.")
        own = {"id": config.get("env.id") or "", "wrappers": config.get("env.wrappers", [])}
        if (repeat := config.get("env.action_repeat", 1)) != 1:  # an older run's task has no such entry
            own["action_repeat"] = repeat
        step_limits = [config.get("collector.max_frames_per_traj")]
        if evaluated:
            over = _kwargs(config, "eval.env.kwargs.")
            replaced = {name.partition(".")[0] for name in over}
            kwargs = {name: x for name, x in kwargs.items() if name.partition(".")[0] not in replaced} | over
            own |= {name: x for name in own if (x := config.get(f"eval.env.{name}")) is not None}
            own["deterministic"] = config.get("eval.deterministic", True)
            own["eval.num_envs"] = config.get("eval.num_envs")
            if (opponent := config.get("eval.opponent", "random")) != "random":
                own["opponent"] = opponent
            step_limits.append(config.get("eval.max_steps"))
        own["max_steps"] = min((x for x in step_limits if isinstance(x, int | float)), default=None)
        own |= {f"kwargs.{name}": value for name, value in kwargs.items()}
        return cls({name: _text(value) for name, value in own.items()})


def differences(then: Task, now: Task) -> dict[str, tuple[str, str]]:
    """Both values of all that is known to differ."""
    pairs = {
        name: (then.settings.get(name, "default"), now.settings.get(name, "default"))
        for name in then.settings | now.settings
    }
    pairs |= {name: (value, now.found[name]) for name, value in then.found.items() if name in now.found}
    if then.named and now.named:
        pairs.pop(OBJECT, None)
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def require_fit(
    trained: Task, now: Task, env: str, remedy: str, facts: Iterable[str] = OF_THE_POLICY
) -> None:
    """Refuses a task on which the policy of `trained` would act wrongly. `env` is what to call it."""
    different = differences(trained, now)
    for name in filter(different.__contains__, facts):
        then, here = different[name]
        raise InputError(f"{env} has the {name} {here}, but the policy is trained for {then}; {remedy}")


def _kwargs(config: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {
        name: value
        for key, value in config.items()
        if key.startswith(prefix) and (name := key.removeprefix(prefix)) not in NOT_OF_THE_TASK
    }


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(_sorted(value), default=str, ensure_ascii=False)


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _sorted(value[key]) for key in sorted(value, key=str)}
    return [_sorted(item) for item in value] if isinstance(value, list | tuple) else value
