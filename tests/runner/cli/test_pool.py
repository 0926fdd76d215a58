"""Jobs side by side, in real processes."""

import os
import pty
import re
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from runner.cli.local import machine, pool
from runner.report.__main__ import main as report
from tests.runner.cli.sweep_code import starts
from tests.runner.runs import DIAL, ROOT, TINY_PPO, Run, start, wait_for

pytestmark = pytest.mark.slow

CODE = "tests.runner.cli.sweep_code"
WITNESS = f"{{_target_:{CODE}.Witness}}"


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)


def waiting(seeds):
    return f"{{_target_:{CODE}.Waits,seed:${{seed}},seeds:{seeds}}}"


def test_each_job_gives_the_numbers_that_it_gives_alone_in_a_process_of_its_own(train, capfd):
    args = (*TINY_PPO, "env=pendulum", f"callbacks=[{WITNESS}]")
    sweep, alone = train("-m", *args, "seed=0,1,2"), train(*args, "seed=2", folder="alone")
    assert (sweep.status, sweep.job(2).history()) == (0, alone.history()), sweep.err
    assert [starts(sweep.job(n))[0]["jobs_in_process"] for n in range(3)] == [1, 1, 1]
    assert "Running 3 jobs, up to 2 at a time." in sweep.out
    assert "job 2 (seed=2) finished: 256/256 frames, return -" in sweep.out
    assert "a line of the user's" not in sweep.out
    assert "a line of the user's" in (sweep.job(2).folder / "console.log").read_text()
    for run, is_marked in ((sweep, True), (alone, False)):
        report([str(run.folder)])
        assert ("shared the machine" in capfd.readouterr().out) == is_marked


def test_a_job_whose_results_depend_on_its_threads_gets_as_many_as_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    args = (*DIAL, f"algo._target_={CODE}.WideDial", "logger=none", "device=cpu")
    for more in (("-m", "seed=0,1", "hydra.sweep.dir=sweep"), ("hydra.run.dir=alone",)):
        subprocess.run([sys.executable, "-m", "runner", *args, *more], cwd=tmp_path, check=True)
    assert Run(tmp_path / "sweep/0").history() == Run(tmp_path / "alone").history()
    assert Run(tmp_path / "sweep/1").column("train/threads") == Run(tmp_path / "alone").column(
        "train/threads"
    )


def test_a_job_that_makes_room_starts_again_later_with_the_same_numbers(train, tmp_path, monkeypatch):
    folder, go = tmp_path / "run", tmp_path / "run/go"

    def free_memory():
        """It is short from when both jobs are under way until the second has left."""
        if (folder / "1/summary.json").exists():
            go.touch()
        return 0 if len(list(folder.glob("*/waiting"))) == 2 and not go.exists() else 1e11

    monkeypatch.setattr(machine, "free_memory", free_memory)
    args = (*DIAL, f"callbacks=[{WITNESS},{waiting([0, 1])}]")
    sweep = train("-m", *args, "seed=0,1")
    assert (sweep.status, "too little of the memory" in sweep.out) == (0, True), sweep.err
    assert [[x["frames"] for x in starts(sweep.job(n))] for n in (0, 1)] == [[0], [0, 0]]
    assert sweep.job(1).history() == train(*args, "seed=1", folder="run/alone").history()


def test_replay_counts_in_full_before_it_is_filled(train, monkeypatch):
    """CartPole's 20 million steps take about 1 GB, of which a job that has just started holds nothing."""
    monkeypatch.setattr(machine, "free_memory", lambda: 1.6e9)
    stop = f"callbacks=[{{_target_:{CODE}.StopsAfter,seconds:2}}]"
    large = "algo=dqn", "algo.replay.capacity=20000000", "algo.init_random_frames=1e9", "total_frames=2e9"
    sweep = train("-m", *large, stop, "seed=0,1", "compile=off", "eval.episodes=0", "checkpoint.keep=0")
    assert (sweep.status, "too little of the memory" in sweep.out) == (0, True), sweep.err


def test_a_job_that_linux_kills_for_memory_is_run_again(train, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "kills_for_memory", lambda: int((tmp_path / "died").exists()))
    sweep = train(
        "-m", *DIAL, f"callbacks=[{{_target_:{CODE}.DiesOnce,at:20,mark:{tmp_path}/died}}]", "seed=0,1"
    )
    assert (sweep.status, "memory ran out" in sweep.out) == (0, True), sweep.err
    assert [sweep.job(n).summary["eval/return_mean"] for n in (0, 1)] == [63, 63]


