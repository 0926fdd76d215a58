"""`compile=auto`. The shortest run that is compiled is made tiny here."""

import functools

import pytest
import torch

from runner import Callback, train
from runner.algorithms.ppo import PPO
from runner.config.launch import Launch
from runner.config.schema import check_config
from runner.training import compiling

TINY = "total_frames=256", "collector.frames_per_batch=64", "algo.epochs=1", "eval.episodes=0", "logger=none"


class Stateful(PPO):
    pass


@pytest.fixture
def compiled_by(monkeypatch):
    def use(backend):
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))

    monkeypatch.setattr(compiling, "MIN_STEPS", 4)
    return use


def log_of(result):
    return "".join(path.read_text() for path in result.folder.glob("*.log"))


def losses(result):
    return [row["loss/value"] for row in result.metrics]


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        (["env=halfcheetah", "collector.frames_per_batch=2048", "algo.epochs=10"], 10 * 10 * 32),
        (["algo=a2c", "collector.frames_per_batch=80"], 256),
        (["algo=dqn", "algo.updates_per_frame=0.25"], 5120),
        (["algo=cql", "dataset=somewhere"], 20_480),
    ],
)
def test_a_runs_length_is_counted_in_optimiser_steps(overrides, steps):
    config = check_config(Launch.compose([*overrides, "preset=none"], 0, None, None, None).config)
    assert compiling.optimiser_steps(config, 20_480) == steps


@pytest.mark.parametrize(("width", "long_enough"), [(64, False), (256, True)])
def test_wider_networks_gain_from_a_shorter_run(tmp_path, monkeypatch, width, long_enough):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(compiling, "MIN_STEPS", 12)  # the 4 steps count as 5 and as 17.8
    result = train(*TINY, "device=cpu", f"algo.hidden=[{width},{width}]", folder=tmp_path)
    assert ("there is no no-such-compiler" in log_of(result)) == long_enough


def test_a_failure_to_compile_warns_once_and_gives_the_eager_run(compiled_by, tmp_path):
    def broken(graph, inputs):
        raise OSError("no room for the kernels")

    compiled_by(broken)
    tried, eager = (train(*TINY, f"compile={x}", "device=cpu", folder=tmp_path / x) for x in ("auto", "off"))
    assert log_of(tried).count("Compiling failed") == 1
    assert losses(tried) == losses(eager)


def test_a_compiled_run_calls_a_hook_that_is_added_later(compiled_by, tmp_path):
    class Doubling(Callback):
        def on_batch(self, run, batch):
            if run.frames == 192:
                layer = next(x for x in run.algorithm.critic.modules() if isinstance(x, torch.nn.Linear))
                layer.register_forward_hook(lambda layer, inputs, output: 2 * output)

    compiled_by("aot_eager")
    compiled, eager = (
        train(*TINY, f"compile={x}", "device=cpu", callbacks=[Doubling()], folder=tmp_path / x)
        for x in ("auto", "off")
    )
    assert "Compile: on, for 4 optimiser steps" in log_of(compiled)
    assert "Compiling failed" not in log_of(compiled)
    assert losses(compiled) == pytest.approx(losses(eager), rel=1e-4)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        (f"algo._target_={__name__}.Stateful", "Stateful does not say `capturable = True`"),
        ("algo.recurrent=gru", "a recurrent policy"),
        ("algo.hidden=[512,512]", "matrix multiplications"),
        ("seed=1", "there is no no-such-compiler"),
    ],
)
def test_a_long_run_says_why_it_is_not_compiled(compiled_by, tmp_path, monkeypatch, override, cause):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert f"Compile: off, as {cause}" in log_of(train(*TINY, "device=cpu", override, folder=tmp_path))
