"""The cores and the memory that this process may use, which may be less than the machine has.

A container, systemd or Slurm sets such limits through cgroups of version 1 or 2. `joblib.cpu_count` reads
only the topmost cgroup, so it would miss the quota of a systemd unit or of a Slurm job.
"""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc/self")


def usable_cores() -> int:
    """The cores that the affinity, the cgroups and Slurm allow, divided among the ranks of a torchrun."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    slurm = _count("SLURM_CPUS_PER_TASK") or _count("SLURM_CPUS_ON_NODE") or allowed
    return max(1, int(min(allowed, slurm, cpu_quota())) // (_count("LOCAL_WORLD_SIZE") or 1))


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def memory_bytes() -> float:
    """The tightest limit on memory, or infinity if there is no limit."""
    files = (
        folder / name for folder in _folders("memory") for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min((limit for file in files for limit in _numbers(file)), default=math.inf)


def memory_left() -> float:
    """The bytes that the tightest limit still allows, or infinity. Cached files count as free memory."""
    left = [math.inf]
    for folder in _folders("memory"):
        limits = _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
        usage = _numbers(folder / "memory.current") + _numbers(folder / "memory.usage_in_bytes")
        if limits and usage:
            stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            cached = (stat.get(f"total_{x}", stat.get(x, 0)) for x in ("active_file", "inactive_file"))
            left.append(limits[0] - usage[0] + sum(map(int, cached)))
    return min(left)


def cpu_quota() -> float:
    """The tightest quota of CPU time, in cores, or infinity if there is no quota."""
    quotas = [math.inf]
    for folder in _folders("cpu"):
        old = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        quotas += [pair[0] / pair[1] for pair in (old, _numbers(folder / "cpu.max")) if len(pair) == 2]
    return min(quotas)


def _folders(controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and every visible cgroup above it, since the limits of all apply."""
    groups = {}
    for line in _read(PROC / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), Path(group)))  # Version 2 names no controller.
    for line in _read(PROC / "mountinfo").splitlines():
        if " - cgroup" not in line:
            continue
        root, mount = (Path(re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), x)) for x in line.split()[3:5])
        name = "" if " - cgroup2 " in line else controller
        if name in groups and name in ("", *line.split()[-1].split(",")):
            # A container's mount begins at its own group.
            own = groups[name].relative_to(root) if groups[name].is_relative_to(root) else Path()
            yield from (mount / group for group in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """The numbers in a file. "max" and -1 mean that there is no limit, so they are left out."""
    return [int(word) for word in _read(file).split() if word.isdecimal()]


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
