"""An env by its id, with the backend that steps it."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from importlib.util import find_spec
from types import FunctionType, ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from collectors.envs.backends.jax import JaxEnv
from collectors.envs.backends.pettingzoo import find_factory, require_parallel, shared_spaces, wrapped
from collectors.envs.backends.rsl_rl import RslRlEnv, SharedSimulator, close_simulator
from collectors.envs.foreign import adopted, refuse_foreign
from collectors.envs.vector import require_whole_batches
from collectors.envs.vector_results import CheckedEnv
from collectors.errors import MissingPackageError, SetupError
from collectors.runtime.checks import require_one_of
from collectors.runtime.closing import build_all, close_env
from collectors.runtime.imports import import_extra
from collectors.runtime.seeding import Seeds

EnvSeeds = Sequence[int | None]


@dataclass(frozen=True)
class EnvRecipe:
    """Unlike a function, a recipe can build a vector env of whatever size a worker needs.

    `wrappers` apply to each env, or to the vector env under the backends that have no single envs.
    `autoreset` is for `sync` and `async`. Under `rsl_rl`, `id` is `module:factory`, and with `shared` the
    factory is called only once, in this process. Under `pettingzoo`, `id` is that too, or one from
    PettingZoo's registry, and `wrappers` are of parallel envs.
    """

    id: str
    backend: str = "separate"
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Callable[[Any], Any]] = ()
    autoreset: str = "same_step"
    spec: EnvSpec | None = field(default=None, repr=False)
    shared: SharedSimulator | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        require_one_of("backend", self.backend, ("separate", *_VECTOR_BACKENDS, "pettingzoo"))
        require_one_of("autoreset", self.autoreset.lower(), ("next_step", "same_step", "disabled"))
        if self.spec and self.backend != "pettingzoo":
            refuse_foreign(self.spec.entry_point)

    def resolved(self) -> EnvRecipe:
        """This recipe with its registry entry inside, for workers that never saw the registration."""
        if self.backend == "envpool":
            if self.id not in import_extra("envpool", "envpool").list_all_envs():
                raise SetupError(f"EnvPool has no env {self.id!r}; envpool.list_all_envs() lists its ids")
            return self
        look_up = {"rsl_rl": _look_up_factory, "pettingzoo": _look_up_parallel}.get(self.backend, _look_up)
        return self if self.spec else replace(self, spec=look_up(self.id))

    def spaces(self) -> tuple[gym.Space, gym.Space]:
        """The observation and action spaces of one env, or of one of its agents."""
        if self.backend == "pettingzoo":
            close_env(team := self.make(), self.id)
            return shared_spaces(team, self.id)
        env: Any = self.make() if self.backend in ("separate", "sync", "async") else self._vector([None], 0)
        close_env(env, self.id)
        if isinstance(env, VectorEnv):
            return env.single_observation_space, env.single_action_space
        return env.observation_space, env.action_space

    def make(self, **kwargs: Any) -> gym.Env:
        """One plain env with the spaces of this recipe, for rendering or for stepping by hand.

        These `kwargs` win over the recipe's.
        """
        renders = self.backend != "ale"
        recipe = replace(self, kwargs={**self.kwargs, **kwargs}) if renders and kwargs else self
        if self.backend == "pettingzoo":
            return recipe._parallel()
        if self.backend in ("separate", "sync", "async"):
            spec = self.resolved().spec
            if spec and _is_mujoco(spec):
                _route_mujoco_warnings()
            if spec and isinstance(spec.entry_point, FunctionType | partial):
                spec = replace(spec, entry_point=partial(_unless_foreign, spec.entry_point))
            return self._wrap(recipe._checked(gym.make, spec, disable_env_checker=True))
        from collectors.envs.one_of_vector import OneOfVector

        mode, reopens = kwargs.get("render_mode"), self.backend != "rsl_rl"
        return OneOfVector(lambda seed: recipe.make_vector([seed]), mode, renders, reopens)

    def _parallel(self) -> Any:
        spec: Any = self.resolved().spec
        try:
            env = require_parallel(self._checked(spec.entry_point), self.id)
        except ModuleNotFoundError as error:  # PettingZoo's families each have packages of their own
            raise MissingPackageError(f"{self.id} needs a package that is not installed: {error}") from None
        return reduce(lambda inner, wrapper: wrapped(inner, wrapper, self.id), self.wrappers, env)

    def make_vector(self, seeds: EnvSeeds, first: int = 0) -> VectorEnv:
        """A vector env with one env for each of `seeds`. Messages number them from `first`."""
        env = self._vector(seeds, first)
        if (count := env.num_envs) != len(seeds):
            close_env(env, self.id)
            raise SetupError(
                f"{self.id} was asked for num_envs={len(seeds)}, but has {count}; build as many as are asked "
                "for, or ask for a number that it can build (collector.num_envs and eval.num_envs in a run)"
            )
        return env

    def _vector(self, seeds: EnvSeeds, first: int) -> VectorEnv:
        if "num_envs" in self.kwargs:
            raise SetupError(
                f"{self.id}'s kwargs hold num_envs={self.kwargs['num_envs']}; set the collector's instead"
            )
        return _VECTOR_BACKENDS[self.backend](self.resolved(), seeds, first)

    def _wrap(self, env: Any) -> Any:
        return reduce(lambda inner, wrapper: wrapper(inner), self.wrappers, env)

    def _checked(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return make(*args, **{**kwargs, **self.kwargs})
        except gym.error.DependencyNotInstalled as error:
            raise MissingPackageError(f"{self.id} needs a package that is not installed: {error}") from None
        except TypeError as error:
            if "unexpected keyword argument 'num_envs'" in str(error):
                raise SetupError(
                    f"{self.id} must take num_envs under the {self.backend} backend, and build that many: "
                    f"{error}"
                ) from None
            if self.backend == "rsl_rl" and error.__traceback__ and not error.__traceback__.tb_next:
                raise SetupError(
                    f"{self.id} cannot be called with num_envs and the kwargs {dict(self.kwargs)}: {error}"
                ) from None
            if not any(repr(name) in str(error) for name in self.kwargs):
                raise
            raise SetupError(f"{self.id} does not take the kwargs {dict(self.kwargs)}: {error}") from None


def _is_mujoco(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("gymnasium.envs.mujoco")


def _route_mujoco_warnings() -> None:
    """By itself MuJoCo repeats a warning for every env, and writes a log file into the current folder."""
    mujoco = import_extra("mujoco", "mujoco")
    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(warnings.warn)


def _look_up(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    if module:
        _import_user_module(module, env_id)
    elif name.startswith("ALE/") or "NoFrameskip" in name:
        import_extra("ale_py", "atari")
    try:
        spec = gym.spec(name)
    except gym.error.Error as error:
        raise SetupError(
            f"unknown env {env_id!r}: {error} Use a registered id, or module:Id for an env of your own. "
            "A PettingZoo env needs the pettingzoo backend."
        ) from None
    if _is_mujoco(spec) and not find_spec("mujoco"):
        import_extra("mujoco", "mujoco")
    # Workers do not import the main script, so a class from there has to travel by value.
    entries = {entry: getattr(spec, entry) for entry in ("entry_point", "vector_entry_point")}
    loaded: Any = {k: load_env_creator(v) for k, v in entries.items() if str(v).startswith("__main__:")}
    return replace(spec, **loaded) if loaded else spec


def _look_up_factory(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    found = _import_user_module(module, env_id) if module and not module.startswith(".") else None
    if not callable(factory := getattr(found, name, None)):
        raise SetupError(
            f"env {env_id!r} names no class or function; under the rsl_rl backend, give module:factory, "
            "where factory(num_envs=...) returns the simulator"
        )
    return EnvSpec("factory", vector_entry_point=factory)


def _look_up_parallel(env_id: str) -> EnvSpec:
    return EnvSpec("factory", find_factory(env_id, _import_user_module))


def _import_user_module(module: str, env_id: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SetupError(
            f"env {env_id!r} cannot be imported: {error}; install it, or run from the folder that holds it"
        ) from None


def _gymnasium(kind: Callable[..., VectorEnv], recipe: EnvRecipe, seeds: EnvSeeds, first: int) -> VectorEnv:
    parts = [partial(_part, recipe, first + index, seed, os.getpid()) for index, seed in enumerate(seeds)]
    if kind is SyncVectorEnv:
        parts = [partial(lambda built: built, env) for env in build_all(parts)]
    return kind(parts, copy=False, autoreset_mode=AutoresetMode[recipe.autoreset.upper()])


def _part(recipe: EnvRecipe, index: int, seed: int | None, parent: int) -> gym.Env:
    if os.getpid() == parent:
        return CheckedEnv(recipe.make(), index)
    Seeds(seed).seed_process(0)
    return _OwnProcess(recipe.make(), index)


class _OwnProcess(CheckedEnv):
    """An env that has a process to itself, so that its seed is also that of the global generators."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            Seeds(seed).seed_process(1)
        return super().reset(seed=seed, options=options)


