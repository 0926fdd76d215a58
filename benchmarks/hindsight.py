"""Success rates on goal envs, with and without hindsight replay."""

import tempfile
from collections.abc import Iterator

from stable_baselines3.common.envs import BitFlippingEnv

import runner
from collectors import EnvRecipe

HEAD = "| Task | Algorithm | Frames | `hindsight=future` | Without |\n|---|---|--:|---|---|"
SEEDS = range(3)
COMMON = "device=cpu logger=none checkpoint.keep=0 eval.episodes=100 eval.every_frames=0"
FETCH = "gymnasium_robotics:FetchReach-v4"


class RandomGoalBits(BitFlippingEnv):
    """A new goal for each episode, as in the paper. The parent's one goal can be found by chance."""

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed, options=options)
        self.desired_goal = self._obs_space.sample()
        return {**observation, "desired_goal": self.desired_goal.copy()}, info


TASKS = {  # the algorithm, overrides, and any env that has no id
    "10 bits, a random goal": ("DQN", "total_frames=40000", RandomGoalBits),
    "10 bits, always all ones": ("DQN", "total_frames=40000", BitFlippingEnv),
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
