"""The closing line on where a run's time went, with a setting that would help this very config."""

from collections.abc import Mapping

import torch

from collectors.runtime.cores import usable_cores
from runner.agent import Agent

PHASES = {
    "collect": "collecting",
    "update": "updating",
    "exchange": "averaging over learners",
    "eval": "evaluating",
    "checkpoint": "saving",
    "other": "logging and callbacks",
}
WORTH_ADVICE = 0.2  # of the time; nothing is said of a phase that takes less
WORTH_COMPILING = 120.0  # seconds of updates, as compiling itself takes about twenty


def where_time_went(agent: Agent, seconds: Mapping[str, float], counters: Mapping[str, float]) -> str | None:
    """`seconds` are those of `PHASES`, and `counters` the data source's."""
    if not seconds["update"]:
        return None
    total = sum(seconds.values())
    shares = {phase: seconds[phase] / total for phase in sorted(seconds, key=lambda p: -seconds[p])}
    spent = ", ".join(f"{share:.0%} {PHASES[phase]}" for phase, share in shares.items() if share >= 0.01)
    large = [phase for phase, share in shares.items() if share >= WORTH_ADVICE]
    remedies = {
        "collect": _overlap(agent, large) or _for_collecting(agent, counters),
        "update": _overlap(agent, large) or _for_updating(agent, seconds["update"]),
        "exchange": _for_exchanging(agent),
        "eval": _for_evaluating(agent),
        "checkpoint": _for_saving(agent),
        "other": _for_logging(agent),
    }
    remedy = next((remedies[phase] for phase in large if remedies[phase]), None)
    return f"{spent}; try {remedy}" if remedy else spent


def _overlap(agent: Agent, large: list[str]) -> str | None:
    collector = agent.config.collector
    if not {"collect", "update"} <= {*large} or collector.overlap or collector.asynchronous:
        return None
    if collector.kind == "single" or agent.config.algo.arguments.get("max_policy_lag") == 0:
        return None
    has_room = collector.address or agent.setup.device.type != "cpu" or collector.num_workers < usable_cores()
    return "collector.overlap=true" if has_room else None


def _for_collecting(agent: Agent, counters: Mapping[str, float]) -> str | None:
    collector, cores = agent.config.collector, usable_cores()
    if agent.algorithm.offline:
        return None
    more_envs = (
        "a larger collector.num_envs" if 2 * collector.total_envs <= collector.frames_per_batch else None
    )
    if counters["perf/policy_seconds"] > counters["perf/env_seconds"]:
        return more_envs  # one call of the policy then serves more of them
    if agent.env.device is not None or agent.config.env.backend not in ("separate", "sync"):
        return more_envs  # the env is parallel by itself
    if collector.address:
        return "a larger collector.num_workers"
    workers = 1 if collector.kind == "single" else collector.num_workers
    cores -= collector.asynchronous or collector.overlap  # the learner's
    shared = collector.num_envs or collector.frames_per_batch
    if isinstance(agent.config.policy_device, tuple) or cores <= workers:
        return None
    if not any(shared % count == 0 for count in range(workers + 1, cores + 1)):
        return more_envs and f"{more_envs}, for more workers to share"
    return "collector=multisync " * (collector.kind == "single") + "collector.num_workers=auto"


def _for_updating(agent: Agent, seconds: float) -> str | None:
    config, on_gpu = agent.config, agent.setup.device.type == "cuda"
    if agent.setup.device.type == "cpu" and torch.cuda.is_available():
        return "device=cuda"
    if on_gpu and config.graphs == "off":
        return "graphs=auto"
    if on_gpu and config.precision == "float32":
        return "precision=tf32"
    undecided = config.compile == "off" or (on_gpu and config.compile == "auto")
    if undecided and seconds >= WORTH_COMPILING and hasattr(agent.algorithm, "update_graphs"):
        return "compile=default"
    if config.algo.arguments.get("epochs", 1) != 1:
        return "fewer algo.epochs, which changes what is learned"
    if "updates_per_frame" in config.algo.arguments:
        return "a lower algo.updates_per_frame, which changes what is learned"
    return None


def _for_exchanging(agent: Agent) -> str:
    key = "algo.minibatch_size" if "minibatch_size" in agent.config.algo.arguments else None
    return f"fewer learners, or a larger {key or 'collector.frames_per_batch'}"


def _for_evaluating(agent: Agent) -> str | None:
    config = agent.config
    every = 10_000 if config.eval.every_frames is None else config.eval.every_frames
    if 0 < every < config.total_frames:
        return "a larger eval.every_frames"
    if config.eval.num_envs is not None and config.eval.num_envs < config.eval.episodes:
        return "a larger eval.num_envs, or fewer eval.episodes"
    return "fewer eval.episodes" if config.eval.episodes > 1 else None


def _for_saving(agent: Agent) -> str | None:
    every = agent.config.checkpoint.every_frames
    return "a larger checkpoint.every_frames" if every and every < agent.config.total_frames else None


def _for_logging(agent: Agent) -> str | None:
    every = agent.config.log_every_frames
    return "a larger log_every_frames" if every and every < agent.config.total_frames // 100 else None
