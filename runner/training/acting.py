"""Whether a run's acting is captured: by the update's rule, wherever the policy acts on a GPU."""

import torch

from collectors.graphs import Graphs
from collectors.policy.speedups import modules_of
from runner.agent import Agent
from runner.algorithms.blocks.capture import why_not_capturable


def acting_graphs(agent: Agent, devices: torch.device | list[torch.device] | None) -> tuple[str, str | None]:
    """The collector's `cudagraph_policy`, and the cause if it is off because of the policy's class."""
    mode, policy = agent.config.graphs, agent.algorithm.policy
    if agent.config.collector.cudagraph_policy:  # whatever its class
        return "auto" if mode == "off" else mode, None
    devices = devices if isinstance(devices, list) else [devices or agent.setup.device]
    if mode == "off" or (mode != "check" and any(device.type != "cuda" for device in devices)):
        return "off", None
    graphs = Graphs("the policy", mode, devices[0])
    if cause := why_not_capturable(modules_of(policy) or {"policy": policy}):
        graphs.run_eagerly(cause)
        return "off", str(graphs)
    return mode, None
