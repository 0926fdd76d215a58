"""One case: the real command, its fault, and then the checks and a resume."""

import contextlib
import errno
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from runner.cli.main import main
from runner.storage.checkpoints import Checkpoints
from runner.storage.run_folder import read_summary
from scripts.chaos import inside
from scripts.chaos.cases import BATCH, INTERVAL, OF_ENVS, OF_WORKERS, SIGNALS, TIMEOUT, TOTAL, Case

PATIENCE = 90  # seconds, beyond which something hangs
ALGORITHMS = {
    "ppo": ["algo.epochs=2", "algo.minibatch_size=16"],
    "sac": ["algo.minibatch_size=16", "algo.updates_per_frame=0.0625", "algo.init_random_frames=32"],
}


class Violation(Exception):
    pass


def check(holds: object, failure: str) -> None:
    if not holds:
        raise Violation(failure)


def within(seconds: float, condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def descendants() -> set[psutil.Process]:
    """Orphans too, since this process adopts them."""
    alive = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                alive.add(process)
    return alive


def shared_memory() -> set[Path]:
    """Where /dev/shm is also other programs', only torch's files count."""
    return set(Path("/dev/shm").glob("*" if "CHAOS_OWN_MOUNTS" in os.environ else "torch_*"))


def send(processes: set[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def small_disk(folder: Path) -> Iterator[None]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "chaos", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class Trial:
    def __init__(self, case: Case, scratch: Path) -> None:
        self._case, self._scratch = case, scratch
        self._control, self._disk, self._folder = scratch / "control", scratch / "disk", scratch / "disk/run"
        self._others = descendants()
        self.output = ""

    def run(self) -> str:
        """How the run ended. Raises `Violation`."""
        for folder in (self._control, self._disk):
            folder.mkdir()
        shared = shared_memory()
        with small_disk(self._disk) if self._case.fault.startswith("disk") else contextlib.nullcontext():
            try:
                status = self._break()
                check(within(20, lambda: not self._family()), f"orphans: {self._family()}")
            finally:
                send(self._family(), signal.SIGKILL)
                with contextlib.suppress(OSError):
                    self.output += (self._folder / "runner.log").read_text()
            check(not (left := shared_memory() - shared), f"shared memory leaked: {left}")
            ending = self._check_ending(status)
            self._resume(ending)
        return ending

    def _family(self) -> set[psutil.Process]:
        return descendants() - self._others

    def _arguments(self) -> list[str]:
        case, control = self._case, self._control
        witness = (
            f"control: '{control}', moment: {case.moment}, frames: {case.frames}, relief: {2 * INTERVAL}"
        )
        collector = {"overlap": ["collector=multisync", "collector.overlap=true"]}
        return [
            *collector.get(case.collector, [f"collector={case.collector}"]),
            *(f"algo={case.algo}", "algo.hidden=[16]", *ALGORITHMS[case.algo], "logger=none", "device=cpu"),
            *("env=gym", f"env.id={inside.__name__}:Counter-v0", f"+env.kwargs.control='{control}'"),
            *("+eval.env.kwargs.evaluates=true", "eval.episodes=2", f"eval.every_frames={3 * INTERVAL}"),
            *(f"collector.frames_per_batch={BATCH}", f"log_every_frames={BATCH}", f"total_frames={TOTAL}"),
            *(f"collector.timeout={TIMEOUT}", "collector.max_restarts=5", "collector.num_envs=2"),
            *(f"checkpoint.every_frames={INTERVAL}", f"hydra.run.dir='{self._folder}'"),
            f"callbacks=[{{_target_: {inside.__name__}.Witness, {witness}}}]",
        ]

    def _break(self) -> int:
        case, control = self._case, self._control
        (control / ("wait for start-up" if case.moment == "start-up" else "unarmed")).touch()
        with subprocess.Popen(
            [sys.executable, "-m", "runner", *self._arguments()],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"TMPDIR": str(self._scratch)},
            start_new_session=True,
            pipesize=1 << 20,
        ) as run:
            try:
                halted = control / "halted"
                within(PATIENCE, lambda: halted.is_symlink() or run.poll() is not None)
                check(halted.is_symlink(), "the run never came to its moment")
                self._inject(run, int(halted.readlink().name))
                if case.needs_a_stop:
                    time.sleep(1)
                    run.terminate()
                check(within(PATIENCE, lambda: run.poll() is not None), "the run hangs")
            finally:
                run.kill()
                if run.stdout and not run.stdout.closed:
                    os.set_blocking(run.stdout.fileno(), False)
                    self.output = (run.stdout.read() or b"").decode(errors="replace")
        return run.returncode

    def _inject(self, run: subprocess.Popen[bytes], halted: int) -> None:
        fault, control, family = self._case.fault, self._control, self._family()
        # Where little of the run is left, a delay could miss it.
        early = fault in OF_ENVS or self._case.moment in ("start-up", "shutdown")
        if not early:
            (control / "go").touch()
            time.sleep(self._case.delay)
        (control / fault).touch()
        victims = {process for process in family if process.pid == run.pid}
        if fault in OF_WORKERS:
            pid = self._numbers("worker")[0] if halted == run.pid else halted
            victims = {process for process in family if process.pid == pid}
        elif "all" in fault:
            victims = family

        if fault == "SIGINT":
            os.killpg(run.pid, signal.SIGINT)  # as a terminal sends it
        elif fault in SIGNALS:
            send(victims, signal.Signals[fault.split()[0]])
        elif fault.endswith("killed"):
            send(victims, signal.SIGKILL)
        elif fault.endswith("paused") or fault == "worker hangs":
            send(victims, signal.SIGSTOP)
            if fault.endswith("paused"):
                time.sleep(TIMEOUT / 3 if fault in OF_WORKERS else TIMEOUT + 1)
                send(victims, signal.SIGCONT)
        elif fault == "console closed" and run.stdout:
            run.stdout.close()
        elif fault.startswith("disk"):
            self._fill_disk()
        (control / "go").touch()

    def _fill_disk(self) -> None:
        with (self._disk / "ballast").open("wb", buffering=0) as ballast:
            try:
                while True:
                    ballast.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def _numbers(self, prefix: str) -> list[int]:
        return sorted(int(path.name.split()[-1]) for path in self._control.glob(f"{prefix} [0-9]*"))

    def _saved_frames(self) -> int:
        checkpoints = Checkpoints(self._folder)
        newest = checkpoints.load_newest(with_replay=False)
        check(not newest or newest[0] == checkpoints.newest_first()[0], "the newest checkpoint is damaged")
        return newest[1]["frames"] if newest else 0

    def _check_ending(self, status: int) -> str:
        case, summary = self._case, read_summary(self._folder)
        by_status = "killed" if status < 0 else {0: "finished", 1: "failed"}.get(status, "interrupted")
        ending = summary.get("status", by_status)
        signalled_late = (ending, by_status) == ("finished", "interrupted") and case.fault in SIGNALS
        check(
            ending == by_status or signalled_late, f"the summary says {ending}, and the exit status {status}"
        )
        check(ending in case.endings, f"it ended as {ending}: {summary.get('error')}")
        check(summary or ending == "killed" or case.fault.startswith("disk"), "there is no summary")
        check(ending != "finished" or summary["frames"] == TOTAL, "it finished early")
        if case.fault.endswith("paused"):
            check("replacing a worker" not in self.output, "a pause was taken for a hang")

        (self._disk / "ballast").unlink(missing_ok=True)
        for spare in self._scratch.glob("onecopy-*/checkpoints/frames-*"):  # as the error says to
            (self._folder / "checkpoints").mkdir(exist_ok=True)
            subprocess.run(["mv", spare, self._folder / "checkpoints"], check=True)
        lost = max(self._numbers("learned"), default=0) - self._saved_frames()
        check(lost <= (INTERVAL if ending == "killed" else 0), f"{lost} frames were lost")
        return str(ending)

    def _resume(self, ending: str) -> None:
        saved = self._saved_frames()
        for file in self._control.iterdir():
            if file.name != "bad batch":
                file.unlink()
        # In this process, which has torch loaded, and on the cheapest collector.
        with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
            status = main([f"resume={self._folder}", "collector=single", "collector.overlap=false"])
        self.output += output.getvalue()
        summary = read_summary(self._folder)
        check(
            (status, summary.get("status")) == (0, "finished"), f"the resume ended with {status}: {summary}"
        )
        check(
            self._numbers("started at") == ([] if ending == "finished" else [saved]), "it resumed elsewhere"
        )
        check(summary["eval/return_mean"] == inside.LENGTH, f"the score is {summary['eval/return_mean']}")
        check(not (self._control / "bad batch").exists(), "a batch held a bad transition")
        rows = [json.loads(line) for line in (self._folder / "metrics.jsonl").read_text().splitlines()]
        history = [row["frames"] for row in rows]
        check(
            history == list(range(BATCH, TOTAL + 1, BATCH)), f"the history has a gap or a repeat: {history}"
        )


def passes(case: Case) -> bool:
    with tempfile.TemporaryDirectory(prefix="chaos") as scratch:
        trial = Trial(case, Path(scratch))
        try:
            print(f"ok     {case}: {trial.run()}", flush=True)
        except Violation as violation:
            print(f"FAILED {case}: {violation}\n{trial.output[-4000:]}", flush=True)
            return False
    return True