def _unless_foreign(create: Callable[..., Any], /, **kwargs: Any) -> Any:
    env = create(**kwargs)
    refuse_foreign(env)
    return env


def _adopt(create: Callable[..., Any], /, **kwargs: Any) -> Any:
    return adopted(create(**kwargs))


def _bare_vector(recipe: EnvRecipe, spec: EnvSpec, count: int, **defaults: Any) -> VectorEnv:
    entry: Any = spec.vector_entry_point
    create = entry if callable(entry) else load_env_creator(entry)
    spec = replace(spec, vector_entry_point=partial(_adopt, create))
    return recipe._checked(gym.make_vec, spec, count, "vector_entry_point", **defaults)


def _own_vector(recipe: EnvRecipe, count: int) -> VectorEnv:
    if recipe.spec is None or recipe.spec.vector_entry_point is None:
        raise SetupError(f"{recipe.id} has no native vector env; use the backend separate, sync or async")
    return _bare_vector(recipe, recipe.spec, count)


def _native(recipe: EnvRecipe, seeds: EnvSeeds, first: int) -> VectorEnv:
    return recipe._wrap(_own_vector(recipe, len(seeds)))


def _jax(recipe: EnvRecipe, seeds: EnvSeeds, first: int) -> VectorEnv:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the learner's GPU
    import_extra("jax", "jax")
    return recipe._wrap(JaxEnv(_own_vector(recipe, len(seeds))))


