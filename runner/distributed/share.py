"""This process's share of a run: all of it, unless torchrun has started several learners.

Whatever prepares a run asks this, and so knows nothing of ranks. It imports no torch.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collectors.errors import InputError
from runner.config.schema import Config
from runner.distributed.ranks import config_of_rank, folder_of_first
from runner.learners import Learners, T
from runner.storage import run_folder


@dataclass(frozen=True)
class Share:
    learners: Learners

    def once(self, work: Callable[[], T]) -> T | None:
        """For what a run must not do twice, such as writing its files. Other processes get None at once."""
        return None if self.learners.rank else work()

    def agreed(self, work: Callable[[], T]) -> T:
        """It is done `once`, and every process waits for the result."""
        result: Any = self.once(work)
        return self.learners.from_first(result)

    @contextmanager
    def in_folder(self, own: Path, logger: logging.Logger) -> Iterator[Path]:
        """The run's folder, once it has been taken. Each further learner has a log of its own there."""
        folder, rank = folder_of_first(own, self.learners), self.learners.rank
        own_log = run_folder.logging_to(folder / f"runner-{rank}.log", logger, warnings_from=f"rank {rank}")
        with own_log if rank else nullcontext():
            yield folder

    def restarted(self) -> bool:
        """Whether Slurm or torchrun has started this run before. A torchrun counts only its own failures."""
        return any(self.learners.gather(run_folder.requeued()))

    def config(self, plain: dict[str, Any]) -> Config:
        """With this share's sizes."""
        return config_of_rank(plain, self.learners)

    def part_of(self, frames: int) -> int:
        """Of a number of the whole run's, rounded up."""
        return -(-frames // self.learners.count)

    def whole_of(self, frames: int) -> int:
        return frames * self.learners.count

    def seed(self, seed: int) -> int:
        return self.learners.seed(seed)

    def averaging(self) -> AbstractContextManager[None]:
        """An algorithm that is built in it learns from the whole run's data."""
        return self.learners.as_current()

    def require_same_checkpoint(self, frames: int | None, folder: Path) -> None:
        if len(set(self.learners.gather(frames))) > 1:
            raise InputError(f"the machines see different checkpoints in {folder}; resume again")

    def wait_for_all(self) -> None:
        """Raises if the run has failed elsewhere."""
        self.learners.barrier()

    def leave(self, reason: str) -> None:
        self.learners.leave(reason)
