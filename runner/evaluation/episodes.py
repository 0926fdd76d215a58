"""Raw returns and lengths of episodes, which span batches that may each come from a different worker."""

import numpy as np
import torch
from tensordict import TensorDict


def per_step(tensor: torch.Tensor) -> np.ndarray:
    """An `[envs, time]` or `[envs, time, 1]` entry of a batch, as an `[envs, time]` array."""
    return tensor.numpy(force=True).reshape(tensor.shape[:2])


class EpisodeTracker:
    def __init__(self, num_envs: int) -> None:
        self.running = np.zeros((num_envs, 2))  # each env's return and length so far

    def add_batch(self, batch: TensorDict, envs: np.ndarray) -> np.ndarray:
        after, mask = batch.get("next"), batch.get("collector").get("mask", None)
        flags = per_step(batch.get("is_init")), per_step(after.get("done"))
        return self.add(envs, per_step(after.get("reward")), *flags, None if mask is None else per_step(mask))

    def add(
        self,
        envs: np.ndarray,
        reward: np.ndarray,
        is_init: np.ndarray,
        done: np.ndarray,
        mask: np.ndarray | None,
    ) -> np.ndarray:
        """The `[episodes, 2]` returns and lengths that end in these `[envs, time]` steps, row by row.

        Totals restart at `is_init` and not after `done`, which drops an episode that a worker's restart cut.
        """
        steps = np.ones((*reward.shape, 2))
        steps[..., 0] = reward
        if mask is not None:
            steps[~mask] = 0
            is_init, done = is_init & mask, done & mask
        totals = steps.cumsum(axis=1)
        totals += self.running[envs, None]
        if is_init.any():
            start = np.maximum.accumulate(np.where(is_init, np.arange(reward.shape[1]), -1), axis=1)
            before_start = (totals - steps)[np.arange(len(envs))[:, None], start]
            totals -= np.where(start[..., None] >= 0, before_start, 0)
        self.running[envs] = totals[:, -1]
        return totals[done]
