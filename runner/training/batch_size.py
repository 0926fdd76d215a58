"""Fits a batch size that nobody typed to the number of agents, which only the built env tells."""

import logging
from dataclasses import replace

from runner.agent import Agent

log = logging.getLogger(__name__)


def with_whole_steps(agent: Agent) -> Agent:
    """Rounds `frames_per_batch` up, if the collector would refuse it. A resume does the same again."""
    collector, agents = agent.config.collector, len(agent.env.agents)
    if not agents or agent.algorithm.offline:
        return agent
    given, rows = collector.frames_per_batch, collector.total_envs * agents
    may_be_one_workers = collector.asynchronous and collector.batch_from != "all_workers"
    if given * (collector.num_workers if may_be_one_workers else 1) % rows == 0:
        return agent
    frames = given + -given % rows
    log.info(
        f"Batches: {frames:,} frames, as collector.frames_per_batch={given} is not a multiple of "
        f"{collector.total_envs} envs * {agents} agents"
    )
    return replace(agent, config=replace(agent.config, collector=replace(collector, frames_per_batch=frames)))
