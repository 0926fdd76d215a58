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
from runner.config.wrapper_statistics import WrapperStatistics
from runner.datasets import DatasetWriter
from runner.evaluation.episodes import EpisodeTracker, per_step, real_steps, success_rate
from runner.learners import Learners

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
        self, num_envs: int, info_keys: tuple[str, ...], recorder: DatasetWriter | None, learners: Learners
    ) -> None:
        self._learners = learners
        self._others: list[dict[str, float]] = []  # the other learners' counters, as of the last row
        self.policy_version, self.has_success = 0, False
        self._num_envs, self._info_keys, self._recorder = num_envs, info_keys, recorder
        self._unseen_info = set(info_keys)
        self._tracker = EpisodeTracker(num_envs)
        self._episodes: list[np.ndarray] = []
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)

    def begin(self) -> None:
        """Nothing can refuse the run any more."""
        if self._recorder is not None:
            self._recorder.cut()

    def take(self) -> tuple[int, TensorDict | None]:
        """How many new frames the learners have between them, and this one's batch."""
        batch = self.collector.next()
        return batch.numel() * self._learners.count, batch

    def observe(self, batch: TensorDict) -> None:
        """Called before the batch goes to the learner's device, from where reading it would mean waiting."""
        origin = batch.get("collector")
        envs = per_step(origin.get("traj_ids"))[:, 0] % self._num_envs
        if len(ended := self._tracker.add_batch(batch, envs)):
            self._episodes.append(ended)
            self.has_success = self.has_success or not np.isnan(ended[:, 2]).all()
        versions = per_step(origin.get("policy_version"))
        self._add("train/policy_lag", self.policy_version - versions)
        for key in self._info_keys:
            values, real = batch["next", "info", key].numpy(force=True), real_steps(batch)
            self._note_info(key, values if real is None else values[real], episode_ended=len(ended) > 0)
        if self._recorder is not None:
            self._recorder.write(batch.cpu())

    def _add(self, name: str, values: np.ndarray) -> None:
        self._sums[name] += float(values.sum(dtype=np.float64))
        self._counts[name] += values.size

    def _note_info(self, key: str, values: np.ndarray, episode_ended: bool) -> None:
        """A step whose `info` lacks the key holds NaN."""
        if len(present := values[~np.isnan(values)]):
            self._add(f"train/info/{key}", present)
            self._unseen_info.discard(key)
        elif episode_ended and key in self._unseen_info:
            log.warning("env.info_keys has %r, which a whole episode never reported; check its name", key)
            self._unseen_info.discard(key)

    def publish_weights(self) -> None:
        self.collector.update_policy_weights_()
        if self.waits_for is not None:  # or the wait would be the first step's, and count as collecting
            synchronize(self.waits_for)
        self.policy_version += 1

    def metrics(self) -> dict[str, float]:
        """What has happened since the last call, on every rank."""
        self._take_in_other_ranks()
        row = {name: total / self._counts[name] for name, total in self._sums.items()}
        if self._episodes:
            episodes = np.concatenate(self._episodes)
            with np.errstate(invalid="ignore"):
                row["train/return_mean"], row["train/length_mean"] = episodes[:, :2].mean(axis=0).tolist()
            row["train/episodes"] = len(episodes)
            if self.has_success:
                row["train/success_rate"] = success_rate(episodes[:, 2])
        for gathered in (self._episodes, self._sums, self._counts):
            gathered.clear()
        return row

    def _take_in_other_ranks(self) -> None:
        mine = self._episodes, self._sums, self._counts, self.has_success, self.collector.stats()
        first, *others = self._learners.gather(mine)
        if not others:
            return
        self._episodes, self._sums, self._counts, self.has_success, _ = first
        for episodes, sums, counts, has_success, _ in others:
            self._episodes += episodes
            self.has_success |= has_success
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
