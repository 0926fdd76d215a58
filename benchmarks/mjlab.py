"""PPO on mjlab's Cartpole versus rsl_rl, with the preset's settings. It needs mjlab's environment."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

HEAD = (
    "| Seed | Return | rsl_rl's | Wall time | rsl_rl's | Ratio | CPU time | rsl_rl's | Ratio |\n"
    "|--:|--:|--:|--:|--:|--:|--:|--:|--:|"
)
TASK, SEEDS, EPISODES, SOLVED = "Mjlab-Cartpole-Balance", (1, 2, 3), 16, 49
PRESET = yaml.safe_load((Path(__file__).parents[1] / "conf/preset/ppo_mjlab.yaml").read_text())
ENVS, BATCH = PRESET["collector"]["num_envs"], PRESET["collector"]["frames_per_batch"]


def ours(seed: int, folder: str) -> Callable[[], float]:
    import runner

    on_cpu = "device=cpu", "env.kwargs.device=cpu"
    runner.train("env=mjlab", *on_cpu, "logger=none", "eval.episodes=0", f"seed={seed}", folder=folder)
    return lambda: runner.evaluate_policy(folder, episodes=EPISODES)["eval/return_mean"]


def rsl_rl(seed: int, folder: str) -> Callable[[], float]:
    import torch
    from mjlab.rl import MjlabOnPolicyRunner
    from mjlab.tasks.registry import load_rl_cfg

    from collectors.envs.mjlab import make

    torch.manual_seed(seed)
    # The rest of the preset is mjlab's own settings, but for the reward scaling, which rsl_rl lacks.
    algo = PRESET["algo"]
    settings = asdict(load_rl_cfg(TASK)) | {"logger": "tensorboard", "num_steps_per_env": BATCH // ENVS}
    settings["algorithm"] |= {"gamma": algo["gamma"], "num_mini_batches": BATCH // algo["minibatch_size"]}
    settings["algorithm"]["entropy_coef"] = algo["entropy_coef"]
    settings["actor"]["distribution_cfg"]["init_std"] = algo["initial_std"]
    for network in ("actor", "critic"):
        settings[network]["obs_normalization"] = algo["normalize_observations"]
    trainer = MjlabOnPolicyRunner(make(ENVS, TASK, "cpu"), settings, folder, "cpu")
    trainer.learn(PRESET["total_frames"] // BATCH, init_at_random_ep_len=True)

    @torch.no_grad()
    def score() -> float:
        env, policy, total = make(EPISODES, TASK, "cpu"), trainer.get_inference_policy(), 0.0
        observations = env.get_observations()
        for _ in range(env.max_episode_length):  # no episode ends sooner
            observations, rewards, _, _ = env.step(policy(observations))
            total += rewards.mean().item()
        return total

    return score


CONTENDERS = {"ours": ours, "rsl_rl": rsl_rl}


def measure(name: str, seed: int) -> dict[str, float]:
    """From the first import to the last checkpoint. Scoring comes after, as rsl_rl does none."""
    wall, cpu = time.perf_counter(), time.process_time()
    import torch

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        score = CONTENDERS[name](seed, folder)
        return {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu, "return": score()}


def side_by_side(seed: int) -> list[dict[str, Any]]:
    """Both at once, so that whatever else the machine does slows them alike."""
    with tempfile.TemporaryDirectory() as folder:
        commands = [
            [sys.executable, "-m", __name__, name, str(seed), f"{folder}/{name}"] for name in CONTENDERS
        ]
        children = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]
        if any([child.wait() for child in children]):  # noqa: C419, as each must be waited for
            raise RuntimeError(f"a run of seed {seed} failed")
        return [json.loads(Path(command[-1]).read_text()) for command in commands]


def row(seed: int, mine: dict[str, float], theirs: dict[str, float]) -> str:
    times = [f"{mine[k]:.0f} s | {theirs[k]:.0f} s | {mine[k] / theirs[k]:.2f}" for k in ("wall", "cpu")]
    met = mine["return"] >= SOLVED and mine["wall"] <= theirs["wall"]
    print(f"seed {seed} {'met' if met else 'MISSED'}: return ≥ {SOLVED}, ratio of wall times ≤ 1")
    return f"| {seed} | {mine['return']:.2f} | {theirs['return']:.2f} | {' | '.join(times)} |"


def run() -> Iterator[str]:
    import torch

    from collectors.envs.mjlab import make

    make(ENVS, TASK, "cpu").step(torch.zeros(ENVS, 1))  # compiles the kernels, which are then cached
    for seed in SEEDS:
        yield row(seed, *side_by_side(seed))


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
