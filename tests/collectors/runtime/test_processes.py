import os
import subprocess
from pathlib import Path

from collectors.runtime.processes import started_at


def test_a_process_is_known_by_the_kernels_start_time_until_it_ends():
    """That is what the lock files of released runs hold."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        assert started_at(process.pid) == Path(f"/proc/{process.pid}/stat").read_text().split()[21]
        process.stdin.close()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert started_at(process.pid) is None  # though nobody has reaped it
    assert started_at(process.pid) is None
