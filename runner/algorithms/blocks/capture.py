"""An algorithm's executor, which captures its update where it may and where that pays."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any

from torch import nn

from collectors.capture.consent import is_users_function, modules_of
from collectors.capture.executor import Executor
from collectors.capture.workload import Workload
from runner.algorithms.blocks.descent import Descent
from runner.algorithms.blocks.sizes import count_in
from runner.algorithms.interface import Setup
from runner.networks.grids import has_images

log = logging.getLogger(__name__)

LARGE_IMAGE = 1024  # values
BETWEEN_BATCHES = ("update", "observe_batch")  # the methods that run as Python before each batch's graphs


def executor_for(algorithm: Any, updates: float | None) -> Executor:
    """The run takes so many `updates` from replay, or given None, learns from each batch."""
    setup, settings = algorithm.setup, algorithm.settings
    rows = count_in(settings, "minibatch_size", setup.frames_per_batch)
    has_epochs = updates is None
    if updates is None:
        rows = min(rows, setup.frames_per_batch)
        each_batch = count_in(settings, "epochs") * (setup.frames_per_batch // rows)
        updates = each_batch * setup.total_frames / setup.frames_per_batch
    descents = [part for part in algorithm.own_parts.find().values() if isinstance(part, Descent)]
    weights = sum(parameter.numel() for descent in descents for parameter in descent.trained)
    actions = 0 if algorithm.offline else setup.total_frames // (setup.num_envs or 1)  # compiled with it
    workload = Workload(int(updates), actions, weights * rows, has_large_images(setup), has_epochs)
    return Executor(
        "the update",
        setup.device,
        setup.graphs,
        setup.compile,
        workload,
        partial(_owners, algorithm),
        warn=log.warning,
        is_interrupted=any(is_users_function(getattr(type(algorithm), x, None)) for x in BETWEEN_BATCHES),
    )


def has_large_images(setup: Setup) -> bool:
    return has_images(setup.observation_space, setup.grid, LARGE_IMAGE)


def _owners(algorithm: Any) -> dict[str, object]:
    owners: dict[str, object] = {"self": algorithm}
    for name, part in algorithm.own_parts.find().items():
        if isinstance(part, nn.Module):
            owners |= modules_of(part, f"self.{name}")
    return owners
