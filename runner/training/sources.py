"""Where the loop's frames come from: a collector, or for an offline algorithm, a count of its updates."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from tensordict import TensorDict

from collectors.runtime.devices import synchronize
from runner.datasets import DatasetWriter
from runner.envs.wrapper_statistics import WrapperStatistics
from runner.learners import Learners
from runner.metrics.experience import ExperienceMetrics, Totals, add_up

COPIES = ("policy_copies", "weight_bytes_copied", "batch_bytes_copied", "acting_bytes_copied")
COSTS = ("env_seconds", "policy_seconds", "wait_seconds", "worker_restarts")
PER_RANK = ("frames", "policy_version", "wait_seconds")  # the other counters add up over the learners


class CollectorSource:
    collector: Any  # set once it is built, since it is built with `observe`
    why_eager: str | None = None  # for acting that could have been captured
    acts_during_update = False  # in this process, while a device works through the update
    waits_for: torch.device | None = None  # the update's device, if the next rollout must wait for it

    def __init__(
        self, metrics: ExperienceMetrics, recorder: DatasetWriter | None, learners: Learners
    ) -> None:
        self._metrics, self._recorder, self._learners = metrics, recorder, learners
        self._others: list[dict[str, float]] = []  # the other learners' counters, as of the last row
        self.policy_version = 0

    def begin(self) -> None:
        """Nothing can refuse the run any more."""
        if self._recorder is not None:
            self._recorder.cut()

    def take(self) -> tuple[int, TensorDict | None]:
        """How many new frames the learners have between them, and this one's batch."""
        batch = self.collector.next()
        if self.acts_during_update:  # once the update is queued, a row's read would wait for it
            self._read_device()
        return batch.numel() * self._learners.count, batch

    @property
    def has_success(self) -> bool:
        return self._metrics.has_success

    def observe(self, batch: TensorDict) -> None:
        """Called before the batch goes to the learner's device, from where reading it would mean waiting."""
        self._metrics.add(batch, self.policy_version)
        if self._recorder is not None:
            self._recorder.write(batch.cpu())

    def _read_device(self) -> None:
        self._metrics.add_env_log(self.collector.take_env_log())
        self._metrics.read()

    def publish_weights(self) -> None:
        self.collector.update_policy_weights_()
        if self.waits_for is not None:  # or the wait would be the first step's, and count as collecting
            synchronize(self.waits_for)
        self.policy_version += 1

    def metrics(self) -> dict[str, float]:
        """What has happened since the last call, on every rank."""
        self._read_device()
        ranks = self._learners.gather((self._metrics.take_totals(), self.collector.stats()))
        self._others = [stats for rank, (_, stats) in enumerate(ranks) if rank != self._learners.rank]
        pooled: Totals = {}
        for totals, _ in ranks:
            add_up(pooled, totals)
        return self._metrics.means(pooled)

    def _totals(self) -> dict[str, float]:
        return {
            name: own if name in PER_RANK else own + sum(stats[name] for stats in self._others)
            for name, own in self.collector.stats().items()
        }

    def gather(self, statistics: WrapperStatistics) -> None:
        statistics.gather(self.collector)

    def envs_closed(self) -> AbstractContextManager[None]:
        return self.collector.envs_closed()

    def counters(self) -> dict[str, float]:
        """Totals over the whole run."""
        stats = self._totals()
        return {f"copies/{name}": stats[name] for name in COPIES} | {f"perf/{n}": stats[n] for n in COSTS}

    def graphs(self) -> str | None:
        return self.collector.graphs or self.why_eager

    def state_dict(self) -> dict[str, Any]:
        if self._recorder is not None:
            self._recorder.flush_or_warn()  # a resumed run goes on writing from the checkpoint's frames
        return self.collector.state_dict() | {"counters": self._totals()}

    def load_state_dict(self, state: Mapping[str, Any], frames: int) -> None:
        # An interrupt may have come between the collector's counting a batch and the trainer's.
        learners = self._learners
        counters = state["counters"] | {"frames": frames // learners.count}
        if learners.rank:  # the totals go on in the first
            counters = {name: counters[name] for name in PER_RANK}
        self.collector.load_state_dict({**state, "counters": counters, "seed": learners.seed(state["seed"])})
        self.policy_version = self.collector.stats()["policy_version"]


class DatasetSource:
    """The replay already holds the dataset, and a frame stands for one update."""

    policy_version, has_success, collector, envs_closed = 0, False, None, None
    acts_during_update = False

    def __init__(self, updates_per_call: int) -> None:
        self._updates_per_call = updates_per_call

    def begin(self) -> None:
        """Nothing is recorded."""

    def gather(self, statistics: WrapperStatistics) -> None:
        """No env is stepped."""

    def take(self) -> tuple[int, None]:
        return self._updates_per_call, None

    def publish_weights(self) -> None:
        """No policy is acting."""

    def metrics(self) -> dict[str, float]:
        return {}

    def counters(self) -> dict[str, float]:
        return {f"copies/{name}": 0 for name in COPIES}

    def graphs(self) -> None:
        """No policy is acting."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any], frames: int) -> None:
        """The loop's own frame count is all the state there is."""


DataSource = CollectorSource | DatasetSource
