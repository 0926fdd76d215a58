"""How several learners divide one run. The config's sizes are totals, so their number changes no setting."""

import copy
import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from collectors.errors import InputError
from collectors.runtime.checks import divide
from runner.config import saved
from runner.config.schema import Config, check_config
from runner.learners import Learners
from runner.storage.lock import LOCK

log = logging.getLogger(__name__)

SECONDS_TO_SEE_FOLDER = 5.0  # a network file system shows a new file late


def config_of_rank(plain: dict[str, Any], learners: Learners) -> Config:
    """With this rank's share of the envs, the batch, the minibatch and replay, and with its own device."""
    whole = check_config(plain)
    if (count := learners.count) == 1:
        return whole
    for rank, theirs in enumerate(configs := learners.gather(plain)):
        if changed := saved.changes(configs[0], theirs, typed=theirs):
            raise InputError(
                f"rank {rank} was started with {', '.join(changed.values())}; "
                "give every machine the same command"
            )
    if whole.record is not None:
        raise InputError(
            f"{count} learners cannot record into one dataset; use record=null, or record with one learner"
        )
    mine: dict[str, Any] = copy.deepcopy(plain) | {"device": learners.place(whole.device)}
    shared = {"algo.minibatch_size": mine["algo"].get("minibatch_size")}
    if not whole.offline:  # offline, a frame is an update, and every rank takes part in each
        shared |= {f"collector.{n}": getattr(whole.collector, n) for n in ("num_envs", "frames_per_batch")}
    shares = {
        key: divide(key, int(size), "learners", count) for key, size in shared.items() if _is_count(size)
    }
    for key, share in shares.items():
        node, name = key.split(".")
        mine[node][name] = share
    if isinstance(replay := mine["algo"].get("replay"), dict) and _is_count(replay.get("capacity")):
        replay["capacity"] = -(-int(replay["capacity"]) // count)
    log.info("Learners: %d, each with %s", count, ", ".join(f"{key}={n}" for key, n in shares.items()))
    return check_config(mine)


def _is_count(value: Any) -> bool:
    """Anything else is for the algorithm to refuse."""
    return type(value) in (int, float) and value >= 1 and value % 1 == 0


def folder_of_first(own: Path, learners: Learners) -> Path:
    """The run's folder, which rank 0 has locked. Every rank must see that very one."""
    if learners.count == 1:
        return own
    folder, record = learners.from_first((own, _lock_record(own)))
    if folder != own:
        with suppress(OSError):
            own.rmdir()  # Hydra has made it, under this process's own default name
    deadline = time.monotonic() + SECONDS_TO_SEE_FOLDER
    while _lock_record(folder) != record:
        if time.monotonic() > deadline:
            raise InputError(
                f"this machine does not see rank 0's folder {folder}; "
                "set hydra.run.dir= to a path on a file system that all the machines share"
            )
        time.sleep(0.1)
    return folder


def _lock_record(folder: Path) -> bytes | None:
    with suppress(OSError):
        return (folder / LOCK).read_bytes()
    return None
