"""rl-tools on the work of one of our configs, for a window of its frames: CONFIG.yaml FIRST LAST FILE."""

import itertools
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import rltools
import yaml

from benchmarks.window import Window


def main(config: dict[str, Any], window: Window) -> None:
    algo, env_id = config["algo"], config["env"]["id"]
    name = algo["_target_"].rpartition(".")[2]
    settings = {"GAMMA": algo["gamma"], "N_WARMUP_STEPS": algo["init_random_frames"]}
    for part in ("ACTOR", "CRITIC"):
        settings |= {f"{part}_BATCH_SIZE": algo["minibatch_size"], f"{part}_HIDDEN_DIM": algo["hidden"][0]}

    def make() -> gym.Env:
        env = gym.wrappers.RescaleAction(gym.make(env_id), -1, 1)
        env.reset(seed=config["seed"])
        return env

    title = f"{name}_{env_id.partition('-')[0]}"  # under which it keeps what it has compiled
    options = {"enable_evaluation": False, "interface_name": title, "OPTIMIZER_ALPHA": algo["lr"]}
    state = getattr(rltools, name)(make, STEP_LIMIT=2 * window.last, **options, **settings).State(
        config["seed"]
    )
    for frames in itertools.count():
        if window.is_over(frames):
            return
        state.step()


if __name__ == "__main__":
    main(yaml.safe_load(Path(sys.argv[1]).read_text()), Window(*sys.argv[2:]))
