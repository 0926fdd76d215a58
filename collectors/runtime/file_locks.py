"""Locks between processes. The system frees a killed holder's, but not a stopped one's."""

import fcntl
import os
import struct
import time
import weakref
from typing import Protocol

_FLOCK = struct.Struct("hhqqi4x")  # Linux's: type, whence, start, length, pid
_LONG_SECONDS = 0.01


class LockWatcher(Protocol):
    def locked_out_by(self, pid: int) -> None:
        """Called over and over while this process waits long for a lock."""


WATCHERS: weakref.WeakSet[LockWatcher] = weakref.WeakSet()


def lock(fd: int) -> None:
    """Polls if anyone watches, since the system's own wait has no timeout."""
    if not WATCHERS:
        fcntl.lockf(fd, fcntl.LOCK_EX, 1)
        return
    began = time.monotonic()
    while not _try_lock(fd):
        waited = time.monotonic() - began
        if waited > _LONG_SECONDS:
            holder = fcntl.fcntl(fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 1, 0))
            for watcher in list(WATCHERS):
                watcher.locked_out_by(_FLOCK.unpack(holder)[-1])
        time.sleep(min(waited / 8, _LONG_SECONDS))


def unlock(fd: int) -> None:
    fcntl.lockf(fd, fcntl.LOCK_UN, 1)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1)
    except (BlockingIOError, PermissionError):
        return False
    return True
