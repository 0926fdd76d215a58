"""A warning for settings that were meant for a few envs, and make a run on thousands crawl."""

import logging

from runner.agent import Agent

log = logging.getLogger(__name__)

MANY_STEPS = 1000  # of the optimiser, in one batch


def warn_of_tiny_minibatches(agent: Agent) -> None:
    """Tiny is no more than one step of the envs."""
    collector, settings = agent.config.collector, agent.config.algo.arguments
    size, frames, envs = settings.get("minibatch_size"), collector.frames_per_batch, collector.total_envs
    if agent.algorithm.offline or not isinstance(size, int) or not 0 < size <= envs:
        return
    if isinstance(epochs := settings.get("epochs"), int):
        steps, remedy = epochs * frames // size, f"algo.minibatch_size={max(frames // 4, 1)}"
    elif isinstance(pace := settings.get("updates_per_frame"), int | float):
        steps, remedy = int(pace * frames), f"algo.updates_per_frame={8 / envs:.2g} and larger minibatches"
    else:
        return
    if steps >= MANY_STEPS:
        log.warning(
            f"Each batch from {envs:,} envs takes {steps:,} optimiser steps on minibatches of {size}, "
            f"which will be nearly all of the run's time; try {remedy}."
        )
