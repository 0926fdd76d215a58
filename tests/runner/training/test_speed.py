"""What a run compiles, and its threads."""

import os
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import torch

from collectors.capture import workload
from runner import Callback, train
from runner.algorithms.ppo import PPO
from tests.compilers import compiler_that
from tests.runner.runs import Run, start

TINY = "total_frames=512", "collector.frames_per_batch=64", "algo.epochs=2", "eval.episodes=0", "logger=none"
TINY += "device=cpu", "algo.hidden=[8]", "log_every_frames=64"


class Stateful(PPO):
    pass


@pytest.fixture
def all_runs_are_long(monkeypatch):
    monkeypatch.setattr(workload, "COMPILING", 0)


def log_of(result):
    return "".join(path.read_text() for path in result.folder.glob("*.log"))


def losses(result):
    return [row["loss/value"] for row in result.metrics]


class Stop(Callback):
    def on_start(self, run):
        self.threads = torch.get_num_threads(), run.algorithm.update_graphs.backend.threads
        self.workload = run.algorithm.update_graphs.workload
        run.stop()


def started(tmp_path, *overrides, **options):
    quiet = "logger=none", "device=cpu", "eval.episodes=0"
    result = train(*quiet, *overrides, callbacks=[stop := Stop()], folder=tmp_path, **options)
    return stop, result.summary["graphs/update"]


@pytest.mark.parametrize(
    ("overrides", "steps", "said"),
    [
        ("total_frames=204800 algo.epochs=10", 100 * 10 * 32, "compiling"),
        ("total_frames=4096 algo.epochs=1", 2 * 32, "too short"),
        ("total_frames=2560 algo=a2c collector.frames_per_batch=80", 32, "too short"),
        (
            "total_frames=90000 algo=dqn algo.updates_per_frame=0.25 algo.init_random_frames=10000",
            20_000,
            "compiling",
        ),
        ("total_frames=204800 algo.epochs=10 compile=off", 32_000, "compile=off"),
        ("total_frames=204800 algo.epochs=10 graphs=off", 32_000, "graphs=off"),
        (
            f"total_frames=204800 algo.epochs=10 algo._target_={__name__}.Stateful",
            32_000,
            "Stateful does not",
        ),
    ],
)
def test_the_config_decides_whether_a_run_is_compiled(overrides, steps, said, tmp_path):
    stop, update = started(tmp_path, "preset=none", *overrides.split())
    assert stop.workload.optimiser_steps == steps
    assert said in update


@pytest.mark.parametrize("collector", ["single", "multisync"])
def test_a_compiled_run_is_the_eager_one_but_for_rounding_and_repeats_exactly(
    all_runs_are_long, collector, tmp_path
):
    runs = [
        train(*TINY, f"collector={collector}", f"compile={mode}", folder=tmp_path / str(number))
        for number, mode in enumerate(["auto", "auto", "off"])
    ]
    assert losses(runs[0]) == losses(runs[1]) == pytest.approx(losses(runs[2]), rel=1e-3)
    for work in ("update", "acting"):
        assert ["compiled" in str(run.summary[f"graphs/{work}"]) for run in runs] == [True, True, False]


