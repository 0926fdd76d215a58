"""What an update from replay sends to a GPU and reads back, counted on the stand-in."""

from collections import Counter
from collections.abc import Iterator

from tests.runner.counting import LEARNING, counted_calls_of
from tests.stand_in_gpu import StandInGpu

# Neither graphs nor a network's width change what is transferred.
COMMON = "device=cuda policy_device=cpu graphs=off algo.init_random_frames=1024 algo.replay.capacity=4096"
NARROW = "algo.hidden=[8,8] algo.critic_hidden=[8,8]"
# Each command, and the updates in one of its batches.
COMMANDS = {
    "SAC, HalfCheetah": (f"algo=sac env=halfcheetah {NARROW} total_frames=1216", 64),
    "TD7, HalfCheetah, without policy checkpoints": (
        f"algo=td7 env=halfcheetah {NARROW} algo.policy_checkpoints=false total_frames=1032",
        1,
    ),
    "FlashSAC, Humanoid": (f"algo=flashsac env=gym env.id=Humanoid-v5 {NARROW} total_frames=1216", 64),
    "DQN, Pong": ("algo=dqn env=atari total_frames=1216", 16),
}
HEAD = "| Work | Waits | Transfers | Bytes | Bytes with no copy on the GPU |\n|---|--:|--:|--:|--:|"


class Traffic:
    """Inside it, the stand-in adds to `counts`."""

    counts: Counter[str]

    def __init__(self, gpu: StandInGpu) -> None:
        self._gpu = gpu

    def __enter__(self) -> None:
        self._gpu.traffic = self.counts

    def __exit__(self, *_: object) -> None:
        self._gpu.traffic = Counter()


def last_batch(overrides: str) -> Counter[str]:
    with StandInGpu().installed() as gpu:
        return counted_calls_of(LEARNING, f"{COMMON} {overrides}".split(), Traffic(gpu))[-1]


def run() -> Iterator[str]:
    for work, (text, updates) in COMMANDS.items():
        kept, sent = (last_batch(f"{text} algo.replay.on_device={on}") for on in (True, False))
        cells = [f"{kept[name] / updates:.2g}" for name in ("waits", "transfers")]
        cells += [f"{counts['bytes'] / updates:,.0f}" for counts in (kept, sent)]
        yield f"| {work} | {' | '.join(cells)} |"
