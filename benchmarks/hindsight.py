"""Success rates on two goal envs, with and without hindsight replay."""

import tempfile
from collections.abc import Iterator
from functools import partial

from stable_baselines3.common.envs import BitFlippingEnv

import runner
from collectors import EnvRecipe

HEAD = "| Task | Algorithm | Frames | `hindsight=future` | Without |\n|---|---|--:|---|---|"
SEEDS = range(3)
COMMON = "device=cpu logger=none checkpoint.keep=0 eval.episodes=100 eval.every_frames=0"
FETCH = "gymnasium_robotics:FetchReach-v4"
TASKS = {  # the algorithm, overrides, and any env that has no id
    "Flipping 10 bits": ("DQN", "total_frames=40000", partial(BitFlippingEnv, n_bits=10)),
    "FetchReach-v4": (
        "SAC",
        f"env=gym env.id={FETCH} total_frames=4000 algo.init_random_frames=1000 algo.lr=1e-3 algo.gamma=0.95 "
        "algo.hidden=[64,64] algo.initial_alpha=0.1 algo.normalize_observations=true eval.num_envs=4",
        None,
    ),
}


def run() -> Iterator[str]:
    EnvRecipe(FETCH).spaces()  # if it cannot be built, say so before any training
    for task, (algorithm, overrides, env) in TASKS.items():
        cells = []
        for strategy in ("future", "null"):
            arguments = f"{COMMON} algo={algorithm.lower()} {overrides} algo.replay.hindsight={strategy}"
            summaries = []
            for seed in SEEDS:
                with tempfile.TemporaryDirectory() as folder:
                    result = runner.train(*arguments.split(), f"seed={seed}", env=env, folder=folder)
                summaries.append(result.summary)
            cells.append(", ".join(f"{summary['eval/success_rate']:.0%}" for summary in summaries))
        yield f"| {task} | {algorithm} | {summaries[0]['frames']:,} | {' | '.join(cells)} |"
