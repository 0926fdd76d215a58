"""Records an episode of a trained policy."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from collectors import Collector
from collectors.errors import InputError
from collectors.runtime.imports import import_extra
from collectors.runtime.seeding import Seeds
from runner.evaluation.loading import TrainedPolicy, TrainedRun, policy_of


def record_video(run: TrainedRun, path: Path, seed: int, max_steps: int) -> None:
    imageio = import_extra("imageio", "video")
    import_extra("imageio_ffmpeg", "video")
    if run.simulator:
        return _record_simulator(imageio, run, path, seed, max_steps)
    policy = policy_of(run, run.config.eval.deterministic)
    with closing(policy.make_env()) as env:
        if "rgb_array" not in env.metadata.get("render_modes", ["rgb_array"]):
            raise InputError(f"{run.evaluation_env.recipe.id} cannot render to rgb_array; leave out --video")
    path.parent.mkdir(exist_ok=True)
    Seeds(seed).seed_process(0)
    with closing(policy.make_env(render_mode="rgb_array")) as env:
        observation, _ = env.reset(seed=seed)
        with imageio.get_writer(path, fps=env.metadata.get("render_fps", 30), macro_block_size=2) as video:
            video.append_data(env.render())
            for _ in range(max_steps):
                observation, ended = (_step_team if run.env.agents else _step)(env, policy, observation)
                video.append_data(env.render())
                if ended:
                    break


def _step(env: Any, policy: TrainedPolicy, observation: Any) -> tuple[Any, bool]:
    observation, _, terminated, truncated, _ = env.step(policy(observation))
    return observation, terminated or truncated


def _step_team(env: Any, policy: TrainedPolicy, observations: Any) -> tuple[Any, bool]:
    actions = policy({agent: observations[agent] for agent in env.agents})
    observations, _, terminated, truncated, _ = env.step(actions)
    return observations, all(terminated.get(agent) or truncated.get(agent) for agent in env.agents)


def _record_simulator(imageio: Any, run: TrainedRun, path: Path, seed: int, max_steps: int) -> None:
    """Whatever the simulator shows during an episode of its first env."""
    assert run.simulator is not None
    run.simulator.open_to_score(1, seed, video=True)
    count, refusal = run.simulator.num_envs, f"{run.evaluation_env.recipe.id} renders no image"
    Seeds(seed).seed_process(0)
    with Collector(
        run.evaluation_env.recipe,
        run.algorithm.policy,
        policy_state=run.algorithm.policy_state,
        num_envs=count,
        frames_per_batch=count,
        exploration_type="deterministic" if run.config.eval.deterministic else "random",
        seed=seed,
    ) as collector:
        if getattr(first := collector.call("render")[0], "ndim", 0) != 3:
            raise InputError(f"{refusal}; give it a render() that returns one, or leave out --video")
        path.parent.mkdir(exist_ok=True)
        fps = collector.call("metadata")[0].get("render_fps", 30)
        with imageio.get_writer(path, fps=fps, macro_block_size=2) as video:
            for image in _images(collector, first, max_steps):
                video.append_data(image.numpy(force=True) if isinstance(image, torch.Tensor) else image)


def _images(collector: Collector, first: Any, max_steps: int) -> Iterator[Any]:
    yield first
    for _ in range(max_steps):
        if next(collector)["next", "done"][0].item():
            return  # it shows the next episode already
        yield collector.call("render")[0]
