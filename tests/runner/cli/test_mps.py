"""The life of the MPS daemon, with a script that stands in for NVIDIA's program, and made-up GPUs."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from runner.cli.local import machine, mps, pool
from tests.runner.cli.sweep_code import starts
from tests.runner.runs import DIAL, ROOT, wait_for

pytestmark = pytest.mark.slow

# As NVIDIA's does, it leaves a daemon behind, reads commands, and fails where it finds no daemon.
CONTROL = """#!/bin/sh
pipes=${CUDA_MPS_PIPE_DIRECTORY:-$STAND_IN/default}
if [ "$1" = -d ]; then
    [ -z "$CANNOT_START" ] || exit 1
    setsid sleep 300 >/dev/null 2>&1 &
    echo $! > "$pipes/pid"
    echo "start $! $pipes $CUDA_VISIBLE_DEVICES" >> "$STAND_IN/log"
    exit
fi
[ -f "$pipes/pid" ] || { echo Cannot find MPS control daemon process >&2; exit 1; }
read -r command _
case $command in
    get_server_list) [ -n "$NO_SERVER" ] || echo 4242 ;;
    quit) kill "$(cat "$pipes/pid")"; echo quit >> "$STAND_IN/log" ;;
    *) echo "$command" >> "$STAND_IN/log" ;;
esac
"""
CODE = "tests.runner.cli.sweep_code"
WITNESS = f"{{_target_:{CODE}.Witness}}"
SWEEP = ("-m", *DIAL, "device=auto", "seed=0,1,2,3", "total_frames=30", f"callbacks=[{WITNESS}]")


def make_up_gpus(set_attribute=setattr, count=1):
    set_attribute(machine, "find_gpus", lambda: [machine.Gpu(f"GPU-{n}", 80e9) for n in range(count)])
    set_attribute(machine, "gpu_works", lambda environment: True)
    set_attribute(machine, "free_memory", lambda: 1e11)
    set_attribute(pool, "usable_cores", lambda: 4)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    (folder := tmp_path / "stand_in").mkdir()
    (folder / mps.CONTROL).write_text(CONTROL)
    (folder / mps.CONTROL).chmod(0o755)
    (folder / "log").touch()
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN", str(folder))
    for name in (mps.PIPES, "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(mps, "_daemon_is_running", lambda: False)  # another test's stand-in may be
    make_up_gpus(monkeypatch.setattr)
    return folder


def commands(stand_in):
    return [line.split() for line in (stand_in / "log").read_text().splitlines()]


def has_ended(stand_in):
    (_, pid, pipes, _), *rest = commands(stand_in)
    lives = psutil.pid_exists(int(pid)) and psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return rest == [["quit"]] and not lives and not os.path.exists(pipes)  # noqa: PTH110


def test_jobs_are_spread_over_the_gpus_under_a_private_daemon_that_ends(train, stand_in, monkeypatch):
    make_up_gpus(monkeypatch.setattr, count=2)
    sweep = train(*SWEEP)
    assert (sweep.status, "through MPS" in sweep.out, has_ended(stand_in)) == (0, True, True), sweep.err
    [_, _, pipes, visible], seen = commands(stand_in)[0], [starts(sweep.job(n))[0] for n in range(4)]
    assert (visible, {job[mps.PIPES] for job in seen}) == ("GPU-0,GPU-1", {pipes})
    assert [job["CUDA_VISIBLE_DEVICES"] for job in seen] == ["GPU-0", "GPU-1", "GPU-0", "GPU-1"]


@pytest.mark.parametrize("args", ["device=cpu", "seed=0", "hydra.launcher.n_jobs=1"])
def test_no_daemon_starts_where_no_gpu_is_shared(train, stand_in, args):
    sweep = train(*SWEEP, args)
    assert (sweep.status, commands(stand_in), "MPS" in sweep.out) == (0, [], False)


def test_a_daemon_that_was_there_is_used_and_left(train, stand_in):
    (stand_in / "default").mkdir()
    (stand_in / "default/pid").write_text("someone else's")
    sweep = train(*SWEEP)
    assert (sweep.status, "through MPS" in sweep.out, commands(stand_in)) == (0, True, [])
    assert not {mps.PIPES, "CUDA_VISIBLE_DEVICES"} & starts(sweep.job(0))[0].keys()


@pytest.mark.parametrize(
    ("cause", "said"),
    [
        ("off", "hydra.launcher.mps=false"),
        ("missing", "is not installed"),
        ("in use", "another daemon is in use"),
        ("CANNOT_START", "-d failed"),
        ("NO_SERVER", "does not start on this GPU"),
    ],
)
def test_without_mps_two_jobs_take_turns_and_the_sweep_says_why(train, stand_in, monkeypatch, cause, said):
    monkeypatch.setenv(cause.replace(" ", "_"), "1")
    if cause == "missing":
        monkeypatch.setattr(mps, "CONTROL", "no-such-program")
    monkeypatch.setattr(mps, "_daemon_is_running", lambda: cause == "in use")
    sweep = train(*SWEEP, *["hydra.launcher.mps=false"] * (cause == "off"))
    assert (sweep.status, said in sweep.out, "up to 2 at a time" in sweep.out) == (0, True, True), sweep.out
    assert has_ended(stand_in) if cause == "NO_SERVER" else not commands(stand_in)


@pytest.mark.parametrize(("times", "status"), [(1, 0), (2, 0), (3, 1)])
def test_jobs_that_a_gpu_fault_took_down_resume_and_at_last_run_outside_mps(train, stand_in, times, status):
    fault = f'{{_target_:{CODE}.FailsInCompany,error:"CUDA error: an illegal memory access",times:{times}}}'
    sweep = train(*SWEEP, "seed=0,1", f"callbacks=[{WITNESS},{fault}]")
    assert (sweep.status, has_ended(stand_in)) == (status, True), sweep.err
    attempts = [(x["frames"], x[mps.PIPES] == os.devnull) for x in starts(sweep.job(0))]
    assert attempts == [(0, False), (10, False), (10, True)][: times + 1]


@pytest.mark.parametrize(
    ("kill", "number"),
    [
        (os.kill, signal.SIGTERM),
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGKILL),
        (os.killpg, signal.SIGKILL),
    ],
)
def test_the_daemon_ends_after_a_signal_or_a_crash(stand_in, tmp_path, kill, number):
    script = f"import sys, {__name__} as t, runner.cli.main as m; t.make_up_gpus(); m.main(sys.argv[1:])"
    script = script.replace("m.main", "t.mps._daemon_is_running = bool; m.main")
    args = (*SWEEP, "seed=0,1", "total_frames=1e9", "logger=none", "hydra.sweep.dir=run")
    process = subprocess.Popen(
        [sys.executable, "-c", script, *args],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    wait_for((tmp_path / "run/1/run.json").exists, process)
    assert not has_ended(stand_in)
    keepers = [x for x in psutil.Process(process.pid).children() if x.name() == "sh"]
    kill(process.pid, number)
    process.communicate()
    wait_for(lambda: not any(x.is_running() and x.status() != psutil.STATUS_ZOMBIE for x in keepers), Lives)
    assert (len(keepers), has_ended(stand_in)) == (1, True)


class Lives:
    """For a wait that no process has to outlast."""

    @staticmethod
    def poll():
        return None
