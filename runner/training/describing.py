"""Describes a run for its run.json, and notes what a resume has changed of its task or its method."""

import logging
from dataclasses import dataclass, replace
from typing import Self

from collectors.errors import InputError
from runner.agent import Agent
from runner.config import saved
from runner.config.dotted_keys import flatten
from runner.envs.names import UNIDENTIFIED, digest, name_of_callback, name_of_env
from runner.envs.record import RunRecord
from runner.envs.task import OBJECT, Task, differences
from runner.training.request import Request

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Objects:
    """What was given to `train`, as it was before the run could change it."""

    env: dict[str, str]  # as among a task's findings
    callbacks: list[str]

    @classmethod
    def of(cls, request: Request) -> Self:
        env = {} if request.env is None else {OBJECT: digest(request.env)}
        return cls(env, [name_of_callback(x) for x in request.callbacks if getattr(x, "of_the_method", True)])


def describe(agent: Agent, request: Request, objects: Objects, frames: int) -> tuple[RunRecord, RunRecord]:
    """The run as its folder has it, and as it is from `frames` on."""
    folder, named = request.info.folder, request.env_name is not None
    if named and name_of_env(request.env, request.env_name) != agent.config.env.id:
        raise InputError(
            f"cannot resume with env_name={request.env_name!r} (the run has {agent.config.env.id}); "
            "leave it out, or start a new run"
        )
    old, new = flatten(saved.read_config(folder)), flatten(request.info.config)
    scored_on = {} if agent.config.eval.env.id else objects.env
    now = RunRecord(
        Task(Task.of(new, False).settings, agent.envs.training.task.found | objects.env, named),
        Task(Task.of(new, True).settings, agent.envs.evaluation.task.found | scored_on, named),
        objects.callbacks,
    )
    if UNIDENTIFIED in objects.env.values() and not named:
        log.warning(
            "The env %s uses an object that cannot be compared, so a resume cannot tell it from another, "
            'and a report pools this run with no other. Name it, as in train(..., env_name="maze-9").',
            agent.config.env.id,
        )
    if not frames:
        return now, now

    then = RunRecord.read(folder, old)
    different = differences(then.training, now.training)
    had = {key: old.get(key) for key in request.changed or () if saved.is_among(key, saved.OF_THE_METHOD)}
    had |= {f"env.{name}": value for name, (value, _) in different.items() if name in (OBJECT, "wrappers")}
    had |= {f"env.{name}": value for name, (value, _) in different.items() if name.startswith("kwargs.")}
    if then.callbacks not in (None, now.callbacks):
        had["callbacks"] = then.callbacks
    if OBJECT not in then.training.found and saved.without_digest(old["env.id"]) != old["env.id"]:
        log.warning(
            "This run is too old for its env %s to be compared with the one given now, which is taken to be "
            "the same. If it is another, use init_from=.",
            old["env.id"],
        )
    if OBJECT in different:
        log.warning(
            "This env differs from the one that the run was trained on, in its code or a value that it uses. "
            "The run's history is then of two tasks, and a report keeps it apart. If that is not meant, "
            "use init_from=; envs with one env_name= count as one."
        )
    elif then.training.named:  # the same object needs no naming again
        now = replace(now, training=replace(now.training, named=True))
        now = replace(now, evaluation=replace(now.evaluation, named=True))
    changes = [f"{key}={value} until frame {frames}" for key, value in sorted(had.items())]
    return then, replace(now, earlier=[*dict.fromkeys(then.earlier + changes)])
