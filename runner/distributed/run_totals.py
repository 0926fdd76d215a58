"""What all the learners have collected between them."""

from collections.abc import Mapping
from typing import Any

from runner.distributed.share import Share
from runner.metrics.experience import Totals, add_up

PER_RANK = ("frames", "policy_version", "wait_seconds")  # the collector's other counters add up


class RunTotals:
    def __init__(self, share: Share) -> None:
        self._learners, self.frames = share.learners, share.whole_of
        self._others: list[dict[str, float]] = []  # the other learners' counters, at the last log entry

    def metrics(self, totals: Totals, counters: dict[str, float]) -> Totals:
        """The whole run's, from this process's."""
        pooled: Totals = {}
        ranks = self._learners.gather((totals, counters))
        for theirs, _ in ranks:
            add_up(pooled, theirs)
        self._others = [theirs for rank, (_, theirs) in enumerate(ranks) if rank != self._learners.rank]
        return pooled

    def counters(self, own: dict[str, float]) -> dict[str, float]:
        return {
            name: count if name in PER_RANK else count + sum(theirs[name] for theirs in self._others)
            for name, count in own.items()
        }

    def own_state(self, state: Mapping[str, Any], frames: int) -> dict[str, Any]:
        """This process's collector's, from the one that was saved when the run had `frames`."""
        counters = state["counters"] | {"frames": frames // self._learners.count}
        if self._learners.rank:  # the totals go on in the first
            counters = {name: counters[name] for name in PER_RANK}
        return {**state, "counters": counters, "seed": self._learners.seed(state["seed"])}
