"""Loads a run's newest checkpoint into its algorithm and replay, or says why the run cannot resume."""

import logging
from collections.abc import Mapping
from typing import Any

from collectors.errors import InputError
from runner.agent import Agent
from runner.config.saved import read_config
from runner.config.schema import check_config
from runner.distributed.checkpoints import ReplayShares
from runner.storage.checkpoints import REPLAY, Checkpoints
from runner.storage.run_folder import read_summary

log = logging.getLogger(__name__)

State = Mapping[str, Any]  # a checkpoint's content; empty for a run that starts afresh


def resume(
    agent: Agent, replay: ReplayShares | None, checkpoints: Checkpoints, changed: Mapping[str, str]
) -> State:
    config, algorithm = agent.config, agent.algorithm
    if (newest := checkpoints.load_newest(with_replay=replay is not None)) is None:
        if read_summary(checkpoints.folder.parent).get("status") == "finished":
            raise InputError(
                f"there is no checkpoint in {checkpoints.folder} to resume from; start a new run"
            )
        log.warning("The run had not saved a checkpoint yet, so it starts over.")
        return {}
    path, state = newest
    if not config.checkpoint.keep:
        raise InputError(
            "cannot resume with checkpoint.keep=0, as the run's last checkpoint would not hold its result; "
            "use 1 or more"
        )
    if config.total_frames < state["frames"] and "total_frames" in changed:
        raise InputError(
            f"cannot resume with total_frames={config.total_frames}, as the run has reached "
            f"{state['frames']} frames; give a larger number"
        )
    of_env = ", ".join(text for key, text in changed.items() if key.startswith("env."))
    former = check_config(read_config(checkpoints.folder.parent)).env if of_env else None
    remedy = f"leave out {of_env}" if of_env else "resume with the env that it had"
    agent.envs.require_fit(state, former, f"{remedy}, or start a new run from it with init_from=")
    try:
        algorithm.load_state_dict(state["algorithm"])
        if replay is not None:
            replay.restore(path / REPLAY)
    except (ValueError, RuntimeError, KeyError) as error:
        if not (suspects := [text for key, text in changed.items() if key.startswith(("algo.", "env."))]):
            raise
        raise InputError(
            f"cannot resume with {', '.join(suspects)}, which does not fit the checkpoint; "
            f"leave it out, or start a new run ({error})"
        ) from None
    log.info("Resuming at frame %d from %s", state["frames"], path)
    agent.envs.load_statistics(state)
    return state
