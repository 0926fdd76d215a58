"""Real processes write while this one samples, and are killed as they do."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading

import numpy as np
import pytest
import torch

from collectors.replay import ReplayBuffer
from collectors.replay.storage import MADE_TAILS, Storage
from tests.collectors.replay.streams import counting

FORK = multiprocessing.get_context("fork")
EPISODE, STACK, APART = 5, 2, 10**12


def steps(writer, start, count, width=4):
    """Steps whose every value follows from the action, so that a torn sample shows."""
    batch = counting(writer * APART + start, writer * APART + start + count)
    t = batch["action",]
    window = (t + 7 * (t // EPISODE))[..., None, None] + np.arange(STACK + 1)[:, None] + np.zeros(width, int)
    batch["observation",], batch["next", "observation"] = window[:, :, :-1], window[:, :, 1:]
    batch["next", "reward"] = (t % 11)[..., None].astype(np.float32)
    batch["next", "terminated"] = (t % EPISODE == EPISODE - 1)[..., None]
    return batch


def assert_whole(sample):
    t = sample["action"]
    first = (t + 7 * (t // EPISODE))[:, None, None] + torch.arange(STACK)[:, None]
    taken = sample["next", "observation"][:, 0, 0] - first[:, 0, 0]
    assert ((taken >= 1) & (taken <= 2) & (t % EPISODE + taken <= EPISODE)).all()
    assert (sample["observation"] == first).all()
    assert (sample["next", "observation"] == first + taken[:, None, None]).all()
    assert (sample["next", "reward"][:, 0] == t % 11 + (taken == 2) * ((t + 1) % 11)).all()
    assert (sample["next", "terminated"][:, 0] == (t % EPISODE + taken == EPISODE)).all()


def make_buffer(capacity, width=4, **settings):
    buffer = ReplayBuffer(capacity, n_step=2, gamma=1.0, frame_stack=STACK, seed=0, **settings)
    buffer.allocate(steps(0, 0, 1, width), 3)
    return buffer


def write_for_ever(buffer, writer, count, width):
    parent = os.getppid()
    for start in itertools.count(0, count):
        buffer.extend(steps(writer, start, count, width), first_env=writer)
        if os.getppid() != parent:
            return


def die_at_line(buffer, lines):
    """Go on with an episode, and take a SIGKILL after so many lines of the storage's code."""
    countdown = itertools.count(lines, -1)

    def trace(frame, event, _):
        if frame.f_code.co_filename != Storage.write.__code__.co_filename:
            return None
        if event == "line" and next(countdown) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    batch = steps(0, 13, 6)
    sys.settrace(trace)
    buffer.extend(batch)


@pytest.mark.slow
def test_a_writer_killed_at_any_line_leaves_whole_entries_and_a_usable_buffer():
    lengths = set()
    for lines in itertools.count():
        buffer = make_buffer(10, sampler="prioritized")
        buffer.extend(steps(0, 0, 6))
        buffer.extend(steps(0, 6, 7))
        buffer.sample(1)
        writer = FORK.Process(target=die_at_line, args=(buffer, lines))
        writer.start()
        writer.join()
        lengths.add(len(buffer))
        assert_whole(buffer.sample(100))
        for start in range(13, 37, 4):
            buffer.extend(steps(0, start, 4))
            assert_whole(buffer.sample(60))
        assert buffer._storage.counters[MADE_TAILS] <= 5
        if writer.exitcode != -signal.SIGKILL:
            break
    assert writer.exitcode == 0
    assert lengths == {4, 10}  # some died between evicting and publishing


@pytest.mark.parametrize("on_disk", [False, True])
def test_samples_and_saves_are_whole_while_writers_race_and_are_killed(on_disk, tmp_path):
    buffer, writers = make_buffer(64, 512, folder=tmp_path if on_disk else None), []
    try:
        for number in range(8):
            writers.append(
                FORK.Process(target=write_for_ever, args=(buffer, number, (1, 3, 16)[number % 3], 512))
            )
            writers[-1].start()
            while True:
                assert writers[-1].is_alive()
                if len(buffer):
                    assert_whole(sample := buffer.sample(32))
                    if (sample["action"] // APART == number).any():
                        break
            buffer.save(tmp_path)
            assert_whole(ReplayBuffer.load(tmp_path).sample(64))
            if number >= 2:
                writers[number - 2].kill()
    finally:
        for writer in writers:
            writer.kill()
            writer.join()


def write_once(buffer):
    buffer.extend(steps(1, 0, 2), first_env=1)


def test_a_pickled_buffer_is_shared_and_its_entries_get_the_largest_priority():
    buffer = make_buffer(10, sampler="prioritized", alpha=1.0, beta=1.0)
    buffer.extend(steps(0, 0, 2))
    buffer.update_priority([0, 1], [2, 8])
    ours, theirs = FORK.Pipe()
    writer = FORK.Process(target=lambda: write_once(theirs.recv()))
    writer.start()
    ours.send(buffer)
    writer.join()
    sample = buffer.sample(400)
    weights = dict(zip(sample["action"].tolist(), sample["weight"].flatten().tolist(), strict=True))
    assert weights == pytest.approx({0: 1, 1: 0.25, APART: 0.25, APART + 1: 0.25})


def test_threads_of_one_process_do_not_tear_each_others_entries():
    buffer = make_buffer(64, 512)
    buffer.extend(steps(2, 0, 1, 512), first_env=2)

    def write(writer):
        for start in range(0, 1600, 8):
            buffer.extend(steps(writer, start, 8, 512), first_env=writer)

    threads = [threading.Thread(target=write, args=(writer,)) for writer in range(2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert_whole(buffer.sample(16))
    assert buffer.sample(2000)["index"].max() == 3200
