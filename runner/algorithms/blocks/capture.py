"""An algorithm's executor, which captures its update where it may and where that pays."""

from __future__ import annotations

import logging
import math
from functools import partial
from typing import Any

from torch import nn

from collectors.capture.executor import Executor
from collectors.capture.python_state import modules_of
from collectors.capture.workload import Workload
from collectors.envs.spaces import walk
from runner.algorithms.blocks.descent import Descent
from runner.algorithms.blocks.state import find_parts
from runner.algorithms.interface import Setup
from runner.networks.encoders import is_image

log = logging.getLogger(__name__)

LARGE_IMAGE = 4096  # values


def executor_for(algorithm: Any, steps: float, rows: int) -> Executor:
    """The whole run takes `steps` of the optimisers, each on a minibatch of `rows`."""
    setup, descents = algorithm.setup, [x for x in find_parts(algorithm).values() if isinstance(x, Descent)]
    weights = sum(parameter.numel() for descent in descents for parameter in descent.trained)
    workload = Workload(int(steps), 0, weights * rows, has_large_images(setup))
    owners = partial(_owners, algorithm)
    return Executor(
        "the update", setup.device, setup.graphs, setup.compile, workload, owners, warn=log.warning
    )


def has_large_images(setup: Setup) -> bool:
    return any(
        is_image(x) and math.prod(x.shape or ()) >= LARGE_IMAGE for _, x in walk(setup.observation_space)
    )


def _owners(algorithm: Any) -> dict[str, object]:
    owners: dict[str, object] = {"self": algorithm}
    for name, part in find_parts(algorithm).items():
        if isinstance(part, nn.Module):
            owners |= modules_of(part, f"self.{name}")
    return owners
