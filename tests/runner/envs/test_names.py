import time
from argparse import Namespace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import runner
from runner.config.saved import changes
from runner.envs.names import digest, name_of_callback, name_of_env
from runner.report.comparison import compare
from runner.report.runs import read_runs
from tests.runner.runs import DIAL
from tests.runner.user_code import Ladder

FORMS = {
    "closure": lambda size, seed: lambda: Ladder(size, seed),
    "default": lambda size, seed: lambda size=size, env_seed=seed: Ladder(size, env_seed),
    "partial": lambda size, seed: partial(Ladder, length=size, seed=seed),
    "keywords": lambda size, seed: (lambda kwargs: lambda: Ladder(**kwargs))({"length": size, "seed": seed}),
    "attribute": lambda size, lr: (lambda args: lambda: Ladder(args.size))(Namespace(size=size, lr=lr)),
    "entry": lambda size, lr: (lambda config: lambda: Ladder(config["size"]))({"size": size, "lr": lr}),
    "omegaconf": lambda size, lr: (lambda cfg: lambda: Ladder(**cfg.env))(
        OmegaConf.create({"env": {"length": "${size}"}, "size": size, "lr": lr})
    ),
    "tensor": lambda size, _: (lambda walls: lambda: Ladder(walls))(torch.full((3,), size)),
    "object": lambda size, _: (lambda inner: lambda: Ladder(inner))(Ladder(size)),
    "method": lambda size, _: (lambda config: lambda: Ladder(config.get("size")))({"size": size}),
    "inner": lambda size, _: eval("lambda: Ladder([size for _ in 'a'])", {"size": size}),
    "array": lambda size, _: (lambda walls: lambda: Ladder(walls))(np.full(3, size)),
    "global": lambda size, seed: eval("lambda: Ladder(size, seed)", {"size": size, "seed": seed}),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_name_follows_the_envs_size_and_neither_the_seed_nor_the_method(form):
    assert name_of_env(form(5, 0)) == name_of_env(form(5, 1)) != name_of_env(form(9, 0))


def test_lambdas_differ_by_what_is_written_in_them_and_classes_keep_their_names():
    envs = [lambda: gym.make("CartPole-v1"), lambda: gym.make("Acrobot-v1"), lambda: Ladder(), Ladder]
    assert len({*map(name_of_env, envs)}) == 4
    assert name_of_env(Ladder) == "<Ladder>"


def test_lambdas_differ_by_what_they_do_with_the_same_value():
    width = 5
    assert name_of_env(lambda: Ladder(width)) != name_of_env(lambda: Ladder(-width))


def test_classes_that_one_function_makes_differ_by_what_it_was_given():
    def maker(size, seed):
        class Made(Ladder):
            def __init__(self):
                super().__init__(size, seed)

        return Made

    assert digest(maker(5, 0)) == digest(maker(5, 1)) != digest(maker(9, 0))


def test_another_digest_refuses_neither_a_rank_nor_a_requeued_job():
    assert not changes({"env": {"id": "<lambda>"}}, {"env": {"id": "<lambda 3fa2c1>"}})
    assert changes({"env": {"id": "<Maze>"}}, {"env": {"id": "<lambda 3fa2c1>"}})


@pytest.mark.slow
def test_a_report_keeps_the_envs_of_two_lambdas_apart(tmp_path):
    for length in (2, 5):
        result = runner.train(
            *DIAL[1:],
            "logger=none",
            "algo.peak=0",
            env=lambda length=length: Ladder(length=length),
            folder=tmp_path / str(length),
            config_dir=DIAL[0].removeprefix("--config-dir="),
        )
        assert result.summary["name"].endswith("-lambda-seed0")
    assert sorted(x.scores for x in compare("", read_runs(tmp_path)).rankings) == [[2], [5]]


def test_the_time_at_which_a_callback_was_made_is_not_its_method():
    class Timed:
        def __init__(self, share):
            self.scale, self.made, self.lap = share / 3, time.time(), time.perf_counter()

    assert name_of_callback(Timed(0.75)) == "Timed(scale=0.25)"


@pytest.mark.parametrize(
    "form", [np.array, torch.tensor, lambda x: {x}, lambda x: Namespace(scale=x), lambda x: partial(max, x)]
)
def test_callbacks_differ_by_an_argument_that_they_keep(form):
    class Weighted:
        def __init__(self, weight):
            self.weight = weight

    first, same, other = (name_of_callback(Weighted(form(x))) for x in (1.0, 1.0, -1.0))
    assert first == same != other
