"""Seeded streams of steps, and a plain list that says what a buffer should make of them."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDict


@dataclass
class Step:
    number: int  # also the action, by which a sample is traced back
    observation: dict
    successor: dict
    reward: float
    terminated: bool
    truncated: bool
    is_init: bool
    traj_id: int
    masked: bool = False
    then: "Step | None" = None  # the step that follows it directly, once that is in the buffer


def episodes(rng, numbers, longest=6, stack=1, padding="repeat", nested=False, masks=False, restarts=0.0):
    """One env's steps, for ever. Frames come from a tiny set, so that equal ones do not imply continuity."""

    def observe(frames):
        image = np.stack(frames[-stack:]) if stack > 1 else frames[-1]
        vector = rng.choice([0.0, -0.0, np.nan], 3).astype(np.float32)
        return {("image",): image, ("inner", "vector"): vector} if nested else {(): image}

    def frame():
        return np.full((2, 3), rng.integers(1, 4), np.uint8)

    while True:
        first, traj_id, length = frame(), next(numbers), rng.integers(1, longest + 1)
        frames = [first * (padding == "repeat")] * (stack - 1) + [first]
        observation = observe(frames)
        for t in range(length):
            frames.append(frame())
            successor, last, cut = observe(frames), t == length - 1, rng.random() < 0.5
            reward = float(rng.integers(-3, 4))
            yield Step(
                next(numbers), observation, successor, reward, last and not cut, last and cut, t == 0, traj_id
            )
            observation = successor
            if rng.random() < restarts:
                break
        if masks:
            yield Step(
                next(numbers),
                observation,
                observe([frame()] * stack),
                9.0,
                False,
                False,
                False,
                traj_id,
                True,
            )


def to_batch(rows):
    def column(read, dtype=None):
        return torch.from_numpy(np.array([[read(step) for step in row] for row in rows], dtype))

    batch = TensorDict(batch_size=[len(rows), len(rows[0])])
    for key in rows[0][0].observation:
        batch["observation", *key] = column(lambda s, key=key: s.observation[key])
        batch["next", "observation", *key] = column(lambda s, key=key: s.successor[key])
    batch["action"] = column(lambda s: s.number)
    batch["is_init"] = column(lambda s: [s.is_init])
    batch["next", "reward"] = column(lambda s: [s.reward], np.float32)
    batch["next", "terminated"] = column(lambda s: [s.terminated])
    batch["next", "truncated"] = column(lambda s: [s.truncated])
    batch["collector", "traj_ids"] = column(lambda s: s.traj_id)
    if any(step.masked for row in rows for step in row):
        batch["collector", "mask"] = column(lambda s: not s.masked)
    return batch


class ListModel:
    """Feeds a buffer from groups of envs, and keeps the same steps in a list."""

    def __init__(self, seed=0, groups=(2,), **stream):
        self.rng, numbers = np.random.default_rng(seed), itertools.count()
        self.groups = [[episodes(self.rng, numbers, **stream) for _ in range(size)] for size in groups]
        self.steps, self.latest = [], {}

    def batch(self, time, group=0):
        rows = [list(itertools.islice(env, time)) for env in self.groups[group]]
        for step in itertools.chain(*rows):
            if not step.masked:
                if step.traj_id in self.latest:
                    self.latest[step.traj_id].then = step
                self.latest[step.traj_id] = step
                self.steps.append(step)
        return to_batch(rows)

    def feed(self, buffer, time, group=0):
        buffer.extend(self.batch(time, group), first_env=sum(map(len, self.groups[:group])))
        return buffer

    def check(self, sample, capacity, n_step=1, gamma=0.99):
        live = {step.number: step for step in self.steps[-capacity:]}
        got = {key: value.numpy() for key, value in sample.reshape(-1).flatten_keys().items()}
        for i, number in enumerate(got["action"]):
            run = [live[number]]
            while len(run) < n_step and run[-1].then is not None:
                run.append(run[-1].then)
            for prefix, observation in (
                ("observation", run[0].observation),
                ("next.observation", run[-1].successor),
            ):
                for key, expected in observation.items():
                    actual = got[".".join((prefix, *key))][i]
                    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                    assert actual.tobytes() == expected.tobytes()
            assert abs(got["next.reward"][i, 0] - sum(s.reward * gamma**t for t, s in enumerate(run))) < 1e-5
            assert abs(got["discount"][i, 0] - (0 if run[-1].terminated else gamma ** len(run))) < 1e-6
            flags = [run[-1].terminated, run[-1].truncated, run[-1].terminated or run[-1].truncated]
            assert [got[f"next.{name}"][i, 0] for name in ("terminated", "truncated", "done")] == flags


def counting(start, stop, width=1):
    """One env's endless episode as arrays: step t observes t, takes action t and pays t."""
    t = np.arange(start, stop)[None, :, None]
    return {
        ("observation",): t.repeat(width, 2).astype(np.float32),
        ("next", "observation"): (t + 1).repeat(width, 2).astype(np.float32),
        ("action",): t[..., 0],
        ("next", "reward"): t.astype(np.float32),
        ("next", "terminated"): np.zeros(t.shape, bool),
        ("next", "truncated"): np.zeros(t.shape, bool),
    }
