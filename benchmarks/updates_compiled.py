"""One compiled update of each algorithm versus TorchRL's compiled loss, and how long each takes to compile.

Compile times depend on what torch's cache holds; set TORCHINDUCTOR_CACHE_DIR to an empty folder for cold
ones.
"""

import time
from collections.abc import Iterator

import torch

from benchmarks.harness import Result, best, compare, interleave, rate
from benchmarks.updates import Update, our_update, torchrl_update
from tests.runner.algorithms.building import ALL


def seconds_to_compile(update: Update) -> float:
    start = time.perf_counter()
    update()
    update()  # the first is never compiled
    return time.perf_counter() - start


def run() -> Iterator[Result]:
    torch.compile(torch.sin)(torch.ones(8))  # the compiler's own start-up is charged to neither side
    for name in ALL:
        torch.compiler.reset()
        updates = {"ours": our_update(name, "default"), "TorchRL, compiled": torchrl_update(name, "default")}
        ours, theirs = map(seconds_to_compile, updates.values())
        updates["TorchRL, eager"] = torchrl_update(name)
        figures = interleave({side: rate(update, 0.2) for side, update in updates.items()}, rounds=5)
        work = f"One {name.upper()} update, compiled"
        yield compare(work, figures, "ours", best(figures, "TorchRL"), "updates/s", target=1.5)
        yield Result(
            f"Compiling the {name.upper()} update", "TorchRL", "s", ours, theirs, ours / theirs, at_most=True
        )