def test_a_job_that_has_too_little_memory_alone_fails(train):
    failing = f'{{_target_:{CODE}.FailsInCompany,error:"cannot allocate memory",times:9}}'
    sweep = train("-m", *DIAL, f"callbacks=[{failing}]", "seed=0,1")
    assert (sweep.status, sweep.err.count("cannot allocate memory")) == (1, 2)


@pytest.mark.parametrize("setting", ["n_jobs=0", "n_jobs=many", "n_jobs=1.5", "mps=true"])
def test_a_wrong_setting_of_the_launcher_is_refused(train, setting):
    sweep = train("-m", *DIAL, f"hydra.launcher.{setting}")
    assert (sweep.status, sweep.folder.exists()) == (1, False)
    assert f"error: hydra.launcher.{setting.partition('=')[0]}=" in sweep.err


@pytest.mark.parametrize(
    ("kill", "number"), [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGKILL), (os.killpg, signal.SIGINT)]
)
def test_a_sweep_that_is_killed_half_way_and_given_again_does_what_is_left(tmp_path, kill, number):
    args = ("-m", *DIAL, "seed=0,1,2,3,4,5", f"callbacks=[{WITNESS},{waiting([2, 3])}]", "logger=none")
    args += ("checkpoint.every_frames=10", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=paper")
    process, sweep = start(*args, cwd=tmp_path), Run(tmp_path / "paper")
    wait_for(lambda: len(list(sweep.folder.glob("*/waiting"))) == 2, process)
    family, finished = psutil.Process(process.pid).children(recursive=True), sweep.job(0).files()
    kill(process.pid, number)
    output = process.communicate()[0]
    assert "Traceback" not in output
    (sweep.folder / "go").touch()

    again = start(*args, cwd=tmp_path)
    output = again.communicate()[0]
    assert again.returncode == 0, output
    assert "Of 6 jobs: 2 finished already, 2 to resume, 2 new." in output
    jobs = [sweep.job(n) for n in range(6)]
    assert [(job.config["seed"], job.summary["eval/return_mean"]) for job in jobs] == [
        (n, 63) for n in range(6)
    ]
    assert all(job.column("train/updates") == list(range(1, 21)) for job in jobs)
    assert ["Resuming at frame" in job.log for job in jobs] == [False, False, True, True, False, False]
    assert sweep.job(0).files() == finished
    assert not [x for x in family if x.is_running() and x.status() != psutil.STATUS_ZOMBIE]


def test_a_second_sweep_cannot_take_a_folder_that_is_in_use(tmp_path, train):
    args = ("-m", *DIAL, f"callbacks=[{waiting([0])}]")
    process = start(*args, "logger=none", "hydra.sweep.dir=run", cwd=tmp_path)
    wait_for((tmp_path / "run/0/waiting").exists, process)
    second = train(*args)
    (tmp_path / "run/go").touch()
    process.communicate()
    assert (process.returncode, second.status, "in use by another sweep" in second.err) == (0, 1, True)


def test_a_terminal_shows_each_jobs_state_frames_and_return(tmp_path):
    ours, theirs = pty.openpty()
    args = ("-m", *DIAL, "seed=0,1,2", f"callbacks=[{waiting([0, 1])}]", "logger=none", "hydra.sweep.dir=.")
    process = subprocess.Popen(
        [sys.executable, "-m", "runner", *args, "hydra.launcher.n_jobs=2", "total_frames=1000"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm", "NO_COLOR": "1"},
        stdout=theirs,
    )
    os.close(theirs)
    shown, row = b"", rb"1 +seed=1 +training +[1-9]\d*0/1,000 +(\d[\d.]*) "
    while not (b"2 training, 1 waiting" in shown and re.search(row, shown)):
        shown += os.read(ours, 4096)
    process.terminate()
    process.wait()
    assert float(re.search(row, shown)[1]) >= 3  # Each of an episode's three steps pays 1 or more.


@pytest.mark.cuda
def test_on_a_gpu_only_the_job_that_causes_a_fault_fails(tmp_path):
    args = (
        "algo=sac",
        "env=pendulum",
        "seed=0,1,2",
        f"callbacks=[{{_target_:{CODE}.GpuFault,seed:${{seed}}}}]",
    )
    process = start("-m", *args, "logger=none", "eval.episodes=1", "hydra.sweep.dir=.", cwd=tmp_path)
    output = process.communicate()[0]
    assert [Run(tmp_path).job(n).summary["status"] for n in range(3)] == ["failed", "finished", "finished"], (
        output
    )
    assert len(machine.find_gpus()) == torch.cuda.device_count()
