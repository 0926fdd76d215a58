"""`Collector` versus the bare loop and TorchRL, in one process."""

from collections.abc import Iterator

from benchmarks.harness import Result, compare, interleave, rate
from benchmarks.tasks import CARTPOLE, CHEETAH, STEPS, Plain, bare_loop, batches_of, vector_loop
from benchmarks.torchrl_collectors import torchrl_collector
from collectors import Collector, EnvRecipe

SECONDS, ROUNDS = 0.1, 21
BARE = "the bare loop"


def separate_envs(env_id: str, count: int, of_bare: float | None, of_peer: float | None) -> Iterator[Result]:
    frames = count * STEPS
    with (
        Collector(env_id, Plain(env_id), num_envs=count, frames_per_batch=frames, seed=0) as ours,
        torchrl_collector("Collector", env_id, Plain(env_id), count, frames) as theirs,
    ):
        work = {BARE: bare_loop(env_id, count), "ours": batches_of(ours), "TorchRL": batches_of(theirs)}
        figures = interleave({name: rate(one, SECONDS) for name, one in work.items()}, ROUNDS)
    title = f"{env_id}, {count} env{'s' * (count > 1)}"
    yield compare(title, figures, "ours", BARE, "frames/s", of_bare)
    yield compare(title, figures, "ours", "TorchRL", "frames/s", of_peer)


def vector_env(title: str, backend: str, count: int = 256) -> Result:
    recipe, policy = EnvRecipe(CARTPOLE, backend), Plain(CARTPOLE)
    with Collector(recipe, policy, num_envs=count, frames_per_batch=count * STEPS, seed=0) as ours:
        work = {BARE: vector_loop(recipe.make_vector(range(count)), policy), "ours": batches_of(ours)}
        figures = interleave({name: rate(one, SECONDS) for name, one in work.items()}, ROUNDS)
    return compare(f"{CARTPOLE}, {count} envs, {title}", figures, "ours", BARE, "frames/s", 0.85)


def run() -> Iterator[Result]:
    yield from separate_envs(CARTPOLE, 1, None, 5)
    yield from separate_envs(CARTPOLE, 16, 0.9, 5)
    yield from separate_envs(CHEETAH, 16, 0.9, None)
    yield vector_env("native vector env", "native")
    yield vector_env("EnvPool", "envpool")
