"""Where the loop's frames come from: a collector, or for an offline algorithm, a count of its updates."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from collectors.runtime.devices import synchronize
from runner.datasets import DatasetWriter
from runner.envs.wrapper_statistics import WrapperStatistics
from runner.learners import Learners
from runner.metrics.device_totals import FLAGGED, LAG, LENGTH, RETURN, SUCCESS, DeviceTotals
from runner.metrics.episodes import EpisodeTracker, per_step, real_steps
from runner.metrics.teams import TeamTracker, team_returns

log = logging.getLogger(__name__)

COPIES = ("policy_copies", "weight_bytes_copied", "batch_bytes_copied", "acting_bytes_copied")
COSTS = ("env_seconds", "policy_seconds", "wait_seconds", "worker_restarts")
PER_RANK = ("frames", "policy_version", "wait_seconds")  # the other counters add up over the learners


class CollectorSource:
    collector: Any  # set once it is built, since it is built with `observe`
    why_eager: str | None = None  # for acting that could have been captured
    acts_during_update = False  # in this process, while a device works through the update
    waits_for: torch.device | None = None  # the update's device, if the next rollout must wait for it

    def __init__(
        self,
        num_envs: int,
        info_keys: tuple[str, ...],
        recorder: DatasetWriter | None,
        learners: Learners,
        staggered: bool = False,
        agents: tuple[str, ...] = (),
    ) -> None:
        self._learners = learners
        self._others: list[dict[str, float]] = []  # the other learners' counters, as of the last row
        self.policy_version, self._has_success = 0, False
        self._num_envs, self._info_keys, self._recorder = num_envs, info_keys, recorder
        self._unseen_info = set(info_keys)
        self._tracker = EpisodeTracker(num_envs, staggered)
        self._teams = TeamTracker(num_envs // len(agents), agents) if agents else None
        self._on_device = DeviceTotals(info_keys, staggered)
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)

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
        self._read_device()
        return self._has_success

    def observe(self, batch: TensorDict) -> None:
        """Called before the batch goes to the learner's device, from where reading it would mean waiting."""
        if batch.get("is_init").is_cpu:
            self._take_in(self._totals_on_host(batch))
        else:
            self._on_device.add(batch, self.policy_version)
            if self._on_device.full:
                self._read_device()
        if self._recorder is not None:
            self._recorder.write(batch.cpu())

    def _read_device(self) -> None:
        logged = {f"env/{name.lstrip('/')}": x for name, x in self.collector.take_env_log().items()}
        self._take_in(self._on_device.take() | logged)

    def _totals_on_host(self, batch: TensorDict) -> dict[str, tuple[float, int]]:
        origin = batch.get("collector")
        envs = per_step(origin.get("traj_ids"))[:, 0] % self._num_envs
        lag, real = self.policy_version - per_step(origin.get("policy_version")), real_steps(batch)
        values = {LAG: lag if real is None else lag[real]}
        if self._teams is None:
            ended = self._tracker.add_batch(batch, envs)
        elif len(ended := np.array([score for _, score in self._teams.add_batch(batch, envs)])):
            values |= {f"train/{name}": x for name, x in team_returns(ended, self._teams.agents).items()}
        if len(ended):
            returns, lengths, flags = ended.T[:3]
            successes, flagged = np.nan_to_num(flags) != 0, ~np.isnan(flags)
            values |= {RETURN: returns, LENGTH: lengths, SUCCESS: successes, FLAGGED: flagged}
        for key in self._info_keys:  # a step whose `info` lacks the key holds NaN
            entries = batch["next", "info", key].numpy()
            entries = entries if real is None else entries[real]
            values[f"train/info/{key}"] = entries[~np.isnan(entries)]
        with np.errstate(invalid="ignore"):
            return {name: (float(x.sum(dtype=np.float64)), x.size) for name, x in values.items()}

    def _take_in(self, totals: dict[str, tuple[float, int]]) -> None:
        """Each metric's sum and count."""
        flagged, episodes = totals.pop(FLAGGED, (0, 0))
        self._has_success |= flagged > 0
        for name, (total, count) in totals.items():
            if count:
                self._sums[name] += total
                self._counts[name] += count
        for key in [key for key in self._info_keys if key in self._unseen_info]:
            if f"train/info/{key}" in self._counts:
                self._unseen_info.discard(key)
            elif episodes:
                log.warning("env.info_keys has %r, which a whole episode never reported; check its name", key)
                self._unseen_info.discard(key)

    def publish_weights(self) -> None:
        self.collector.update_policy_weights_()
        if self.waits_for is not None:  # or the wait would be the first step's, and count as collecting
            synchronize(self.waits_for)
        self.policy_version += 1

    def metrics(self) -> dict[str, float]:
        """What has happened since the last call, on every rank."""
        self._read_device()
        self._take_in_other_ranks()
        row = {name: total / self._counts[name] for name, total in self._sums.items()}
        if RETURN in row:
            row["train/episodes"] = self._counts[RETURN]
            if not self._has_success:
                del row[SUCCESS]
        self._sums.clear()
        self._counts.clear()
        return row

    def _take_in_other_ranks(self) -> None:
        mine = self._sums, self._counts, self._has_success, self.collector.stats()
        first, *others = self._learners.gather(mine)
        if not others:
            return
        self._sums, self._counts, self._has_success, _ = first
        for sums, counts, has_success, _ in others:
            self._has_success |= has_success
            for name in sums:
                self._sums[name] += sums[name]
                self._counts[name] += counts[name]
        self._others = [
            stats for rank, (*_, stats) in enumerate([first, *others]) if rank != self._learners.rank
        ]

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
