"""Under an action mask: random actions that are legal, and the check that every action is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from collectors.batches.arrays import Array
from collectors.batches.layout import ACTION, INT64, MASK, OBSERVATION, Key
from collectors.envs.action_masks import ActionMask
from collectors.envs.interface import Envs
from collectors.envs.results import shown
from collectors.policy.actor import Act, Columns


def random_legal(mask: ActionMask, envs: Envs, streams: Sequence[np.random.Generator], column: Array) -> Act:
    """Fills the `[time, envs, ...]` actions, each drawn uniformly from those that are legal then."""
    drawn = [stream.integers(2**62, size=(len(column), len(mask.counts))) for stream in streams]
    tickets, leaf = envs.arrays.copy(np.stack(drawn, 1), INT64), envs.observations.paths.index((mask.entry,))
    choices = list(enumerate(zip(mask.starts, mask.offsets, mask.counts, strict=True)))

    def act(t: int, observation: list[Array]) -> list[Array]:
        chosen = tickets[t]
        for choice, (start, offset, count) in choices:
            legal_so_far = observation[leaf][:, offset : offset + count].cumsum(1)
            rank = chosen[:, choice, None] % legal_so_far[:, -1:].clip(1)
            chosen[:, choice] = start + (legal_so_far <= rank).sum(1) % count  # with none legal, the first
        column[t] = chosen.reshape(column.shape[1:])
        return [column[t]]

    return act


class LegalityCheck:
    """Stops an illegal action before it is sent; for a tensor env, before its batch is used.

    So a state with no legal action is an error only if the episode goes on from it.
    """

    def __init__(self, mask: ActionMask, envs: Envs) -> None:
        self._mask, self._envs, self._key = mask, envs, (*OBSERVATION, mask.entry)
        self._steps = 0
        self._starts, self._counts, self._offsets = map(np.array, (mask.starts, mask.counts, mask.offsets))

    def guarding(self, act: Act, columns: Columns) -> Act:
        if self._envs.arrays.device is not None:  # the host would wait for the device at each step
            return act
        masks, real = columns[self._key], columns.get(MASK)

        def checked(t: int, observation: list[Array]) -> list[Array]:
            action = act(t, observation)
            wrong = self._illegal(masks[t], action[0], self._starts, self._counts, self._offsets)
            if np.count_nonzero(wrong := wrong if real is None else wrong & real[t]):
                env = int(wrong.argmax())
                raise self._error(masks[t, env], action[0][env], env, t)
            return action

        return checked

    def finish(self, batch: Mapping[Key, Array]) -> None:
        """After each rollout, with its `[envs, time]` arrays."""
        masks, actions, arrays = batch[self._key], batch[ACTION], self._envs.arrays
        if arrays.device is not None:
            limits = (arrays.copy(x, INT64) for x in (self._starts, self._counts, self._offsets))
            wrong = self._illegal(masks, actions, *limits)
            if (wrong := wrong & batch[MASK] if MASK in batch else wrong).any():
                t, env = wrong.T.nonzero()[0].tolist()
                raise self._error(masks[env, t].numpy(force=True), actions[env, t], env, t)
        self._steps += masks.shape[1]

    @staticmethod
    def _illegal(masks: Array, actions: Array, starts: Array, counts: Array, offsets: Array) -> Array:
        take: Any = torch.take_along_dim if isinstance(masks, torch.Tensor) else np.take_along_axis
        index = actions.reshape(*masks.shape[:-1], -1) - starts
        inside = index % counts
        return ~(take(masks, inside + offsets, -1) & (inside == index)).all(-1)

    def _error(self, flags: np.ndarray, action: Array, env: int, t: int) -> Exception:
        mask = self._mask
        empty = [i for i, part in enumerate(np.split(flags, mask.offsets[1:])) if not part.any()]
        if empty:
            choice = f" for choice {empty[0]}" * (len(mask.counts) > 1)
            problem = (
                f"there is no legal action{choice}, as {mask.source} is all zeros or missing, but the "
                "episode has not ended; end it, or allow an action that does nothing"
            )
        else:
            problem = f"the policy chose {shown(action)}, which {mask.source} forbids; make it obey the mask"
        return self._envs.error_at(self._steps + t, problem, env)
