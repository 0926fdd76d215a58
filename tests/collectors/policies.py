"""Policies whose actions tell which weights they ran with."""

import torch
from torch import nn


class Constant(nn.Module):
    def __init__(self, value=1.0):
        super().__init__()
        self.value = nn.Parameter(torch.tensor([float(value)]))

    def forward(self, observation):
        return observation * 0 + self.value

    def set(self, value):
        with torch.no_grad():
            self.value.fill_(value)


class Uncopyable(Constant):
    def __deepcopy__(self, memo):
        raise RuntimeError("no copies")


class Unpicklable(Uncopyable):
    def __reduce_ex__(self, protocol):
        raise RuntimeError("no pickles")


class Buffered(nn.Module):
    in_keys = ("observation",)
    out_keys = ("action", "rate", "steps", "frozen")

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1, eps=1e-12).eval()
        self.register_buffer("rate", torch.tensor(1.0, dtype=torch.float64))
        self.register_buffer("steps", torch.tensor(0), persistent=False)
        self.register_buffer("frozen", torch.tensor(False))

    def forward(self, observation):
        rows = len(observation)
        return (
            self.norm(observation),
            self.rate.expand(rows),
            self.steps.expand(rows),
            self.frozen.expand(rows),
        )


class Recurrent(nn.Module):
    """Counts its own calls within an episode."""

    in_keys = ("observation", "hidden")
    out_keys = ("action", ("next", "hidden"))

    def forward(self, observation, hidden):
        return hidden.clone(), hidden + 1


class Balancer(nn.Module):
    """Deterministic, and poor enough at CartPole that episodes end."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.0, 0.0, 1.0, 0.0]))

    def forward(self, observation):
        return ((observation * self.weight).sum(-1) > 0).long()


def echo(observation):
    return observation
