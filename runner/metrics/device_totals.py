"""Episode statistics of batches that are on a device. They are summed there, and read once for a row."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

MAX_UNREAD = 256  # batches
RETURN, LENGTH, SUCCESS = "train/return_mean", "train/length_mean", "train/success_rate"
LAG, FLAGGED = "train/policy_lag", "episodes with is_success"


class DeviceTotals:
    """For batches that hold every env, in order, and in which only the first step can cut an episode."""

    def __init__(self, info_keys: Sequence[str], staggered: bool = False) -> None:
        """If `staggered`, the episode that follows a reset of all the envs is partial, and is left out."""
        self._info_keys, self._staggered = info_keys, staggered
        self._ids: tuple[Tensor, Tensor] | None = None  # of each env's newest and its last partial episode
        self._names = [RETURN, LENGTH, SUCCESS, FLAGGED, LAG, *(f"train/info/{key}" for key in info_keys)]
        self._running: Tensor | None = None  # [2, envs]: each env's return and length so far
        self._unread: list[Tensor] = []

    @property
    def full(self) -> bool:
        return len(self._unread) >= MAX_UNREAD

    def add(self, batch: TensorDict, policy_version: int) -> None:
        after, origin, shape = batch.get("next"), batch.get("collector"), batch.batch_size
        done, reward = after.get("done").reshape(shape), after.get("reward").reshape(shape)
        real = origin.get("mask", None)
        real = torch.ones_like(done) if real is None else real
        counted = real & self._whole(origin.get("traj_ids")) if self._staggered else real
        done, zero = done & counted, reward.new_zeros(())
        # Chosen and never multiplied by a flag, so that an infinite reward spoils no other episode.
        steps = torch.stack([torch.where(counted, reward, zero), counted.float()])
        ends = done.sum(1, keepdim=True)
        is_open, has_ended = done.cumsum(1) - done.long() == ends, ends[:, 0] > 0
        running = torch.zeros_like(steps[..., 0]) if self._running is None else self._running
        running = torch.where(batch.get("is_init")[:, 0, 0], zero, running)
        ended = torch.where(is_open, zero, steps).sum(2) + torch.where(has_ended, running, zero)
        self._running = torch.where(is_open, steps, zero).sum(2) + torch.where(has_ended, zero, running)

        success, episodes = after.get("success"), ends.sum()
        flagged, lag = done & ~success.isnan(), (policy_version - origin.get("policy_version")) * real
        totals = [ended[0].sum(), ended[1].sum(), (flagged & (success != 0)).sum(), flagged.sum(), lag.sum()]
        counts = [episodes, episodes, episodes, episodes, real.sum()]
        for key in self._info_keys:
            values = after.get("info").get(key)
            present = real & ~values.isnan()
            totals.append(torch.where(present, values, zero).sum())
            counts.append(present.sum())
        self._unread.append(torch.stack([x.float() for x in (*totals, *counts)]))

    def _whole(self, ids: Tensor) -> Tensor:
        """An env's ids go up by the number of envs, and by more at a reset, which comes between batches."""
        partial = ids[:, 0].clone()
        if self._ids is not None:
            partial = torch.where(partial - self._ids[0] > len(ids), partial, self._ids[1])
        self._ids = ids[:, -1].clone(), partial
        return ids != partial[:, None]

    def take(self) -> dict[str, tuple[float, int]]:
        """Each metric's sum and count since the last call. This is where the host waits."""
        unread, self._unread = self._unread, []
        if not unread:
            return {}
        totals, counts = torch.stack(unread).cpu().double().sum(0).reshape(2, -1).tolist()
        return {name: (x, int(n)) for name, x, n in zip(self._names, totals, counts, strict=True)}
