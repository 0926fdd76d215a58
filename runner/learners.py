"""All that an algorithm and the training loop know about the learners of a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from collectors.errors import OnecopyError

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
Stop = Callable[[], object]


class LearnerError(OnecopyError, RuntimeError):
    """Another learner has failed, died or hung. The message names its rank."""


class Learners:
    """One learner, which has nobody to ask. `LearnerGroup` is the same for several.

    Every rank must make the same calls in the same order, as each call waits for the other ranks'.
    """

    rank, count = 0, 1
    seconds = 0.0  # spent in sums of tensors

    def sum(self, tensor: Tensor) -> Tensor:
        """Over the ranks, with no gradient. Booleans are true where any rank's is."""
        return tensor

    def mean(self, tensor: Tensor) -> Tensor:
        """Over the ranks, with no gradient."""
        return tensor

    def average_step(self, owner: object, parameters: Sequence[Tensor], metrics: T) -> T:
        """Averages the parameters' `grad` in place, and returns the means of the scalars in `metrics`."""
        return metrics

    def any(self, *flags: object) -> Sequence[Any]:
        """For each flag, whether it is true on any rank."""
        return flags

    def barrier(self) -> None:
        """Returns once every rank has come this far."""
        self.any(False)

    def gather(self, value: T) -> list[T]:
        """Each rank's value, in order."""
        return [value]

    def from_first(self, value: T) -> T:
        return value

    def on_first(self, work: Callable[[Stop], T], stop: Stop) -> T | None:
        """The result of work that only rank 0 does. It may outlast the timeout while it asks about stopping.

        What it raises is raised on rank 0, and the others get None.
        """
        return work(stop)

    def seed(self, seed: int) -> int:
        """This rank's own. Rank 0 keeps the run's."""
        return seed

    def place(self, device: str) -> str:
        """This rank's device, for the run's `device` setting."""
        return device

    def as_current(self) -> AbstractContextManager[None]:
        """In it `current_learners()` gives these, and a step of any torch optimiser averages gradients."""
        return nullcontext()

    def leave(self, reason: str) -> None:
        """Tells the others why this rank cannot go on. From here on it is on its own, and so can save."""


_ONE = Learners()
CURRENT = ContextVar("learners", default=_ONE)


def current_learners() -> Learners:
    """Those of the run whose algorithm is being built or updated; anywhere else, one learner."""
    return CURRENT.get()
