"""Locks between processes. The system frees a killed holder's, but not a stopped one's."""

import fcntl
import time
import weakref
from typing import Any, Protocol

_LONG_SECONDS = 0.01


class LockWatcher(Protocol):
    def locked_out(self) -> None:
        """Called over and over while this process waits long for a lock."""


WATCHERS: weakref.WeakSet[LockWatcher] = weakref.WeakSet()
# How many locks this process holds or waits for. A worker puts it where its collector can read it. It rises
# before a lock is taken, so a process that is stopped at any point never holds one unseen.
claims: Any = [0]


def lock(fd: int) -> None:
    """Polls if anyone watches, since the system's own wait has no timeout."""
    claims[0] += 1
    if not WATCHERS:
        fcntl.lockf(fd, fcntl.LOCK_EX, 1)
        return
    began = time.monotonic()
    while not _try_lock(fd):
        waited = time.monotonic() - began
        if waited > _LONG_SECONDS:
            for watcher in list(WATCHERS):
                watcher.locked_out()
        time.sleep(min(waited / 8, _LONG_SECONDS))


def unlock(fd: int) -> None:
    fcntl.lockf(fd, fcntl.LOCK_UN, 1)
    claims[0] -= 1


def _try_lock(fd: int) -> bool:
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1)
    except (BlockingIOError, PermissionError):
        return False
    return True
