"""Action distributions of the on-policy algorithms, one for each kind of action space.

Each works on `[batch, size]` parameters. A *sample* is what the distribution gives probabilities for; the
*action* is that sample in the env's terms: clipped, shifted and shaped.
"""

from __future__ import annotations

import math

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from collectors.envs.actions import UNBOUNDED, float32_bounds
from collectors.errors import InputError

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def with_gumbel_noise(logits: Tensor) -> Tensor:
    """The argmax of the result is a draw from the softmax of the logits."""
    return logits - torch.rand_like(logits).log_().neg_().log_()


class Categorical(nn.Module):
    def __init__(self, space: gym.spaces.Discrete) -> None:
        super().__init__()
        self.size, self.start = int(space.n), int(space.start)

    def parameterize(self, output: Tensor) -> Tensor:
        return output

    def sample(self, logits: Tensor, explore: bool) -> Tensor:
        return (with_gumbel_noise(logits) if explore else logits).argmax(1)

    def action(self, sample: Tensor) -> Tensor:
        return sample + self.start if self.start else sample

    # With the batch last, softmax is vectorised over it and not over a handful of actions.
    def log_prob(self, logits: Tensor, sample: Tensor) -> Tensor:
        return logits.t().log_softmax(0).gather(0, sample.unsqueeze(0)).squeeze(0)

    def entropy(self, logits: Tensor) -> Tensor:
        log_probs = logits.t().log_softmax(0)
        return -(log_probs.exp() * log_probs).sum(0)


class MultiCategorical(nn.Module):
    """Independent choices, padded to the widest so that they are one tensor."""

    padding: Tensor
    start: Tensor

    def __init__(self, space: gym.spaces.MultiDiscrete) -> None:
        super().__init__()
        counts = torch.as_tensor(space.nvec.astype(np.int64)).flatten()
        self.register_buffer("padding", (torch.arange(int(counts.max())) >= counts[:, None]) * -1e9)
        self.register_buffer("start", torch.as_tensor(space.start.astype(np.int64)))
        self.size = self.padding.numel()

    def parameterize(self, output: Tensor) -> Tensor:
        return output + self.padding.flatten()

    def sample(self, logits: Tensor, explore: bool) -> Tensor:
        scores = with_gumbel_noise(logits) if explore else logits
        return scores.reshape(-1, *self.padding.shape).argmax(2)

    def action(self, sample: Tensor) -> Tensor:
        return sample.reshape(-1, *self.start.shape) + self.start

    def log_prob(self, logits: Tensor, sample: Tensor) -> Tensor:
        return logits.reshape(-1, *self.padding.shape).log_softmax(2).gather(2, sample[..., None]).sum((1, 2))

    def entropy(self, logits: Tensor) -> Tensor:
        log_probs = logits.reshape(-1, *self.padding.shape).log_softmax(2)
        return -(log_probs.exp() * log_probs).sum((1, 2))


class Bernoulli(nn.Module):
    def __init__(self, space: gym.spaces.MultiBinary) -> None:
        super().__init__()
        self.size, self.shape = math.prod(space.shape), space.shape

    def parameterize(self, output: Tensor) -> Tensor:
        return output

    def sample(self, logits: Tensor, explore: bool) -> Tensor:
        return (torch.rand_like(logits) < logits.sigmoid() if explore else logits > 0).float()

    def action(self, sample: Tensor) -> Tensor:
        return sample.reshape(-1, *self.shape).to(torch.int8)

    def log_prob(self, logits: Tensor, sample: Tensor) -> Tensor:
        return (sample * logits - softplus(logits)).sum(1)

    def entropy(self, logits: Tensor) -> Tensor:
        return (softplus(logits) - logits.sigmoid() * logits).sum(1)


class Gaussian(nn.Module):
    """Diagonal, with a learned standard deviation that is the same in every state.

    Parameters are (mean, log std). Where an action has two bounds, samples from -1 to 1 span them.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, space: gym.spaces.Box, initial_std: float) -> None:
        super().__init__()
        self.size, self.shape = math.prod(space.shape), space.shape
        self.log_std = nn.Parameter(torch.full((self.size,), math.log(initial_std)))
        low, high = map(torch.tensor, float32_bounds(space))
        bounded = high - low < UNBOUNDED
        self.register_buffer("low", low)
        self.register_buffer("high", high)
        self.register_buffer(
            "centre", torch.where(bounded, (high + low) / 2, low.clamp(min=0) + high.clamp(max=0))
        )
        self.register_buffer("radius", torch.where(bounded, (high - low) / 2, 1.0))

    def parameterize(self, output: Tensor) -> Tensor:
        return torch.cat([output, self.log_std.expand_as(output)], dim=1)

    def sample(self, parameters: Tensor, explore: bool) -> Tensor:
        mean, log_std = parameters[:, : self.size], parameters[:, self.size :]
        return torch.addcmul(mean, log_std.exp(), torch.randn_like(mean)) if explore else mean

    def action(self, sample: Tensor) -> Tensor:
        scaled = torch.addcmul(self.centre, self.radius, sample.reshape(-1, *self.shape))
        return scaled.clamp(self.low, self.high)

    def log_prob(self, parameters: Tensor, sample: Tensor) -> Tensor:
        mean, log_std = parameters[:, : self.size], parameters[:, self.size :]
        distance = (sample - mean) / log_std.exp()
        return -torch.addcmul(log_std, distance, distance, value=0.5).sum(1) - self.size * HALF_LOG_2PI

    def entropy(self, parameters: Tensor) -> Tensor:
        return parameters[:, self.size :].sum(1) + self.size * (HALF_LOG_2PI + 0.5)


Distribution = Categorical | MultiCategorical | Bernoulli | Gaussian


def build_distribution(space: gym.Space, initial_std: float) -> Distribution:
    if isinstance(space, gym.spaces.Discrete):
        return Categorical(space)
    if isinstance(space, gym.spaces.MultiDiscrete):
        return MultiCategorical(space)
    if isinstance(space, gym.spaces.MultiBinary):
        return Bernoulli(space)
    if isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return Gaussian(space, initial_std)
    raise InputError(
        f"the on-policy algorithms do not support the action space {space}; wrap the env so that it takes a "
        "Discrete, MultiDiscrete, MultiBinary or floating-point Box"
    )
