"""Where the loop's frames come from: a collector, or for an offline algorithm, a count of its updates."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensordict import TensorDict

from runner.datasets import DatasetWriter
from runner.evaluation.episodes import EpisodeTracker, per_step

log = logging.getLogger(__name__)

COPIES = ("policy_copies", "weight_bytes_copied", "batch_bytes_copied", "acting_bytes_copied")
COSTS = ("env_seconds", "policy_seconds", "wait_seconds", "worker_restarts")


class CollectorSource:
    collector: Any  # set once it is built, since it is built with `observe`
    why_eager: str | None = None  # for acting that could have been captured

    def __init__(self, num_envs: int, info_keys: tuple[str, ...], recorder: DatasetWriter | None) -> None:
        self.policy_version = 0
        self._num_envs, self._info_keys, self._recorder = num_envs, info_keys, recorder
        self._unseen_info = set(info_keys)
        self._tracker = EpisodeTracker(num_envs)
        self._episodes: list[np.ndarray] = []
        self._batch_means: dict[str, list[float]] = defaultdict(list)

    def take(self) -> tuple[int, TensorDict | None]:
        """How many new frames there are, and their batch."""
        batch = self.collector.next()
        return batch.numel(), batch

    def observe(self, batch: TensorDict) -> None:
        """Called before the batch goes to the learner's device, from where reading it would mean waiting."""
        origin = batch.get("collector")
        envs = per_step(origin.get("traj_ids"))[:, 0] % self._num_envs
        if len(ended := self._tracker.add_batch(batch, envs)):
            self._episodes.append(ended)
        versions = per_step(origin.get("policy_version"))
        self._batch_means["train/policy_lag"].append(self.policy_version - versions.sum() / versions.size)
        for key in self._info_keys:
            self._note_info(key, batch["next", "info", key].numpy(force=True), episode_ended=len(ended) > 0)
        if self._recorder is not None:
            self._recorder.write(batch.cpu())

    def _note_info(self, key: str, values: np.ndarray, episode_ended: bool) -> None:
        """A step whose `info` lacks the key holds NaN."""
        if len(present := values[~np.isnan(values)]):
            self._batch_means[f"train/info/{key}"].append(present.mean())
            self._unseen_info.discard(key)
        elif episode_ended and key in self._unseen_info:
            log.warning("env.info_keys has %r, which a whole episode never reported; check its name", key)
            self._unseen_info.discard(key)

    def publish_weights(self) -> None:
        self.collector.update_policy_weights_()
        self.policy_version += 1

    def metrics(self) -> dict[str, float]:
        """What has happened since the last call."""
        row = {name: float(sum(means) / len(means)) for name, means in self._batch_means.items()}
        if self._episodes:
            episodes = np.concatenate(self._episodes)
            row["train/return_mean"], row["train/length_mean"] = episodes.mean(axis=0).tolist()
            row["train/episodes"] = len(episodes)
        self._episodes.clear()
        self._batch_means.clear()
        return row

    def counters(self) -> dict[str, float]:
        """Totals over the whole run."""
        stats = self.collector.stats()
        return {f"copies/{name}": stats[name] for name in COPIES} | {f"perf/{n}": stats[n] for n in COSTS}

    def graphs(self) -> str | None:
        return self.collector.graphs or self.why_eager

    def state_dict(self) -> dict[str, Any]:
        if self._recorder is not None:
            self._recorder.flush()  # a resumed run goes on writing from the checkpoint's frames
        return self.collector.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], frames: int) -> None:
        # An interrupt may have come between the collector's counting a batch and the trainer's.
        self.collector.load_state_dict({**state, "counters": state["counters"] | {"frames": frames}})
        self.policy_version = self.collector.stats()["policy_version"]


class DatasetSource:
    """The replay already holds the dataset, and a frame stands for one update."""

    policy_version, collector = 0, None

    def __init__(self, updates_per_call: int) -> None:
        self._updates_per_call = updates_per_call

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
