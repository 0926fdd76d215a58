"""What goes wrong, when, and under which collector; and how the run may then end."""

import random
from dataclasses import dataclass
from typing import Self

BATCH, INTERVAL, TOTAL = 32, 128, 1024
TIMEOUT = 3

MOMENTS = ("start-up", "collection", "update", "evaluation", "save", "shutdown")
COLLECTORS = {"single": 3, "multisync": 2, "overlap": 1, "multiasync": 3, "ray": 1}  # with their odds
SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGTERM to all")
OF_WORKERS = ("worker killed", "worker hangs", "worker paused")
OF_ENVS = ("env raises", "env crashes", "env hangs")
OF_THE_RUN = ("run killed", "run paused", "all paused", "console closed", "disk fills", "disk stays full")


@dataclass(frozen=True)
class Case:
    name: str
    fault: str
    moment: str
    collector: str
    algo: str
    frames: int  # the fault waits for its moment to come after this many
    delay: float  # seconds from the moment's start

    @classmethod
    def pick(cls, seed: int, number: int) -> Self:
        rng = random.Random(f"{seed}/{number}")
        [collector] = rng.choices([*COLLECTORS], [*COLLECTORS.values()])
        faults = (*SIGNALS, *OF_ENVS, *OF_THE_RUN, "run killed", *OF_WORKERS * (collector != "single"))
        fault, moment, algo = rng.choice(faults), rng.choice(MOMENTS), rng.choice(["ppo", "sac"])
        return cls(
            str(number), fault, moment, collector, algo, rng.randrange(BATCH, TOTAL // 2), rng.random() / 100
        )

    def __str__(self) -> str:
        return f"{self.name}: {self.fault} in {self.moment}, {self.algo} under {self.collector}"

    @property
    def needs_a_stop(self) -> bool:
        """Nothing times an env in the run's own process, and a worker has minutes to start."""
        unwatched = self.moment == "start-up" or (self.collector == "single" and self.moment != "shutdown")
        return self.fault in ("env hangs", "worker hangs") and unwatched

    @property
    def endings(self) -> set[str]:
        """The statuses that are right. "killed" stands for a process that had no chance to give one."""
        alone, late = self.collector == "single", self.moment == "shutdown"
        if self.fault == "run killed" or (self.fault == "env crashes" and alone):
            return {"killed"}
        if self.fault in SIGNALS or self.needs_a_stop:
            return {"finished" if late else "interrupted"}
        if self.fault == "disk stays full" or (self.fault == "disk fills" and late):
            return {"failed"}
        if self.moment == "start-up" and self.fault in ("worker killed", *OF_ENVS, "disk fills"):
            return {"failed", "finished"}  # a worker that fails before it is ready is not replaced
        if self.fault == "env raises" and alone and self.moment in ("update", "save"):
            return {"failed", "finished"}  # the next env to step may be evaluation's
        return {
            "failed" if self.fault == "env raises" and alone and self.moment == "collection" else "finished"
        }