@pytest.mark.parametrize("fault", ["is missing", "fails"])
def test_with_no_working_compiler_a_run_warns_once_and_is_the_eager_one(
    all_runs_are_long, fault, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("CXX", compiler_that(fault, tmp_path))
    tried, eager = (
        train(*TINY, "collector=multisync", f"compile={x}", folder=tmp_path / x) for x in ("auto", "off")
    )
    assert log_of(tried).count("WARNING") == capfd.readouterr().err.count("goes on eagerly") == 1
    assert losses(tried) == losses(eager)


@pytest.mark.parametrize("at", [0, 384])
@pytest.mark.parametrize("how", ["hook", "requires_grad"])
@pytest.mark.slow
def test_an_actor_that_a_callback_freezes_does_not_move(all_runs_are_long, at, how, tmp_path):
    class Freeze(Callback):
        def on_start(self, run):
            self.on_batch(run, None)

        def on_batch(self, run, batch):
            if run.frames == at:
                algorithm = run.algorithm
                for parameter in algorithm.policy.parameters():
                    parameter.register_hook(torch.zeros_like) if how == "hook" else parameter.requires_grad_(
                        False
                    )
                self.weights = [parameter.clone() for parameter in algorithm.policy.parameters()]

    # With no momentum, which would carry on for a while after a hook, as it does in eager mode.
    result = train(
        *TINY, "total_frames=768", "algo.optimizer=rmsprop", callbacks=[freeze := Freeze()], folder=tmp_path
    )
    assert result.summary["graphs/update"].startswith("compiled")
    assert all(map(torch.equal, result.policy.module.parameters(), freeze.weights))


@dataclass(slots=True)
class Knobs:
    coefficient: float = 0.0


COEFFICIENT, KNOBS = 0.0, Knobs()
SWITCHES = {
    "a global": lambda patch: patch.setitem(globals(), "COEFFICIENT", 1.0),
    "a class attribute": lambda patch: patch.setattr(Penalised, "coefficient", 1.0),
    "a slots dataclass": lambda patch: patch.setattr(KNOBS, "coefficient", 1.0),
}


class Penalised(PPO):
    capturable = True
    coefficient = 0.0

    def loss(self, batch, clip):
        loss, metrics = super().loss(batch, clip)
        coefficient = torch.full((), COEFFICIENT + self.coefficient + KNOBS.coefficient)
        return loss + coefficient * loss, {**metrics, "loss/coefficient": coefficient}


class SwitchesItself(Penalised):
    capturable = True

    def update(self, batch, clock):
        KNOBS.coefficient = float(clock.frames > 320)
        return super().update(batch, clock)


def coefficients(kind, *overrides, **options):
    target = f"algo._target_={__name__}.{kind.__name__}"
    result = train(*TINY, "algo.minibatch_size=8", target, *overrides, **options)
    assert "eager" not in result.summary["graphs/update"]
    assert "WARNING" not in log_of(result)
    return [row["loss/coefficient"] for row in result.metrics]


@pytest.mark.parametrize("mode", ["graphs=check", pytest.param("compile=default", marks=pytest.mark.slow)])
@pytest.mark.parametrize("place", SWITCHES)
def test_a_coefficient_that_a_callback_switches_on_applies_to_that_batch(place, mode, tmp_path, monkeypatch):
    class Switch(Callback):
        def on_batch(self, run, batch):
            if run.frames > 320:
                SWITCHES[place](monkeypatch)

    assert coefficients(Penalised, mode, callbacks=[Switch()], folder=tmp_path) == [0] * 5 + [1] * 3


def test_a_coefficient_that_a_subclass_switches_on_in_update_applies_to_that_batch(tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "KNOBS", Knobs())
    assert coefficients(SwitchesItself, "graphs=check", folder=tmp_path) == [0] * 5 + [1] * 3


@pytest.mark.slow
def test_the_workers_and_jobs_of_a_sweep_compile_nothing_twice(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", compiler_that("keeps count", tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    sweep = (
        "-m",
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
        "algo.gamma=0.9,0.8",
        "hydra.sweep.dir=sweep",
    )
    process = start(*TINY, "collector=multisync", "compile=default", *sweep, cwd=tmp_path)
    assert process.wait() == 0, process.stdout.read()
    assert all("compiled" in Run(tmp_path / "sweep").job(n).summary["graphs/acting"] for n in (0, 1))
    sources = [file.read_text() for file in tmp_path.glob("compiler.*")]
    assert len(sources) == len(set(sources)) == 3  # the runtime, the update and acting


def test_a_cache_folder_that_torch_cannot_make_stops_no_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", f"{os.devnull}/cache")
    process = start(*TINY, "compile=off", "hydra.run.dir=run", cwd=tmp_path)
    assert process.wait() == 0, process.stdout.read()


@pytest.mark.slow
def test_a_long_run_stays_compiled_though_its_subclass_counts_batches(tmp_path):
    class Counting(Callback):
        def on_batch(self, run, batch):
            run.algorithm.batches = run.frames

    sac = "algo=sac", "env=pendulum", "algo.init_random_frames=0", "algo.minibatch_size=4", "compile=default"
    sizes = "total_frames=640", "collector.frames_per_batch=16", "algo.hidden=[4]", "eval.episodes=0"
    for number, (callbacks, graphs) in enumerate([([], 2), ([Counting()], 1)]):
        result = train(
            *sac, *sizes, "logger=none", "device=cpu", callbacks=callbacks, folder=tmp_path / str(number)
        )
        assert result.summary["graphs/update"].startswith(f"compiled as {graphs} ")


class Screen(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, side):
        self.observation_space = gym.spaces.Box(0, 255, (side, side, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, {}


@pytest.mark.parametrize(
    ("overrides", "side", "threads"),
    [
        ("seed=0", 7, (1, 1)),
        ("seed=0", 64, (4, 4)),
        ("threads=2", 7, (2, 2)),
        ("collector=multiasync collector.num_workers=2", 64, (2, 2)),
        ("algo.hidden=[1024,1024] algo.minibatch_size=256 compile=off", 7, (4, 4)),
        ("algo.hidden=[1024,1024] algo.minibatch_size=256", 7, (1, 4)),
    ],
)
def test_wide_networks_get_the_cores_that_the_run_has_to_itself(
    overrides, side, threads, tmp_path, monkeypatch
):
    """`threads` are torch's, and the most that a compiled graph's large kernels may use."""
    monkeypatch.setattr("runner.training.speed.usable_cores", lambda: 4)
    torch.set_num_threads(8)
    try:
        stop, _ = started(
            tmp_path, "collector.frames_per_batch=256", *overrides.split(), env=lambda: Screen(side)
        )
        assert (stop.threads, torch.get_num_threads()) == (threads, 8)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    "overrides",
    [
        "env=tensor_pendulum algo.minibatch_size=8 collector.overlap=true",
        "collector=multisync weights=central collector.overlap=true",
        "algo=sac env=tensor_pendulum algo.minibatch_size=4 algo.init_random_frames=8 "
        "algo.updates_per_frame=0.25 algo.replay.capacity=64",
    ],
)
def test_a_whole_run_keeps_its_streams_in_order_on_a_stand_in_gpu(overrides, stand_in_gpu, tmp_path):
    quiet = "logger=none", "eval.episodes=0", "algo.hidden=[4]", "total_frames=56", "checkpoint.keep=0"
    quiet += "collector.num_envs=4", "collector.frames_per_batch=8"
    summary = train(*quiet, "device=cuda", "graphs=on", *overrides.split(), folder=tmp_path).summary
    assert "as 1 CUDA graph" in summary["graphs/acting"]
    assert summary["graphs/update"].startswith("captured as")
