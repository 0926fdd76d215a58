"""Whether a process is still there, when a pipe or a lock cannot tell: a fork of it keeps those open."""

import psutil


def started_at(pid: int) -> str | None:
    """What tells this process from a later one with its id. None if it has ended."""
    try:
        booted, process = psutil.boot_time(), psutil.Process(pid)
        if process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
            return None
        # Hundredths of a second since the boot, which stay the same when the clock is set.
        return str(round(100 * (process.create_time() - booted)))
    except psutil.NoSuchProcess:
        return None
