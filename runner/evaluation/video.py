"""Records an episode of a trained policy."""

from pathlib import Path

from collectors.errors import InputError
from collectors.runtime.imports import import_extra
from collectors.runtime.seeding import Seeds
from runner.evaluation.loading import TrainedPolicy, TrainedRun


def record_video(run: TrainedRun, path: Path, seed: int, max_steps: int) -> None:
    imageio = import_extra("imageio", "video")
    import_extra("imageio_ffmpeg", "video")
    policy = TrainedPolicy(run, run.config.eval.deterministic)
    with policy.make_env() as env:
        if "rgb_array" not in env.metadata.get("render_modes", ["rgb_array"]):
            raise InputError(f"{run.evaluation_env.recipe.id} cannot render to rgb_array; leave out --video")
    path.parent.mkdir(exist_ok=True)
    Seeds(seed).seed_process(0)
    with policy.make_env(render_mode="rgb_array") as env:
        observation, _ = env.reset(seed=seed)
        with imageio.get_writer(path, fps=env.metadata.get("render_fps", 30), macro_block_size=2) as video:
            video.append_data(env.render())
            for _ in range(max_steps):
                observation, _, terminated, truncated, _ = env.step(policy(observation))
                video.append_data(env.render())
                if terminated or truncated:
                    break
