"""Statistics of a whole batch, of which this process may hold only a share."""

from __future__ import annotations

from tensordict import TensorDict
from torch import Tensor

from runner.learners import current_learners


def frames_in(batch: TensorDict) -> int:
    return batch.numel() * current_learners().count


def step_weights(counts: Tensor) -> Tensor:
    """`[steps]` weights that are 0 where the flag `counts` is not set, and 1 on average."""
    weight = counts.float().flatten()
    return weight / current_learners().mean(weight.mean()).clamp(min=1e-8)


def none_counts(weight: Tensor) -> Tensor:
    """1 if every weight is 0, and otherwise 0."""
    return (current_learners().sum(weight.sum()) == 0).float()


def moments(values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted mean and variance."""
    learners = current_learners()
    mean = learners.mean((weight * values).mean())
    return mean, learners.mean((weight * (values - mean).square()).mean())