def _rsl_rl(recipe: EnvRecipe, seeds: EnvSeeds, first: int) -> VectorEnv:
    assert recipe.spec is not None
    factory: Any = recipe.spec.vector_entry_point
    open_it = partial(recipe._checked, factory, num_envs=len(seeds))
    if recipe.shared:
        return recipe._wrap(RslRlEnv(recipe.shared.get(open_it), recipe.id, closes_it=False))
    simulator = open_it()
    try:
        return recipe._wrap(RslRlEnv(simulator, recipe.id))
    except BaseException:
        close_simulator(simulator)
        raise


def _ale(recipe: EnvRecipe, seeds: EnvSeeds, first: int) -> VectorEnv:
    spec = _with_ale_vector_form(recipe)
    require_whole_batches(recipe.kwargs.get("batch_size", 0), len(seeds))

    def build(mode: AutoresetMode) -> VectorEnv:
        # Clipping is left to the learner, so that returns are the game's own scores.
        env = _bare_vector(recipe, spec, len(seeds), autoreset_mode=mode, reward_clipping=False)
        env.metadata = dict(env.metadata)  # ALE's instances share theirs
        return env

    # A wrapper that changes observations would miss the final one, which same-step mode puts in `info`.
    # Gymnasium's own say so; any other shows by its space.
    core = build(AutoresetMode.SAME_STEP)
    try:
        env = recipe._wrap(core)
        if env.single_observation_space == core.single_observation_space:
            return env
    except ValueError as error:
        if "autoreset_mode" not in str(error):
            raise
    core.close()
    return recipe._wrap(build(AutoresetMode.NEXT_STEP))


def _with_ale_vector_form(recipe: EnvRecipe) -> EnvSpec:
    spec = recipe.spec
    if spec is None or not str(spec.entry_point).startswith("ale_py"):
        raise SetupError(
            f"{recipe.id} is not an Atari game; use an id such as ALE/Pong-v5, or another backend"
        )
    if spec.vector_entry_point is not None:
        return spec
    frameskip = recipe.kwargs.get("frameskip", spec.kwargs.get("frameskip", 4))
    if not isinstance(frameskip, int):
        raise SetupError(
            f"{recipe.id} skips a random number of frames, which the ale backend cannot do; use "
            f"{spec.name}NoFrameskip-v{spec.version} or ALE/{spec.name}-v5, where the preprocessing skips 4"
        )
    # A NoFrameskip id leaves the skipping to the preprocessing, which is the vector env's.
    kwargs = {**spec.kwargs, "frameskip": 4 if "NoFrameskip" in spec.name else frameskip}
    return replace(spec, vector_entry_point="ale_py.vector_env:AtariVectorEnv", kwargs=kwargs)


def _envpool(recipe: EnvRecipe, seeds: EnvSeeds, first: int) -> VectorEnv:
    require_whole_batches(recipe.kwargs.get("batch_size", 0), len(seeds))
    envpool = import_extra("envpool", "envpool")
    chosen = [int(gym.utils.seeding.np_random()[0].integers(2**31)) if s is None else s for s in seeds]
    return recipe._wrap(recipe._checked(envpool.make_gymnasium, recipe.id, num_envs=len(seeds), seed=chosen))


_VECTOR_BACKENDS: dict[str, Callable[[EnvRecipe, EnvSeeds, int], VectorEnv]] = {
    "sync": partial(_gymnasium, SyncVectorEnv),
    "async": partial(_gymnasium, AsyncVectorEnv),
    "native": _native,
    "envpool": _envpool,
    "ale": _ale,
    "jax": _jax,
    "rsl_rl": _rsl_rl,
}
