"""One share of the envs and whatever acts in them. It is the same in this process, in another, or on Ray."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Any

import numpy as np
import torch

from collectors.batches.arrays import Array
from collectors.batches.layout import Key
from collectors.batches.pools import slots_in
from collectors.envs.interface import Envs
from collectors.inference.central import ServedActor
from collectors.policy.actor import Actor, PolicyActor
from collectors.policy.copy_rule import build
from collectors.policy.probing import probe
from collectors.policy.random_actor import RandomActor
from collectors.policy.tensors import unsaved_buffers, weights_of
from collectors.rollout import Stepper
from collectors.runtime.seeding import Seeds
from collectors.workers.messages import Assignment, Attachment, Built, Description, Failure, Order, Report


class Worker:
    def __init__(
        self, pulse: Any, owns_process: bool, wait_for_action: Callable[[], None] | None = None
    ) -> None:
        self._pulse, self._owns_process, self._wait_for_action = pulse, owns_process, wait_for_action
        self._envs: Envs | None = None
        self.policy: Any = None

    def open(self, assignment: Assignment) -> Description:
        self._assignment = assignment
        self._take_seeds(assignment.seeds)
        envs = self._build_envs()
        self._stepper.start(assignment.first_episode, self._seeds.envs(self._first_env, envs.count))
        self._brief = replace(
            assignment.brief, observations=envs.observations.fields, actions=envs.actions.fields
        )
        observation = [torch.as_tensor(leaf).numpy(force=True) for leaf in self._stepper.observation]
        built = None
        if assignment.policy_factory:
            placed = build(assignment.policy_factory, assignment.policy_device)
            self.policy = placed.policy
            built = Built(
                placed.device, probe(PolicyActor(placed.policy, placed.device, self._brief), observation)
            )
            if assignment.worker == 0:
                weights = {name: tensor.detach().cpu() for name, tensor in weights_of(self.policy).items()}
                built = replace(built, weights=weights, unsaved_buffers=unsaved_buffers(self.policy))
        masked, device = envs.spends_step_on_reset, envs.arrays.device
        return Description(os.getpid(), envs.count, self._brief, masked, device, observation, built)

    def _take_seeds(self, seeds: Seeds) -> None:
        self._seeds = seeds
        if self._owns_process:
            seeds.seed_process(self._assignment.worker)

    def _build_envs(self) -> Envs:
        job = self._assignment
        self._envs = envs = job.source.build(job.worker, self._seeds, job.rules.episode_cap is not None)
        self._first_env = job.worker * envs.count
        self._stepper = Stepper(envs, job.rules, self._first_env, job.workers * envs.count, self._pulse)
        return envs

    def attach(self, attachment: Attachment) -> None:
        self._attachment, envs = attachment, self._stepper.envs
        slots = slots_in(attachment.slots, attachment.layout) if attachment.slots else []
        self._slots = [{key: array[attachment.rows] for key, array in slot.arrays.items()} for slot in slots]
        self.policy = attachment.receiver.open(self.policy)
        self._actor: Actor | None = None
        if attachment.served and self._wait_for_action:
            self._actor = ServedActor(list(envs.actions.fields), self._wait_for_action)
        elif self.policy is not None:
            actor = PolicyActor(self.policy, attachment.policy_device, self._brief)
            self._actor = actor.prepare(attachment.outputs, envs.arrays)
        self._seed_actors()

    def _seed_actors(self) -> None:
        state, outputs = list(self._brief.state), self._attachment.outputs
        self._random = RandomActor(self._stepper.envs, self._first_env, self._seeds, state, outputs)
        if isinstance(self._actor, PolicyActor):
            self._actor.seed(self._seeds.policy(self._assignment.worker))

    def collect(self, order: Order, batch: dict[Key, Array] | None = None) -> Report:
        """Fill `batch`, or this worker's rows of the shared slot that the order names."""
        batch = batch or self._slots[order.slot]
        attachment, arrays = self._attachment, self._stepper.envs.arrays
        actor = self._random if order.random or self._actor is None else self._actor
        target, staged, copied = batch, False, 0
        if arrays.device is not None and isinstance(next(iter(batch.values())), np.ndarray):
            staged = arrays.device.type != "cpu"  # then the rollout stays on the device, and crosses once
            target = {
                k: arrays.zeros(a.shape, a.dtype) if staged else torch.from_numpy(a) for k, a in batch.items()
            }
        version = attachment.receiver.acquire(order.enclosure)
        env_seconds, policy_seconds = self._stepper.run(target, actor, version)
        if staged:
            for key, array in batch.items():
                array[:] = target[key].numpy(force=True)
                copied += array.nbytes
        attachment.receiver.release()
        if attachment.replay_buffer is not None:
            attachment.replay_buffer.extend(batch, self._first_env)
        graphs = str(actor.graphs) if isinstance(actor, PolicyActor) and actor.graphs else None
        return Report(monotonic(), env_seconds, 0.0 if attachment.served else policy_seconds, copied, graphs)

    def restart(self, first_episode: int, seeds: Seeds | None) -> None:
        """Begin new episodes, and with `seeds` new random streams too."""
        if seeds is None:
            return self._stepper.start(first_episode)
        self._take_seeds(seeds)
        if self._assignment.source.seeded_when_built:
            self.close()
            self._build_envs()
        self._stepper.start(first_episode, seeds.envs(self._first_env, self._stepper.envs.count))
        self._seed_actors()

    def on_envs(self, method: str, *args: Any) -> Any:
        """`call` or `set_attr`. A mistake is the caller's, so it is returned and the worker lives."""
        try:
            return getattr(self._stepper.envs, method)(*args)
        except AttributeError as error:
            return Failure(AttributeError, str(error))
        except Exception as error:
            return Failure.of(error)

    def close(self) -> None:
        envs, self._envs = self._envs, None
        if envs is not None:
            envs.close()
