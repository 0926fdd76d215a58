"""What the host does to learn and to act on a GPU, counted without one: its calls, waits and copies."""

import tempfile
from collections.abc import Iterator

from benchmarks.commands import command
from tests.runner.counting import acting_per_batch, launches_per_batch, waits_per_batch

SMALL = "algo.hidden=[16,16]"  # a network's width changes no count
REPLAY = "env=pendulum algo.init_random_frames=0 total_frames=768"
OFFLINE = "env=pendulum collector.frames_per_batch=100 total_frames=700 dataset={dataset}"
# Each command, and the updates or minibatches in one of its batches.
COMMANDS = {
    "PPO, CartPole": ("algo=ppo total_frames=7168", 10),
    "PPO, 320 minibatches": ("algo=ppo env=pendulum algo.minibatch_size=64 total_frames=14336", 320),
    "PPO, 640 minibatches": ("algo=ppo env=pendulum algo.minibatch_size=32 total_frames=14336", 640),
    "PPO with an LSTM": ("algo=ppo algo.recurrent=lstm total_frames=7168", 10),
    "A2C": ("algo=a2c total_frames=896", 1),
    "REINFORCE": ("algo=reinforce total_frames=14336", 1),
    "DQN": ("algo=dqn algo.init_random_frames=0 total_frames=3328", 64),
    "DDPG": (f"algo=ddpg {REPLAY}", 64),
    "TD3": (f"algo=td3 {REPLAY}", 64),
    "SAC": (f"algo=sac {REPLAY}", 64),
    "SAC, prioritised": (f"algo=sac {REPLAY} algo.replay.sampler=prioritized", 64),
    "REDQ": (f"algo=redq {REPLAY}", 128),
    "CQL": (f"algo=cql {OFFLINE}", 100),
    "IQL": (f"algo=iql {OFFLINE}", 100),
}
HEAD = (
    "| Work | Steps in a batch | Calls per step, eager | Calls per step, captured | Graphs per batch "
    "| Other calls per batch | Waits per batch |\n|---|--:|--:|--:|--:|--:|--:|"
)
PONG = "env=atari collector.num_envs=2 collector.frames_per_batch=256 total_frames=768"  # 128 steps
CENTRAL = f"{PONG} collector=multisync weights=central"
AT_ONCE = "algo.init_random_frames=0 algo.replay.capacity=2000 total_frames=320"
ACTING = {
    "PPO, Pong": PONG,
    "PPO, Pong, `central` with two groups": CENTRAL,
    "PPO with an LSTM, Pong": f"{PONG} algo.recurrent=lstm",
    "DQN, Pong": f"env=atari algo=dqn {AT_ONCE}",
    "SAC, HalfCheetah, with `policy_device`": f"algo=sac env=halfcheetah preset=none {AT_ONCE}",
}
ACTING_HEAD = (
    "| Acting | Calls per step, eager | Graphs per step | Other calls per step | Waits per step "
    "| Bytes per frame, acting | Bytes per frame, with the batch |\n|---|--:|--:|--:|--:|--:|--:|"
)


def acting(work: str, overrides: str) -> str:
    counts = acting_per_batch(overrides.split())
    calls = counts["in_graphs"] + counts["calls"], counts["graphs"], counts["calls"], counts["waits"]
    cells = [f"{count / counts['steps']:.3g}" for count in calls]
    cells += [f"{counts[f'{name}_bytes_copied'] / counts['frames']:,.0f}" for name in ("acting", "batch")]
    return f"| {work} | {' | '.join(cells)} |"


def run() -> Iterator[str]:
    yield from updates()
    yield f"\n{ACTING_HEAD}"
    yield from (acting(work, overrides) for work, overrides in ACTING.items())


def updates() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as dataset:
        command(f"env=pendulum total_frames=2048 logger=none eval.episodes=0 record={dataset}/data")
        for work, (text, steps) in COMMANDS.items():
            overrides = f"{text} {SMALL}".format(dataset=f"{dataset}/data").split()
            eager, captured = (launches_per_batch(overrides, graphs) for graphs in ("off", "check"))
            graphs, others = captured["graphs"], captured["calls"]
            waits = waits_per_batch([*overrides, "total_frames=1"])  # one batch, as this device is slow
            per_step = f"{eager['calls'] / steps:.0f} | {(graphs + others) / steps:.2f}"
            yield f"| {work} | {steps} | {per_step} | {graphs} | {others} | {waits} |"
