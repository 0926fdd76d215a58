"""Flattens a batch into steps, and finds the runs in which one step leads to the next."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from collectors.replay.layout import (
    IS_INIT,
    MASK,
    REWARD,
    TERMINATED,
    TRAJ_IDS,
    TRUNCATED,
    Arrays,
    Field,
    Key,
    Layout,
    missing,
)


class Steps(NamedTuple):
    """A batch's unmasked steps, env after env. The lists follow the layout's order."""

    observations: list[np.ndarray]
    successors: list[np.ndarray]
    columns: list[np.ndarray]
    ends: np.ndarray  # the last step of each run
    envs: np.ndarray  # the rows that have a step
    firsts: np.ndarray  # each of those rows' first step
    lasts: np.ndarray
    done: np.ndarray
    is_init: np.ndarray
    traj_ids: np.ndarray


def split(arrays: Arrays, layout: Layout, keep: int | None = None) -> Steps | None:
    """Check a batch against the layout, and take at most its last `keep` steps. None if it has no step."""
    if REWARD not in arrays:
        raise missing(REWARD, arrays)
    lead = arrays[REWARD].shape[:2]
    if len(lead) < 2:
        raise ValueError(f"a batch's arrays must be [envs, time, ...], but next.reward is {list(lead)}")
    rows, time = lead
    count = rows * time

    def flat(key: Key, field: Field) -> np.ndarray:
        array = arrays.get(key)
        if array is None:
            raise missing(key, arrays)
        if array.shape != lead + field.shape or (array.dtype != field.dtype and key != REWARD):
            raise ValueError(
                f"the batch has {'.'.join(key)} {array.dtype}{list(array.shape)}, but {field} is expected "
                f"after [envs, time] = {list(lead)}; one buffer or dataset holds one kind of data"
            )
        return array.reshape((count, *field.shape))

    observations = [flat(field.key, field) for field in layout.observations]
    successors = [flat(("next", *field.key), field) for field in layout.observations]
    columns = [flat(field.key, field) for field in layout.columns]
    is_init = arrays[IS_INIT].reshape(count) if IS_INIT in arrays else np.zeros(count, bool)
    traj_ids = arrays[TRAJ_IDS].reshape(count) if TRAJ_IDS in arrays else np.zeros(count, np.int64)
    if count == 0:
        return None
    done = (arrays[TERMINATED] | arrays[TRUNCATED]).reshape(count)

    if MASK in arrays or (keep is not None and count > keep):
        kept = np.flatnonzero(arrays[MASK]) if MASK in arrays else np.arange(count)
        kept = kept[-(keep or count) :]
        if len(kept) == 0:
            return None
        observations, successors, columns = (
            [a[kept] for a in g] for g in (observations, successors, columns)
        )
        done, is_init, traj_ids = done[kept], is_init[kept], traj_ids[kept]
        envs, firsts = np.unique(kept // time, return_index=True)
        lasts = np.append(firsts[1:], len(kept)) - 1
        cut = done | (np.diff(kept, append=0) != 1)
    else:
        envs, firsts, lasts = np.arange(rows), np.arange(0, count, time), np.arange(time - 1, count, time)
        cut = done.copy()

    cut[lasts] = True
    if time > 1:
        cut[:-1] |= is_init[1:] | (traj_ids[1:] != traj_ids[:-1])
        # Flags alone are not trusted: a successor is dropped only if the very same bytes follow it.
        for observation, successor in zip(observations, successors, strict=True):
            cut[differing(successor[:-1], observation[1:])] = True
    if layout.frame_stack > 1:
        for field, observation, successor in zip(layout.observations, observations, successors, strict=True):
            if field.stacked and len(differing(successor[:, :-1], observation[:, 1:])):
                raise ValueError(
                    f"frame_stack={layout.frame_stack}, but {field} does not slide by one frame per step, "
                    "oldest first; use frame_stack=1"
                )
    ends = cut.nonzero()[0]
    return Steps(observations, successors, columns, ends, envs, firsts, lasts, done, is_init, traj_ids)


_NONE = np.empty(0, np.int64)


def differing(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Indices, perhaps repeated, of the rows that differ in any bit (so NaN equals NaN, and -0 is not 0)."""
    if a.nbytes <= 8192 and a.tobytes() == b.tobytes():
        return _NONE
    a, b = _words(a), _words(b)
    if a.shape[1] > 64:
        return (a != b).any(axis=1).nonzero()[0]
    return (a != b).ravel().nonzero()[0] // a.shape[1]  # numpy reduces short rows slowly


def _words(array: np.ndarray) -> np.ndarray:
    rows = array.reshape(len(array), -1)
    if rows.strides[1] != rows.itemsize:
        rows = rows.copy()
    nbytes = rows.shape[1] * rows.itemsize
    return rows.view(f"u{min(nbytes & -nbytes, 8)}")
