"""Torch's threads on a machine that is busy."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def threads_that_sleep() -> Iterator[None]:
    """Inside it, torch's threads sleep while they wait for each other. Set their number afterwards.

    By default they spin, which on busy cores can make a run fifty times as slow. `OMP_WAIT_POLICY` is read
    only before torch is imported. But OpenMP also stops spinning once it has more threads than the machine
    has cores, so this keeps such a team, idle.
    """
    made, over = threading.Event(), threading.Event()

    def keep_a_team() -> None:
        torch.get_num_threads()  # a thread's first call would set its count back
        torch.set_num_threads((os.cpu_count() or 1) + 1)
        torch.zeros(2**20, device="cpu").add_(1)
        made.set()
        over.wait()

    threading.Thread(target=keep_a_team, name="idle-team", daemon=True).start()
    made.wait()
    try:
        yield
    finally:
        over.set()
