"""Checkpoints of a run with several learners. Rank 0 writes them for all.

A checkpoint holds the random state of rank 0 only. The replay buffer of rank 0 is in replay/, and that of
every other rank is in replay/RANK/.
"""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from collectors.errors import InputError
from collectors.replay import ReplayBuffer
from collectors.replay.shares import restore_share
from runner.distributed.share import Share
from runner.storage import random_state
from runner.storage.checkpoints import REPLAY, Checkpoints
from runner.storage.run_folder import SCRATCH

log = logging.getLogger(__name__)


class _ReadOnly(Checkpoints):
    """The checkpoints of a rank other than 0, which can resume from them but writes nothing."""

    def _nothing(self, *_: Any) -> None:
        pass

    set_aside_after = save = save_best = save_elsewhere = save_initial = load_best = _nothing  # type: ignore[assignment]


def checkpoints_of(share: Share, run: Path, keep: int) -> Checkpoints:
    return (_ReadOnly if share.learners.rank else Checkpoints)(run, keep)


def resume_randomness(share: Share, seed: int, state: Mapping[str, Any]) -> None:
    # Every rank builds its networks from the run's seed, but each needs noise of its own.
    if share.learners.rank:
        random_state.seed_all(share.seed(seed + state.get("frames", 0)))
    elif state:
        random_state.restore(state["random"])


class ReplayShares:
    """Saves and restores the replay buffers of all learners, whose number may change at a resume."""

    def __init__(self, replay: ReplayBuffer, share: Share, checkpoints: Checkpoints) -> None:
        self._replay, self._learners, self._checkpoints = replay, share.learners, checkpoints
        self._scratch = checkpoints.folder.parent / SCRATCH
        self._others = [str(rank) for rank in range(1, share.learners.count)]
        self._handed_in = False

    def hand_in(self, frames: int) -> None:
        """Every rank but rank 0 writes its buffer to the scratch folder, from where `save` moves it."""
        rank, failure = self._learners.rank, None
        self._handed_in = False
        saved_already, *others = self._learners.gather(self._checkpoints.folder_at(frames).exists())
        if saved_already or not others:
            return
        if rank:
            try:
                self._replay.save(self._scratch / REPLAY / str(rank))
            except OSError as error:
                failure = error
        if failure := next(filter(None, self._learners.gather(failure)), None):
            raise failure
        self._handed_in = True

    def save(self, folder: Path) -> None:
        """Saves all buffers. A share that was not handed in is copied from the last checkpoint."""
        self._replay.save(folder)
        before = [path / REPLAY for path in self._checkpoints.newest_first()[:1]]
        for name in self._others:
            if self._handed_in and (staged := self._scratch / REPLAY / name).exists():
                shutil.move(staged, folder / name)
            elif before and _names_in(before[0]) == self._others:
                shutil.copytree(before[0] / name, folder / name)

    def restore(self, folder: Path) -> None:
        rank, count, names = self._learners.rank, self._learners.count, _names_in(folder)
        saves = [folder, *(folder / name for name in names)]
        if names == self._others:
            self._replay.restore(saves[rank])
            if dropped := self._replay.stored_info - {key[-1] for key in self._replay.extra_keys}:
                raise InputError(f"its replay holds info's {sorted(dropped)}, which new steps would lack")
            return
        log.info("Replay was saved by %d learner(s), and is redistributed among %d.", len(saves), count)
        with self._replay.refilling() as replay:
            restore_share(replay, saves, rank, count, self._scratch)


def _names_in(folder: Path) -> list[str]:
    return sorted((path.name for path in folder.glob("*") if path.name.isdecimal()), key=int)
