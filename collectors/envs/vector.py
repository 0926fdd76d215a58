"""Vector envs in each autoreset mode, over numpy arrays or over tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from collectors.batches.arrays import Array, Arrays, DeviceArrays, HostArrays
from collectors.batches.layout import ACTION, BOOL, FLOAT32, OBSERVATION, Key
from collectors.envs.actions import to_env_dtype
from collectors.envs.backends.rsl_rl import RslRlEnv
from collectors.envs.env_log import EnvLog
from collectors.envs.foreign import comes_from
from collectors.envs.interface import Ends, name_of, no_attribute
from collectors.envs.results import REWARD, TERMINATED, TRUNCATED
from collectors.envs.spaces import FlatSpace
from collectors.envs.vector_results import VectorChecks
from collectors.errors import SetupError
from collectors.runtime.devices import CPU, canonical

_FINAL = "info['final_obs'] of step"
_ALE_GAME_INFO = ("lives", "frame_number", "episode_frame_number")


def require_whole_batches(batch_size: Any, num_envs: int) -> None:
    """EnvPool and ALE can return only the first few envs to finish a step."""
    if batch_size not in (0, num_envs):
        raise SetupError(
            f"batch_size={batch_size} is not supported, as every env steps at every step; leave it out. So "
            "that slow envs hold up no others, use collector=multiasync or MultiAsyncCollector"
        )


class VectorEnvs:
    def __init__(self, env: VectorEnv, cuts_episodes: bool, first: int = 0, name: str | None = None) -> None:
        """`first` is the collector's index for the first env, and `name` is for messages."""
        self._env: Any = env
        self._core: Any = env.unwrapped
        self.count = env.num_envs
        self.arrays: Arrays = HostArrays()
        self.observations = FlatSpace(env.single_observation_space, OBSERVATION)
        self.actions = FlatSpace(env.single_action_space, ACTION)
        # The attribute comes first, since instances of one class may share their metadata dict.
        mode = getattr(self._core, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._holds_envs = isinstance(self._core, SyncVectorEnv | AsyncVectorEnv)
        self._is_envpool = comes_from(self._core, "envpool")
        self._is_ale = comes_from(self._core, "ale_py")
        if self._is_envpool or self._is_ale:
            core: Any = self._core
            require_whole_batches(
                core.config["batch_size"] if self._is_envpool else core.batch_size, self.count
            )
        self._cuts_episodes = cuts_episodes
        # An env that ignores `reset_mask` resets every row without a word, so it is sent only to those known
        # to obey it. Vector wrappers count on the reset step, as does AsyncVectorEnv without shared memory.
        obeys_mask = self._mode is AutoresetMode.DISABLED or (
            (self._holds_envs or self._is_envpool or self._is_ale)
            and env is self._core
            and (self._mode is AutoresetMode.SAME_STEP or getattr(env, "shared_memory", True))
        )
        if cuts_episodes and not obeys_mask:
            limit = "max_num_frames_per_episode" if self._is_ale else "max_episode_steps"
            raise SetupError(
                f"max_frames_per_traj needs to reset single envs, which {type(env).__name__} cannot do; "
                f"set the env's own {limit} instead"
            )
        # For a compiled env a second call costs more than the step that it would save.
        resets_by_mask = obeys_mask and (self._holds_envs or cuts_episodes)
        self.spends_step_on_reset = self._mode is AutoresetMode.NEXT_STEP and not resets_by_mask
        self._checks = VectorChecks(name or name_of(env), self.observations, first, self.count)
        self._flat = (self.count,)
        self._reward_dtype: Any = None  # the last that was found to hold numbers
        self._info: Any = {}
        self._ended: Array = None
        self._after_reset: list[Array] = []
        self._absent: dict[tuple[Any, ...], Array] = {}

    def _leaves(self, method: str, observation: Any, among: Array = None) -> list[Array]:
        copy, checks = self.arrays.copy, self._checks
        if not self.observations.nested:
            rule = checks.rules[0]
            return [copy(checks.rows(method, rule, observation, among), rule.dtype)]
        pairs = zip(checks.rules, checks.split(method, observation), strict=True)
        return [copy(checks.rows(method, rule, leaf, among), rule.dtype) for rule, leaf in pairs]

    def reset(self, seeds: Sequence[int | None] | None = None) -> list[Array]:
        seed: Any = None
        if seeds and seeds[0] is not None and not self._is_envpool:  # EnvPool is seeded when it is built
            seed = list(seeds) if self._holds_envs else np.array(seeds) if self._is_ale else seeds[0]
        observation = self._checks.unpack("reset", self._env.reset(seed=seed))[0]
        first = self._checks.split("reset", observation)[0]
        if isinstance(first, torch.Tensor):
            self.arrays = DeviceArrays(canonical(first.device))
        self._to_env = [to_env_dtype(space, self.arrays) for space in self.actions.spaces]
        return self._leaves("reset", observation)

    def step(self, action: list[Array]) -> tuple[list[Array], Any, Ends | None]:
        arrays = self.arrays
        if self.actions.nested:
            sent = self.actions.join(
                [to_env(leaf) for to_env, leaf in zip(self._to_env, action, strict=True)]
            )
        else:
            sent = self._to_env[0](action[0])
        leaves, reward, terminated, truncated, self._info = self._result(self._env.step(sent))
        if not (arrays.any(terminated) or arrays.any(truncated)):
            self._ended = None
            return leaves, reward, None
        ends = arrays.copy(terminated, BOOL), arrays.copy(truncated, BOOL)
        if self._mode is AutoresetMode.SAME_STEP:
            self._ended, self._after_reset = ends[0] | ends[1], leaves
            leaves = self._with_final(leaves)
        return leaves, reward, ends

    def _result(self, result: Any) -> tuple[list[Array], Array, Array, Array, Any]:
        arrays, checks = self.arrays, self._checks
        checks.step += 1
        observation, reward, terminated, truncated, info = checks.unpack("step", result)
        leaves = self._leaves("step", observation)
        if not (
            type(reward) is type(terminated) is type(truncated) is type(leaves[0])
            and reward.shape == terminated.shape == truncated.shape == self._flat
            and terminated.dtype is truncated.dtype is (BOOL if arrays.device is None else torch.bool)
            and reward.dtype is self._reward_dtype
        ):
            reward = checks.rows("step", REWARD, reward)
            self._reward_dtype, reward = reward.dtype, arrays.copy(reward, FLOAT32)
            terminated = arrays.copy(checks.rows("step", TERMINATED, terminated), BOOL)
            truncated = arrays.copy(checks.rows("step", TRUNCATED, truncated), BOOL)
        return leaves, reward, terminated, truncated, info

    def _with_final(self, leaves: list[Array]) -> list[Array]:
        final, lacking = (self._info or {}).get("final_obs"), self._ended
        if isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object):
            leaves, lacking = self._with_final_rows(leaves, final)
            if lacking is None:
                return leaves
        elif final is not None:
            pairs = zip(self._leaves(_FINAL, final, self._ended), leaves, strict=True)
            return [self.arrays.where(self._ended, last, leaf) for last, leaf in pairs]
        self._checks.suspect(
            lacking,
            "step() ended an episode, but info['final_obs'] is None or missing; return the final observation "
            "there, or correct the env's metadata['autoreset_mode']",
            lacking,
        )
        return leaves

    def _with_final_rows(self, leaves: list[Array], final: Any) -> tuple[list[Array], Array]:
        """From an observation or None for each env. Also gives the envs that may have ended with none."""
        arrays, checks = self.arrays, self._checks
        if len(final) != self.count:
            raise checks.error(f"info['final_obs'] has {len(final)} entries; give one for each env")
        leaves = [arrays.copy(leaf, rule.dtype) for leaf, rule in zip(leaves, checks.rules, strict=True)]
        if arrays.device is None:
            for index in self._ended.nonzero()[0].tolist():
                for position, value in enumerate(checks.observation(_FINAL, final[index], index)):
                    leaves[position][index] = value
            return leaves, None
        given = [index for index, row in enumerate(final) if row is not None]
        rows = [checks.split(_FINAL, final[index], index) for index in given]
        marked = arrays.copy(np.isin(np.arange(self.count), given), BOOL)
        for position, rule in enumerate(checks.rules if given else ()):
            column = list(leaves[position])
            for index, row in zip(given, rows, strict=True):
                value = row[position]
                if not (value.shape == rule.shape if isinstance(value, torch.Tensor) else rule.fits(value)):
                    raise checks.misfit(_FINAL, rule, value, index)
                column[index] = torch.as_tensor(value).to(arrays.device)
            last = arrays.copy(checks.rows(_FINAL, rule, torch.stack(column), self._ended), rule.dtype)
            leaves[position] = arrays.where(self._ended, last, leaves[position])
        return leaves, self._ended & ~marked

    def info(self, name: str, missing: np.ndarray) -> Any:
        arrays, info = self.arrays, self._info or {}
        kind = missing.shape, missing.dtype, missing.tobytes()
        if (absent := self._absent.get(kind)) is None:  # kept, as sending it to a device would be a wait
            rows = np.broadcast_to(missing, (self.count, *missing.shape))
            absent = self._absent[kind] = arrays.copy(rows.copy(), missing.dtype)
        values = self._entry(info, name, missing, absent)
        if self._ended is None:
            return values
        # Where an episode has ended, the rest of `info` is the next one's.
        if "final_info" in info:
            return arrays.where(self._ended, self._entry(info["final_info"], name, missing, absent), values)
        if self._is_ale and name in _ALE_GAME_INFO:
            return arrays.where(self._ended, absent, values)
        return values

    def _entry(self, info: Any, name: str, missing: np.ndarray, absent: Array) -> Array:
        arrays = self.arrays
        if isinstance(info, list | np.ndarray):  # a dict or None for each env
            info = {name: [(one or {}).get(name) for one in info]}
        found = info.get(name)
        if found is None:
            return absent
        if isinstance(found, list) or (isinstance(found, np.ndarray) and found.dtype == object):
            found = np.array([missing if one is None else one for one in found], missing.dtype)
        found = arrays.copy(found, missing.dtype)
        if absent.ndim == 1 and found.shape in ((), (self.count, 1)):  # one for all the envs, or a column
            found = found.reshape(-1) + arrays.zeros(self.count, missing.dtype)
        if found.shape != absent.shape:
            raise ValueError(f"info[{name!r}] does not have the shape {tuple(absent.shape)}")
        if f"_{name}" not in info:
            return found
        return arrays.where(arrays.copy(info[f"_{name}"], BOOL), found, absent)

    def restart(self, ended: Array, observation: list[Array]) -> list[Array]:
        if self.spends_step_on_reset:
            return observation
        if self._ended is not None:  # these rows have reset themselves
            observation, ended = self._after_reset, ended & ~self._ended
            if not (self._cuts_episodes and self.arrays.any(ended)):
                return observation
        first = self._checks.unpack("reset", self._env.reset(options={"reset_mask": ended}))[0]
        if self._is_envpool:  # it returns the reset rows alone
            for leaf, rows in zip(observation, self.observations.split(first), strict=True):
                leaf[ended] = rows
            return observation
        pairs = zip(self._leaves("reset", first, ended), observation, strict=True)
        return [self.arrays.where(ended, new, leaf) for new, leaf in pairs]

    def check_rollout(self, batch: Mapping[Key, Array]) -> None:
        self._checks.settle()
        if self.arrays.device in (None, CPU):  # elsewhere the host would have to wait for the device
            self._checks.bounds(batch)

    @property
    def capturable_layers(self) -> Mapping[str, object]:
        layers = [self._env]
        while isinstance(layers[-1], VectorWrapper):
            layers.append(layers[-1].env)
        kinds = {type(layer) for layer in layers} - {VectorWrapper}
        if not all(vars(kind).get("capturable") is True for kind in kinds):  # a subclass says so itself
            return {}
        return {"env" + ".env" * depth: layer for depth, layer in enumerate(layers)}

    def error_at(self, step: int, problem: str, index: int) -> Exception:
        self._checks.step = step
        return self._checks.error(problem, index)

    def take_checks(self) -> Any:
        return self._checks.take()

    def restore_checks(self, noted: Any) -> None:
        self._checks.restore(*noted)

    def take_log(self) -> EnvLog | None:
        return self._core.take_log() if isinstance(self._core, RslRlEnv) else None

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        owner = self._owner(name)
        if owner is None:
            return list(self._core.call(name, *args, **kwargs))
        value = getattr(owner, name)
        return [value(*args, **kwargs) if callable(value) else value]

    def set_attr(self, name: str, value: Any) -> None:
        owner = self._owner(name)
        if owner is None:
            self._core.set_attr(name, [value] * self.count)
        else:
            setattr(owner, name, value)

    def _owner(self, name: str) -> Any:
        """None for the envs inside; else the vector env, or the outermost of its wrappers that has `name`."""
        # Ask first, since an AsyncVectorEnv's processes end at any exception.
        if self._holds_envs and all(self._core.call("has_wrapper_attr", name)):
            return None
        simulator = self._core.layers if isinstance(self._core, RslRlEnv) else []
        for layer in () if self._holds_envs else (*simulator, self._core):
            if hasattr(layer, name):
                return layer
        layer = self._env
        while isinstance(layer, VectorWrapper):
            if hasattr(layer, name):
                return layer
            layer = layer.env
        raise no_attribute(name)

    def close(self) -> None:
        # Let go of it: ALE's threads last as long as it does, and it complains if it is alive at exit.
        env, self._env, self._core = self._env, None, None
        env.close()
