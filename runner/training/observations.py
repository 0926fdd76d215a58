"""Tells the user how each entry of the observation reaches the networks, and where that looks wrong."""

import logging
from typing import Any

import numpy as np
from tensordict import TensorDict

from collectors.envs.action_masks import ActionMask
from collectors.envs.spaces import walk
from runner.agent import Agent
from runner.algorithms.blocks.learner import Learner
from runner.algorithms.blocks.learner_settings import architecture
from runner.networks.encoders import describe_encoder
from runner.networks.grids import MAX_CODES, holds

log = logging.getLogger(__name__)


def report_encoders(agent: Agent) -> None:
    if seen := _seen(agent):
        named = [
            f"{_name(path)}: {'algo.network' if x is None else describe_encoder(x)}"
            for path, x in seen.items()
        ]
        unseen = [path for path, _ in walk(agent.env.observation_space) if path not in seen]
        named += [f"{_name(path)}: not seen" for path in (*unseen, *agent.env.left_out)]
        log.info("Encoders: %s", "; ".join(named))
    for path, space in agent.env.left_out.items():
        if np.dtype(space.dtype).kind != "U":  # text is seldom meant for a network, but a graph is
            log.warning(
                "No network sees %s, as a %s has no fixed size; make it a Box.",
                _name(path),
                type(space).__name__,
            )


def warn_of_codes(agent: Agent, batch: TensorDict) -> None:
    """Codes that are scaled as pixels are all but invisible, and the run would merely learn badly."""
    for path, space in _seen(agent).items():
        if holds(space) == "picture" and MAX_CODES <= (high := space.high.max()) <= 255:
            most = batch["observation", *map(str, path)].max().item()
            if 0 < most < MAX_CODES // 2:
                log.warning(
                    "%s is taken for a picture and divided by %g, but its first batch has nothing above %g. "
                    "If it is a grid of codes or flags, start a run with env.grid=codes.",
                    *(_name(path), high, most),
                )


def _seen(agent: Agent) -> dict[tuple[Any, ...], Any]:
    """Each leaf that is seen, or None where the user's network takes it. Only the three bases say."""
    if not isinstance(agent.algorithm, Learner):
        return {}
    plan = architecture(agent.algorithm.settings, agent.setup.observation_space, agent.setup.grid)
    return {
        path: None if plan.network else leaf
        for path, leaf in walk(plan.observation_space)
        if any(names is None or str(path[0]) in names for names in (plan.actor_entries, plan.critic_entries))
        and not (isinstance(leaf, ActionMask) and leaf.in_info)
    }


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path)) or "observation"
