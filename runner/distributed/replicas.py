"""A learner's copy of the algorithm, which must stay the same as every other's."""

import zlib
from collections.abc import Mapping

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from collectors.errors import InputError
from runner.algorithms.blocks import OffPolicy
from runner.algorithms.interface import Algorithm, Clock
from runner.compat.search import find_parts
from runner.distributed.share import Share
from runner.learners import Learners
from runner.storage.checkpoints import named_tensors, portable, restored

ROUNDING = 1e-4  # relative; processors of two kinds may round one step differently


class SoleCopy:
    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm

    def update(self, batch: TensorDict | None, clock: Clock) -> Mapping[str, Tensor | float]:
        algorithm = self._algorithm
        if batch is not None and isinstance(algorithm, OffPolicy):
            algorithm.observe_batch(batch)
        return algorithm.update(batch if algorithm.replay is None else None, clock)  # replay has it already

    def align(self, starting: bool = False) -> None:
        """There is nothing to differ from."""


class Replica(SoleCopy):
    def __init__(self, algorithm: Algorithm, learners: Learners) -> None:
        super().__init__(algorithm)
        self._learners, self._updates = learners, 0
        parts = [part for part in find_parts(algorithm).values() if isinstance(part, nn.Module)]
        layers = dict.fromkeys(layer for part in parts for layer in part.modules())
        self._batch_norms = [layer for layer in layers if getattr(layer, "track_running_stats", False)]

    def update(self, batch: TensorDict | None, clock: Clock) -> Mapping[str, Tensor | float]:
        with self._learners.as_current():
            metrics = super().update(batch, clock)
        for layer in self._batch_norms:
            for statistic in filter(torch.is_floating_point, layer.buffers()):
                statistic.copy_(self._learners.mean(statistic))
        self._updates += 1
        if self._updates.bit_count() == 1:  # soon enough to refuse a mistake, and then ever more rarely
            self.align()
        return metrics

    def align(self, starting: bool = False) -> None:
        """Takes rank 0's state if any differs. Once training has begun, more than rounding is an error."""
        learners, state = self._learners, portable(self._algorithm.state_dict())
        mine = dict(named_tensors(state))
        if len(set(learners.gather(_checksum(mine)))) == 1:
            return
        first = learners.from_first(state)
        theirs = dict(named_tensors(first))
        apart = [name for name in mine | theirs if _differ(mine.get(name), theirs.get(name))]
        for rank, names in enumerate(learners.gather(apart)):
            if names and not starting:
                raise InputError(
                    f"{type(self._algorithm).__name__}'s {names[0].removeprefix('tensors.')} differs between "
                    f"ranks 0 and {rank}, as each changes it from its own data; change it by an optimiser, "
                    "average it with runner.learners.current_learners().mean, or use one learner"
                )
        if learners.rank:
            self._algorithm.load_state_dict(restored(first))


def replica_of(algorithm: Algorithm, share: Share) -> SoleCopy:
    return SoleCopy(algorithm) if share.learners.count == 1 else Replica(algorithm, share.learners)


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().contiguous().view(torch.uint8).numpy().data, checksum)
    return checksum


def _differ(mine: Tensor | None, theirs: Tensor | None) -> bool:
    if mine is None or theirs is None or mine.shape != theirs.shape:
        return True
    return bool((mine.double() - theirs.double()).norm() > ROUNDING * (theirs.double().norm() + 1e-2))
