"""The env that a config describes: for training, and as evaluation is to see it."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, Self

import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec

from collectors import EnvRecipe
from collectors.batches.layout import ACTION, OBSERVATION
from collectors.envs.actions import with_action_bound
from collectors.envs.interface import require_distinct
from collectors.envs.mask_wrappers import with_action_mask
from collectors.envs.spaces import FlatSpace
from collectors.errors import InputError, InputTypeError
from runner.config.saved import is_python_env
from runner.config.schema import Config, EnvConfig
from runner.envs.names import name_of_env
from runner.envs.wrapper_statistics import (
    OBSERVATIONS,
    WrapperStatistics,
)
from runner.storage import random_state

EnvFactory = Callable[..., Any]

# Aids to learning in ALE and EnvPool. A game's score is taken without them.
ATARI_AIDS = ("episodic_life", "reward_clipping", "reward_clip", "terminal_on_life_loss")
# Scores from before a change to one of these say nothing about scores after it.
TASK_KEYS = (
    "env.",
    "eval.env.",
    "eval.deterministic",
    "eval.num_envs",
    "eval.max_steps",
    "collector.max_frames_per_traj",
)


@dataclasses.dataclass(frozen=True)
class Env:
    recipe: EnvRecipe
    observation_space: gym.Space
    action_space: gym.Space
    device: torch.device | None  # of a tensor env
    is_atari: bool
    statistics: WrapperStatistics
    agents: tuple[str, ...] = ()  # of a PettingZoo env

    @property
    def rows(self) -> int:
        """How many rows of a batch each copy of the env takes."""
        return len(self.agents) or 1

    @classmethod
    def inspected(cls, config: EnvConfig, factory: EnvFactory | None) -> Self:
        """Builds the env, looks at it, and closes it."""
        recipe = recipe_of(config, factory)
        try:
            found = recipe.describe(resetting=random_state.kept())
        except TypeError as error:
            if factory is None or "must inherit" not in str(error):
                raise
            raise InputTypeError(
                f"{error} A function that builds a vector env needs env.backend=native."
            ) from None
        if factory is not None and not recipe.kind.may_hold_tensors:
            require_distinct([found.env, recipe.describe().env])
        statistics = WrapperStatistics() if found.agents else WrapperStatistics.kept_by(found.env)
        if statistics.names:
            recipe = dataclasses.replace(recipe, wrappers=(*recipe.wrappers, statistics))
        core = type(found.env.unwrapped)
        is_atari = any(kind.__module__.startswith(("ale_py", "envpool.atari")) for kind in core.__mro__)
        is_atari |= core.__name__ == "AtariGymnasiumEnvPool"
        spaces = found.observation_space, found.action_space
        return cls(recipe, *spaces, found.device, is_atari, statistics, found.agents)


def recipe_of(config: EnvConfig, factory: EnvFactory | None) -> EnvRecipe:
    spec = None
    if factory is not None:
        name_of_env(factory)
        spec = EnvSpec("python", factory, vector_entry_point=factory)
    elif is_python_env(config.id):
        raise InputError(
            f"this run's env was the Python object {config.id}, which its folder cannot hold; give it again, "
            'as env= of train("resume=RUN_DIR"), load_policy or evaluate_policy'
        )
    wrappers = tuple(wrapper.partial(takes_one=True) for wrapper in config.wrappers)
    if config.action_bound is not None:
        wrappers += (functools.partial(with_action_bound, bound=config.action_bound),)
    if config.action_mask is not None:
        wrappers += (functools.partial(with_action_mask, key=config.action_mask),)
    recipe = EnvRecipe(config.id, config.backend, config.kwargs, wrappers, config.autoreset, spec)
    if config.stagger and not recipe.kind.staggers:
        raise InputError(f"env.stagger=true needs env.backend=rsl_rl, not {config.backend}; leave it out")
    return recipe


def evaluation_env(config: Config, training: Env, factory: EnvFactory | None) -> Env:
    """`eval.env` laid over `env`. Its wrappers have training's statistics, and leave them as they are."""
    wanted = evaluation_config(config, training.is_atari)
    factory = None if config.eval.env.id else factory
    env = training
    if wanted != config.env:
        try:
            with random_state.kept():
                env = Env.inspected(wanted, factory)
        except InputError as error:
            raise InputError(f"eval.env: {error}") from None
        require_same_spaces(env, training)
        if (OBSERVATIONS in env.statistics.names) != (OBSERVATIONS in training.statistics.names):
            raise InputError(
                "only one of env and eval.env has NormalizeObservation, so evaluation would not see "
                "observations as training does; put it in both env.wrappers and eval.env.wrappers"
            )
    recipe = recipe_of(wanted, factory)
    if env.statistics.names:
        recipe = dataclasses.replace(recipe, wrappers=(*recipe.wrappers, training.statistics.frozen))
    return dataclasses.replace(env, recipe=recipe)


def evaluation_config(config: Config, is_atari: bool) -> EnvConfig:
    def unaided(arguments: Any) -> dict[str, Any]:
        return {name: False if is_atari and name in ATARI_AIDS else x for name, x in arguments.items()}

    env, over = config.env, config.eval.env
    wrappers = tuple(dataclasses.replace(each, arguments=unaided(each.arguments)) for each in env.wrappers)
    return dataclasses.replace(
        env,
        id=over.id or env.id,
        kwargs=unaided(env.kwargs) | over.kwargs,
        wrappers=wrappers if over.wrappers is None else over.wrappers,
    )


def require_same_spaces(env: Env, training: Env) -> None:
    """Bounds of observations may differ, as a larger maze's do."""
    shapes = [FlatSpace(each.observation_space, OBSERVATION).fields for each in (env, training)]
    actions = [FlatSpace(each.action_space, ACTION).spaces for each in (env, training)]
    for kind, (theirs, ours) in (("observation", shapes), ("action", actions)):
        if theirs != ours:
            raise InputError(
                f"eval.env has the {kind} space {getattr(env, f'{kind}_space')}, but the policy is trained "
                f"for {getattr(training, f'{kind}_space')}; give it the same one"
            )


def max_evaluation_steps(config: Config) -> int:
    return min(config.eval.max_steps, config.collector.max_frames_per_traj or config.eval.max_steps)


def describe_task(config: Config, is_atari: bool) -> str:
    """Two scores can be compared if this is the same for both."""
    env = evaluation_config(config, is_atari)
    wrappers = [(wrapper.name, wrapper.arguments) for wrapper in env.wrappers]
    task = (
        env.id,
        env.kwargs,
        wrappers,
        config.eval.deterministic,
        max_evaluation_steps(config),
        config.eval.num_envs,
    )
    return json.dumps(_sorted(task), default=repr)


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _sorted(value[key]) for key in sorted(value, key=str)}
    return [_sorted(item) for item in value] if isinstance(value, list | tuple) else value
