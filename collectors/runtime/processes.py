"""Whether a process is still there, when a pipe or a lock cannot tell: a fork of it keeps those open."""

from pathlib import Path


def started_at(pid: int) -> str | None:
    """What tells this process from a later one with its id. None if it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in "ZX" else fields[18]
