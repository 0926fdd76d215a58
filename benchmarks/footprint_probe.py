"""One collector with four workers, in a process of its own: `footprint_probe SIDE SETUP BALLAST_MB`.

Prints its start-up time, its memory and how long it took to name a killed worker, as JSON.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
from contextlib import ExitStack, suppress

from benchmarks.harness import family_megabytes

WORKERS, FRAMES = 4, 512


def probe(side: str, setup: str, ballast_mb: int) -> dict[str, float]:
    """`setup` is TorchRL's start method, or our weight strategy. `early` is us, with the server started."""
    if side == "TorchRL":
        multiprocessing.set_start_method(setup)
        from benchmarks.torchrl_collectors import torchrl_collector
    else:
        import collectors

        if side == "early":
            collectors.start_worker_server()
        kind = collectors.MultiSyncCollector
    from benchmarks.tasks import CARTPOLE, Plain

    policy, began = Plain(CARTPOLE, ballast_mb), time.perf_counter()
    with ExitStack() as stack:
        collector = stack.enter_context(
            torchrl_collector("MultiSyncCollector", CARTPOLE, policy, WORKERS, FRAMES, WORKERS)
            if side == "TorchRL"
            else kind(CARTPOLE, policy, num_workers=WORKERS, frames_per_batch=FRAMES, weights=setup)
        )
        batches = iter(collector)
        next(batches)
        figures = {"start": time.perf_counter() - began}
        for _ in range(4):
            collector.update_policy_weights_()
            next(batches)
        figures["memory"] = family_megabytes(os.getpid())
        if side != "TorchRL":
            os.kill(collector.worker_pids[0], signal.SIGKILL)
            began = time.perf_counter()
            with suppress(collectors.WorkerError):
                next(batches)
                raise SystemExit("the killed worker went unnoticed")
            figures["kill"] = time.perf_counter() - began
    return figures


if __name__ == "__main__":
    print(json.dumps(probe(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
