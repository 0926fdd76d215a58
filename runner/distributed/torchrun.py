"""Whether torchrun has started this process as one of several. Nothing here imports torch until it has."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from collectors.errors import InputError
from runner.distributed.share import Share
from runner.learners import Learners, Stop


def _one_of_several() -> bool:
    # A Slurm script may export WORLD_SIZE for other programs, so that alone does not count.
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def refuse_sweep() -> None:
    if _one_of_several():
        raise InputError(
            "torchrun's learners make one run, and this is a sweep; start one torchrun for each run"
        )


@contextmanager
def joined(timeout: float, stop: Stop) -> Iterator[Share]:
    if not _one_of_several():
        yield Share(Learners())
        return
    from runner.distributed.group import LearnerGroup

    with closing(LearnerGroup(timeout, stop)) as learners:
        yield Share(learners)
