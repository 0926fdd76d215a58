"""As `training`, for a million frames of PPO. The peers take about ten minutes each."""

from collections.abc import Iterator

from benchmarks.harness import Result
from benchmarks.training import SB3, speedup, times_of


def run() -> Iterator[Result]:
    times = times_of("env=halfcheetah preset=none collector.num_envs=4", 1, also_warm=False)
    for peer, target in ((SB3, 4), ("SBX", 2.7)):
        yield speedup("PPO, HalfCheetah, 1M frames", times, "cold", peer, target)
