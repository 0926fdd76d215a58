"""`compile=auto`. It is decided from the config and never from a clock, so that a seed gives the same run."""

import logging
import os
import shutil
from collections.abc import Sequence

from runner.algorithms.blocks.capture import modules_of, why_not_capturable
from runner.algorithms.blocks.descent import Descent
from runner.algorithms.blocks.state import find_parts
from runner.config.agent import Agent
from runner.config.schema import Config

log = logging.getLogger(__name__)

MIN_STEPS = 40_000  # compiling takes about 15 s, and saves about half a millisecond of each step
MAX_PRODUCTS = 20_000_000  # weights times minibatch; beyond it, matrix multiplications take all the time


def compile_if_it_gains(agent: Agent, start_frames: int) -> None:
    steps = optimiser_steps(agent.config, agent.config.total_frames - start_frames)
    if agent.config.compile != "auto" or agent.setup.device.type != "cpu" or steps < MIN_STEPS:
        return
    if not (descents := [part for part in find_parts(agent.algorithm).values() if isinstance(part, Descent)]):
        return
    if cause := _why_not(agent, descents):
        log.info("Compile: off, as %s; compile=default forces it", cause)
        return
    log.info("Compile: on, for %s optimiser steps; the first ones take a while", f"{steps:,}")

    def give_up(error: Exception) -> None:
        log.warning("Compiling failed, so the run goes on eagerly: %s", f"{error}\n".splitlines()[0])
        for descent in descents:
            descent.run_eagerly()

    for descent in descents:
        descent.compile_loss(on_failure=give_up)


def optimiser_steps(config: Config, frames: int) -> int:
    batch = config.collector.frames_per_batch
    if config.dataset is not None:
        return frames
    if pace := _setting(config, "updates_per_frame"):
        return int(frames * pace)
    minibatches = max(1, round(batch / (_setting(config, "minibatch_size") or batch)))
    return int(frames // batch * (_setting(config, "epochs") or 1) * minibatches)


def _setting(config: Config, name: str) -> float | None:
    value = config.algo.arguments.get(name)
    return value if isinstance(value, int | float) else None  # a user's algorithm may mean something else


def _why_not(agent: Agent, descents: Sequence[Descent]) -> str | None:
    algorithm, config = agent.algorithm, agent.config
    if cause := why_not_capturable(modules_of(algorithm)):  # Python state would be compiled again and again
        return cause
    if algorithm.policy_state:
        return "a recurrent policy's steps cannot be fused"
    weights = sum(parameter.numel() for descent in descents for parameter in descent.trained)
    rows = _setting(config, "minibatch_size") or config.collector.frames_per_batch
    if weights * rows > MAX_PRODUCTS:
        return "matrix multiplications are nearly all of a step"
    if not shutil.which(compiler := os.environ.get("CXX", "g++")):
        return f"there is no {compiler}"
    return None
