"""The env and the algorithm that a config describes, for training and for loading alike."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from gymnasium.envs.registration import EnvSpec

from collectors import EnvRecipe
from collectors.errors import InputError, InputTypeError
from collectors.runtime.devices import resolve_device
from runner.algorithms.interface import Algorithm, Setup
from runner.config.saved import ORIGINAL_VALUES, is_python_env
from runner.config.schema import Config
from runner.config.typed import convert
from runner.networks.encoders import without_image_stacks

EnvFactory = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Agent:
    config: Config
    recipe: EnvRecipe
    setup: Setup
    algorithm: Algorithm


def build_agent(config: Config, env: EnvFactory | None = None, scratch_dir: Path | None = None) -> Agent:
    device, recipe = learner_device(config.device), _build_recipe(config, env)
    observation_space, action_space = recipe.spaces()
    setup = Setup(
        observation_space if config.env.image_stacks else without_image_stacks(observation_space),
        action_space,
        device,
        total_frames=config.total_frames,
        seed=config.seed,
        compile=config.compile,
        precision=config.precision,
        scratch_dir=scratch_dir,
        graphs=config.graphs,
        num_envs=config.collector.total_envs,
    )
    return Agent(config, recipe, setup, _build_algorithm(config, setup))


def learner_device(name: str) -> torch.device:
    return resolve_device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)


def name_of_env(env: EnvFactory) -> str:
    if not callable(env):
        remedy = f'the overrides "env=gym", "env.id={env}"' if isinstance(env, str) else "env=lambda: MyEnv()"
        raise InputTypeError(
            f"env must be a class or a function that builds a new env at each call, not {env!r}; use {remedy}"
        )
    return f"<{getattr(getattr(env, 'func', env), '__name__', type(env).__name__).strip('<>')}>"


def _build_recipe(config: Config, factory: EnvFactory | None) -> EnvRecipe:
    env, spec = config.env, None
    if factory is not None:
        name_of_env(factory)
        spec = EnvSpec("python", factory, vector_entry_point=factory)
    elif is_python_env(env.id):
        raise InputError(
            f"this run's env was the Python object {env.id}, which its folder cannot hold; give it again, as "
            'env= of train("resume=RUN_DIR"), load_policy or evaluate_policy'
        )
    wrappers = tuple(wrapper.partial(takes_one=True) for wrapper in env.wrappers)
    recipe = EnvRecipe(env.id, env.backend, env.kwargs, wrappers, env.autoreset, spec)
    if factory is not None and env.backend != "native":
        _require_new_envs(recipe)
    return recipe


def _require_new_envs(recipe: EnvRecipe) -> None:
    """One env that stood for many would train and score without a word, and wrongly."""
    try:
        with recipe.make() as env:
            first = env.unwrapped
    except TypeError as error:
        if "must inherit" not in str(error):
            raise
        raise InputTypeError(
            f"{error} A function that builds a vector env needs env.backend=native."
        ) from None
    with recipe.make() as env:
        if env.unwrapped is first:
            raise InputError(
                "the env function returned the same env twice; it must build a new one at each call"
            )


def _build_algorithm(config: Config, setup: Setup) -> Algorithm:
    cls = config.algo.locate()
    if not hasattr(cls, "Settings"):
        raise InputTypeError(
            f"algo._target_={config.algo.name} is not an algorithm, as it has no Settings dataclass; "
            "follow runner.algorithms.interface.Algorithm"
        )
    # A class that was written for an earlier release may be run with today's built-in file.
    known, arguments = {field.name for field in dataclasses.fields(cls.Settings)}, dict(config.algo.arguments)
    for name in arguments.keys() - known:
        if (f"algo.{name}", arguments[name]) in ORIGINAL_VALUES.items():
            del arguments[name]
    return cls(setup, convert(cls.Settings, arguments, "algo"))
