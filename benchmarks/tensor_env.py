"""An env of batched tensor arithmetic, collected where it lives, versus its bare loop."""

from collections.abc import Callable, Iterator

import torch

from benchmarks.harness import Result, compare, interleave, rate
from benchmarks.tasks import STEPS, Plain, Work, batches_of, vector_loop
from collectors import Collector
from collectors.envs.tensor_pendulum import TensorPendulum
from collectors.runtime.devices import synchronize

ENVS = 4096


def finishing(work: Work, device: str) -> Callable[[], float]:
    """A contender whose time includes what it has queued on the device."""

    def finish() -> int:
        amount = work()
        synchronize(torch.device(device))
        return amount

    return rate(finish, 0.2)


def run(device: str = "cpu") -> Iterator[Result]:
    policy = Plain("Pendulum-v1").to(device)
    bare = finishing(vector_loop(TensorPendulum(ENVS, device), policy), device)
    for graphed in (False, True) if device == "cuda" else (False,):
        options = {"frames_per_batch": ENVS * STEPS, "device": device, "cudagraph_policy": graphed}
        with Collector(TensorPendulum(ENVS, device), policy, **options) as collector:
            figures = interleave({"ours": finishing(batches_of(collector), device), "the bare loop": bare})
        work = f"TensorPendulum, {ENVS:,} envs on {device}{', cudagraph_policy' * graphed}"
        yield compare(work, figures, "ours", "the bare loop", "frames/s")
