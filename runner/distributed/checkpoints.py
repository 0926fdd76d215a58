"""The first learner writes checkpoints for them all, and only its random state is in them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.distributed.share import Share
from runner.storage import random_state
from runner.storage.checkpoints import Checkpoints


class _ReadOnly(Checkpoints):
    def _nothing(self, *_: Any) -> None:
        pass

    set_aside_after = save = save_best = save_elsewhere = save_initial = load_best = _nothing  # type: ignore[assignment]


def checkpoints_of(share: Share, run: Path, keep: int) -> Checkpoints:
    return (_ReadOnly if share.learners.rank else Checkpoints)(run, keep)


def resume_randomness(share: Share, seed: int, state: Mapping[str, Any]) -> None:
    if share.learners.rank:  # its networks were built from the run's seed, but its noise must be its own
        random_state.seed_all(share.seed(seed + state.get("frames", 0)))
    elif state:
        random_state.restore(state["random"])
