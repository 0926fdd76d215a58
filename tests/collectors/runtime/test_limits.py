"""The machine's limits, read from files laid out as each kind of system has them."""

import os

import pytest

from collectors import Collector
from collectors.replay import ReplayBuffer
from collectors.runtime import limits
from collectors.runtime.limits import usable_cores
from tests.collectors.tiny_envs import Counter

# Each allows 50 MB and two and a half cores.
SYSTEMS = {
    "slurm, version 2": {
        "cgroup": "0::/slurm/job_7/step_0",
        "mountinfo": "30 24 0:26 / {root}/fs rw shared:4 - cgroup2 cgroup2 rw,nsdelegate",
        "fs/slurm/memory.max": "900000000",
        "fs/slurm/job_7/memory.max": "50000000",
        "fs/slurm/job_7/cpu.max": "250000 100000",
        "fs/slurm/job_7/step_0/memory.max": "max",
        "fs/slurm/job_7/step_0/cpu.max": "max 100000",
        "fs/slurm/job_8/memory.max": "1",
    },
    "slurm, version 1": {
        "cgroup": "4:memory:/job_7/step_0\n3:cpu,cpuacct:/job_7\n2:cpuset:/other\n0::/",
        "mountinfo": "1 0 0:1 / {root}/memory rw - cgroup cgroup rw,memory\n"
        "2 0 0:2 / {root}/cpu\\040time rw - cgroup cgroup rw,cpu,cpuacct",
        "memory/job_7/memory.limit_in_bytes": "50000000",
        "memory/job_7/step_0/memory.limit_in_bytes": "9223372036854771712",
        "cpu time/cpu.cfs_quota_us": "-1",
        "cpu time/cpu.cfs_period_us": "100000",
        "cpu time/job_7/cpu.cfs_quota_us": "125000",
        "cpu time/job_7/cpu.cfs_period_us": "50000",
    },
    "a container": {
        "cgroup": "0::/docker/abc",
        "mountinfo": "30 24 0:26 /docker/abc {root}/fs ro - cgroup2 cgroup2 rw",
        "fs/memory.max": "50000000",
        "fs/cpu.max": "250000 100000",
    },
}


@pytest.fixture(autouse=True)
def twelve_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)))
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_tightest_cgroup_above_this_process_limits_memory_and_cores(tmp_path, system):
    for name, text in SYSTEMS[system].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(root=tmp_path) + "\n")
    assert usable_cores() == 2
    with pytest.raises(ValueError, match=r"replay buffer .* the 50\.0 MB of memory"):
        Collector(Counter, frames_per_batch=4, replay_buffer=ReplayBuffer(10_000_000))


@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ({}, 12),
        ({"SLURM_CPUS_ON_NODE": "8"}, 8),
        ({"SLURM_CPUS_ON_NODE": "64"}, 12),
        ({"SLURM_CPUS_ON_NODE": "8", "SLURM_CPUS_PER_TASK": "6", "LOCAL_WORLD_SIZE": "2"}, 3),
        ({"LOCAL_WORLD_SIZE": "16"}, 1),
    ],
)
def test_cores_are_those_of_the_affinity_and_of_slurm_shared_among_ranks(monkeypatch, variables, cores):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert usable_cores() == cores


@pytest.mark.parametrize(
    ("system", "files"),
    [
        (
            "a container",
            {
                "fs/memory.current": "40000000",
                "fs/memory.stat": "shmem 9\nactive_file 1000\ninactive_file 234",
            },
        ),
        (
            "slurm, version 1",
            {
                "memory/job_7/memory.usage_in_bytes": "40000000",
                "memory/job_7/memory.stat": "active_file 1\ntotal_active_file 1000\ntotal_inactive_file 234",
            },
        ),
    ],
)
def test_the_memory_left_is_the_limit_less_what_cannot_be_dropped(tmp_path, system, files):
    for name, text in (SYSTEMS[system] | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(root=tmp_path) + "\n")
    assert limits.memory_left() == 10_001_234
