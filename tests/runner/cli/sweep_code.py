"""Callbacks with which a sweep's jobs show what they were given, or meet a mishap."""

import json
import os
import signal
import time
from pathlib import Path

import torch

from tests.runner.user_code import Dial

STARTS = []  # a process that ran two jobs would have two entries


class Witness:
    """Notes each start of a job in a file of the job's, which it never closes."""

    def on_start(self, run):
        STARTS.append(self)
        variables = {name: x for name, x in os.environ.items() if name.startswith("CUDA_")}
        self.file = (run.folder / "starts.jsonl").open("a")
        self.file.write(json.dumps({"jobs_in_process": len(STARTS), "frames": run.frames} | variables) + "\n")
        print("a line of the user's")


def starts(job):
    return [json.loads(line) for line in (job.folder / "starts.jsonl").read_text().splitlines()]


class DiesOnce:
    def __init__(self, at, mark):
        self.at, self.mark = at, Path(mark)

    def on_batch(self, run, batch):
        if run.frames == self.at and not self.mark.exists():
            self.mark.touch()
            signal.raise_signal(signal.SIGKILL)


class Waits:
    """Holds each job of these seeds at frame 20, until the sweep's folder has a file called `go`."""

    def __init__(self, seed, seeds):
        self.waits = seed in seeds

    def on_batch(self, run, batch):
        if self.waits and run.frames >= 20 and not (run.folder.parent / "go").exists():
            (run.folder / "waiting").touch()
            time.sleep(0.5)


class StopsAfter:
    def __init__(self, seconds):
        self.seconds = seconds

    def on_start(self, run):
        self.end = time.monotonic() + self.seconds

    def on_batch(self, run, batch):
        if time.monotonic() > self.end:
            run.stop()


class FailsInCompany:
    """At frame 20 it raises `error` the first `times` that the job gets there."""

    def __init__(self, error, times):
        self.error, self.times = error, times

    def on_batch(self, run, batch):
        failures = run.folder / "failures"
        if run.frames == 20 and len(before := failures.read_text() if failures.exists() else "") < self.times:
            failures.write_text(before + "x")
            raise RuntimeError(self.error)


class GpuFault:
    """The job of seed 0 reads beyond a tensor's end, which is fatal to every client of an MPS server."""

    def __init__(self, seed):
        self.seed = seed

    def on_log(self, run, row):
        if self.seed == 0 and run.frames > 3000:
            torch.ones(2, device="cuda")[torch.tensor([9], device="cuda")].item()


class WideDial(Dial):
    """As wide as a network that takes every core."""

    def __init__(self, setup, settings):
        from collectors.capture.executor import Executor
        from collectors.capture.workload import Workload

        super().__init__(setup, settings)
        wide = Workload(has_large_images=True)
        self.update_graphs = Executor("the update", setup.device, "off", workload=wide, eager_because="wide")
