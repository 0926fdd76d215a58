"""What a job asks the builder for, besides the config. It imports no torch."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.distributed.share import Share
from runner.tracking.interface import RunInfo
from runner.training.seat import Seat
from runner.training.stopping import StopRequest


@dataclass(frozen=True)
class Request:
    info: RunInfo
    typed: Container[str]  # the keys of the overrides
    changed: Mapping[str, str] | None  # how a resumed run's config differs from before; None for a new run
    env: Any  # one that was given as a Python object
    env_name: str | None
    callbacks: Sequence[object]
    stop: StopRequest
    share: Share
    seat: Seat
