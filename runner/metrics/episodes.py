"""Raw returns and lengths of episodes, which span batches that may each come from a different worker."""

import numpy as np
import torch
from tensordict import TensorDict


def per_step(tensor: torch.Tensor) -> np.ndarray:
    """An `[envs, time]` or `[envs, time, 1]` entry of a batch, as an `[envs, time]` array."""
    return tensor.numpy(force=True).reshape(tensor.shape[:2])


def real_steps(batch: TensorDict) -> np.ndarray | None:
    """None if no step can be one that an env spent on a reset."""
    mask = batch.get("collector").get("mask", None)
    return None if mask is None else per_step(mask)


def scored_steps(batch: TensorDict) -> np.ndarray:
    """`[envs, time, 4]`: reward, done, success and whether the step is real. It is one read of a device."""
    columns = [batch.get("next").get(name).reshape(batch.shape) for name in ("reward", "done", "success")]
    real = batch.get("collector").get("mask", torch.ones_like(columns[1]))
    return torch.stack([column.float() for column in (*columns, real)], -1).numpy(force=True)


def success_rate(flags: np.ndarray) -> float:
    """Of episodes' last `is_success`, which is NaN where an `info` lacked it. That is no success."""
    return float(np.mean(np.nan_to_num(flags) != 0))


class EpisodeTracker:
    def __init__(self, num_envs: int, staggered: bool = False) -> None:
        """If `staggered`, the episode that follows a reset of all the envs is partial, and is left out."""
        self._staggered = staggered
        self._newest, self._partial = np.full((2, num_envs), -2 * num_envs)  # ids of each env's episodes
        self.running = np.zeros((num_envs, 2))  # each env's return and length so far

    def add_batch(self, batch: TensorDict, envs: np.ndarray) -> np.ndarray:
        """The `[episodes, 3]` returns, lengths and success flags of the episodes that end in this batch."""
        after, mask = batch.get("next"), real_steps(batch)
        done = per_step(after.get("done")) if mask is None else per_step(after.get("done")) & mask
        ended = self.add(envs, per_step(after.get("reward")), per_step(batch.get("is_init")), done, mask)
        ended = np.column_stack([ended, per_step(after.get("success"))[done]])
        return ended[self._whole(batch, envs)[done]] if self._staggered else ended

    def _whole(self, batch: TensorDict, envs: np.ndarray) -> np.ndarray:
        """An env's ids go up by the number of envs, and by more at a reset, which comes between batches."""
        ids = per_step(batch.get(("collector", "traj_ids")))
        was_reset = ids[:, 0] - self._newest[envs] > len(self._newest)
        self._partial[envs] = np.where(was_reset, ids[:, 0], self._partial[envs])
        self._newest[envs] = ids[:, -1]
        return ids != self._partial[envs, None]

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
        Each episode is summed by itself, so that an infinite reward spoils no other.
        """
        if mask is not None:
            reward, is_init, done = np.where(mask, reward, 0), is_init & mask, done & mask
        starts = is_init.copy()
        starts[:, 0] = True
        piece = starts.cumsum() - 1
        totals = np.column_stack(
            [np.bincount(piece, reward.ravel()), np.bincount(piece, None if mask is None else mask.ravel())]
        )
        piece = piece.reshape(starts.shape)
        with np.errstate(invalid="ignore"):
            totals[piece[:, 0]] += np.where(is_init[:, :1], 0, self.running[envs])
        self.running[envs] = totals[piece[:, -1]]
        return totals[piece[done]]
