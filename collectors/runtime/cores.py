"""The cores that this process may keep busy, which on a shared machine are fewer than it has."""

import os

from collectors.runtime import cgroups


def usable_cores() -> int:
    """Within its affinity, cgroup and Slurm allocation, and sharing with the other ranks under torchrun."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    slurm = _count("SLURM_CPUS_PER_TASK") or _count("SLURM_CPUS_ON_NODE") or allowed
    return max(1, int(min(allowed, slurm, cgroups.cpu_quota())) // (_count("LOCAL_WORLD_SIZE") or 1))


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
