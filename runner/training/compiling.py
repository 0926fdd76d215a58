"""`compile=auto`. It is decided from the config and never from a clock, so that a seed gives the same run."""

import logging
import os
import shutil

from runner.agent import Agent
from runner.algorithms.blocks.capture import modules_of, why_not_capturable
from runner.algorithms.blocks.descent import Descent
from runner.algorithms.blocks.state import find_parts
from runner.algorithms.interface import Algorithm
from runner.config.schema import Config

log = logging.getLogger(__name__)

MIN_STEPS = 40_000  # compiling takes 15 to 30 s, and saves up to a millisecond of a tiny network's step
# A step's multiplications are counted as weights times minibatch.
MULTIPLICATIONS_PER_STEP = 20_000_000  # each such amount saves as much again
MAX_MULTIPLICATIONS = 100_000_000  # beyond it, matrix multiplications take all the time


def compile_if_it_gains(agent: Agent, start_frames: int) -> None:
    config = agent.config
    if config.compile != "auto" or agent.setup.device.type != "cpu":
        return
    descents = [part for part in find_parts(agent.algorithm).values() if isinstance(part, Descent)]
    steps = optimiser_steps(config, config.total_frames - start_frames)
    weights = sum(parameter.numel() for descent in descents for parameter in descent.trained)
    multiplications = weights * (_setting(config, "minibatch_size") or config.collector.frames_per_batch)
    gain = 1 + min(multiplications, MAX_MULTIPLICATIONS) / MULTIPLICATIONS_PER_STEP
    if not descents or steps * gain < MIN_STEPS:
        return
    if cause := _why_not(agent.algorithm, multiplications):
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


def _why_not(algorithm: Algorithm, multiplications: float) -> str | None:
    if cause := why_not_capturable(modules_of(algorithm)):  # Python state would be compiled again and again
        return cause
    if algorithm.policy_state:
        return "a recurrent policy's steps cannot be fused"
    if multiplications > MAX_MULTIPLICATIONS:
        return "matrix multiplications are nearly all of a step"
    if not shutil.which(compiler := os.environ.get("CXX", "g++")):
        return f"there is no {compiler}"
    return None
