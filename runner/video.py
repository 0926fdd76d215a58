"""Records an episode of a trained policy."""

import importlib.util
from pathlib import Path

from runner.trained import TrainedPolicy, TrainedRun


def record_video(run: TrainedRun, path: Path, seed: int, max_steps: int) -> None:
    if not all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg"))):
        raise ImportError("recording a video needs an extra: pip install 'onecopy[video]'")
    import imageio

    path.parent.mkdir(parents=True, exist_ok=True)
    policy = TrainedPolicy(run)
    with run.recipe.make(render_mode="rgb_array") as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise ValueError(f"{run.config.env.id} cannot render to rgb_array; leave out --video")
        observation, _ = env.reset(seed=seed)
        with imageio.get_writer(path, fps=env.metadata.get("render_fps", 30), macro_block_size=2) as video:
            video.append_data(env.render())
            for _ in range(max_steps):
                observation, _, terminated, truncated, _ = env.step(policy(observation))
                video.append_data(env.render())
                if terminated or truncated:
                    break
