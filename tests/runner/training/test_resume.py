import os
import signal

import pytest

from collectors.replay import ReplayBuffer
from runner.storage import run_folder
from runner.storage.lock import locked
from tests.runner.runs import DIAL, TINY_PPO, Run, start, wait_for

EVERY_TEN = list(range(10, 201, 10))
TINY_SAC = [
    "algo=sac",
    "env=pendulum",
    "algo.hidden=[8]",
    "algo.minibatch_size=8",
    "algo.init_random_frames=20",
    "algo.replay.capacity=500",
    "collector.num_envs=1",
    "collector.frames_per_batch=10",
    "total_frames=40",
    "eval.episodes=0",
]


def stopped(mishap, at):
    return (*DIAL, f"algo.mishap={mishap}", f"algo.mishap_at={at}")


@pytest.mark.slow
def test_a_run_killed_after_its_checkpoint_resumes_with_one_history(tmp_path, train, resume):
    args = (*stopped("SIGKILL", 150), "checkpoint.every_frames=100", "logger=none", "hydra.run.dir=killed")
    process = start(*args, cwd=tmp_path)
    process.communicate()
    run = Run(tmp_path / "killed")
    assert (process.returncode, run.checkpoints, run.column("frames")[-1]) == (-signal.SIGKILL, [100], 140)
    assert resume(run, "algo.mishap=null").status == 0
    assert run.column("frames") == EVERY_TEN
    assert run.column("train/updates") == list(range(1, 21))
    assert run.column("perf/seconds") == sorted(run.column("perf/seconds"))
    assert run.column("train/draw") == train(*DIAL).column("train/draw")  # the random state went on too


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_first(train, resume, name):
    run = train(*stopped(name, 70), "log_every_frames=50")
    assert (run.status, run.summary["status"]) == (128 + signal.Signals[name], "interrupted")
    assert run.checkpoints == [70]
    assert f"resume={run.folder}" in run.err
    assert resume(run).column("frames") == [50, 70, 100, 150, 200]
    assert run.summary["eval/return_mean"] == 3 * (1 + 20)


def test_a_second_ctrl_c_stops_at_once(train):
    run = train(*stopped("SIGINT+SIGINT", 70))
    assert (run.status, run.summary["status"], run.checkpoints) == (130, "interrupted", [])


def test_a_run_stopped_before_its_final_evaluation_makes_up_for_it(train, resume):
    run = train(*stopped("SIGTERM", 200))
    assert (run.summary["status"], run.checkpoints) == ("interrupted", [200])
    assert resume(run).column("frames") == EVERY_TEN
    assert run.summary["eval/return_mean"] == 63


@pytest.mark.slow
def test_sigterm_to_the_workers_as_well_still_saves(tmp_path):
    args = (*DIAL, "collector=multisync", "total_frames=1e9", "logger=none", "hydra.run.dir=run")
    process, run = start(*args, cwd=tmp_path), Run(tmp_path / "run")
    wait_for(lambda: run_folder.holds_run(run.folder), process)
    os.killpg(process.pid, signal.SIGTERM)
    output = process.communicate()[0]
    assert (process.returncode, run.summary["status"]) == (143, "interrupted"), output
    assert run.checkpoints == [run.summary["frames"]] == run.column("frames")[-1:]


def test_a_requeued_slurm_job_picks_up_by_itself(command, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    args = (*stopped("SIGTERM", 70), "logger=none")
    assert command(*args).status == 143
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Resuming at frame 70" in command(*args).err
    [run] = map(Run, (tmp_path / "outputs").iterdir())
    assert run.column("frames") == EVERY_TEN
    assert "already holds a run" in command(*args, "seed=1", f"hydra.run.dir={run.folder}").err


def test_under_submitit_the_job_saves_and_then_lets_it_requeue(train, monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setenv("SUBMITIT_FOLDER", str(tmp_path))
    assert train(*stopped("SIGTERM", 70), folder="warned").checkpoints == [70, 200]
    saved_by_then = []
    previous = signal.signal(
        signal.SIGUSR2, lambda *_: saved_by_then.extend(Run(tmp_path / "run").checkpoints)
    )
    try:
        train(*stopped("SIGTERM+SIGUSR2", 70))
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert saved_by_then == [70]


def test_resume_takes_more_frames_and_another_collector_and_keeps_the_rest(train, resume):
    run = train(*TINY_PPO, "algo.lr=0.002")
    resume(
        run, "total_frames=512", "collector=multiasync", "weights=copy", "collector.num_envs=4", "algo=ppo"
    )
    assert run.column("frames") == list(range(64, 513, 64))
    assert (run.summary["status"], run.config["algo"]["lr"]) == ("finished", 0.002)
    assert run.config["choices"].items() >= {"collector": "multiasync", "env": "cartpole"}.items()


def test_replay_and_the_recording_go_on_under_another_collector(train, resume):
    run = train(*TINY_SAC, "record=data")
    args = ("total_frames=80", "collector=multisync", "collector.num_envs=2", "algo.tau=0.1")
    assert resume(run, *args).status == 0
    assert len(ReplayBuffer.load(run.folder / "checkpoints/frames-000000000080/replay")) == 80
    offline = ("algo=iql", "env=pendulum", "dataset=data", "total_frames=1", "collector.frames_per_batch=1")
    assert "Loaded 80 transitions" in train(*offline, "eval.episodes=0", folder="offline").err


@pytest.mark.slow
def test_an_override_that_cannot_fit_is_refused_by_name_and_changes_nothing(train, resume):
    run = train(*TINY_PPO, "total_frames=128")
    before = run.files()
    for override in (
        "algo=a2c",
        "env=acrobot",
        "env.id=Acrobot-v1",
        "algo.hidden=[32, 32]",
        "algo.activation=relu",
        "collector.frames_per_batch=63",
        "total_frames=64",
        "seed=5",
        "checkpoint.keep=0",
    ):
        refused = resume(run, "total_frames=512", override)
        assert refused.status == 1
        assert override.removeprefix("collector.") in refused.err
        assert "Traceback" not in refused.err
        assert run.files() == before


def test_a_finished_run_says_so(train, resume):
    run = train(*DIAL)
    before, again = run.files(), resume(run)
    assert (again.status, run.files()) == (0, before)
    assert "raise total_frames" in again.err


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("state.pt", lambda path: os.truncate(path, 500)),
        ("state.pt", os.remove),
        ("state.pt", flip_a_byte),
        ("replay/*", flip_a_byte),
    ],
)
@pytest.mark.slow
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, resume, pattern, damage):
    run = train(*TINY_SAC, "checkpoint.every_frames=20")
    damage(max(run.folder.glob(f"checkpoints/frames-000000000040/{pattern}"), key=os.path.getsize))
    again = resume(run, "total_frames=60")
    assert "falling back" in again.err
    assert "Resuming at frame 20" in again.err
    assert (run.column("frames"), run.checkpoints) == ([10, 20, 30, 40, 50, 60], [40, 60])


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_over(train, resume):
    run = train(*DIAL)
    os.truncate(run.folder / "checkpoints/frames-000000000200/state.pt", 0)
    assert "every checkpoint" in resume(run, "total_frames=300").err
    assert run.column("frames") == EVERY_TEN


def test_a_finished_run_with_no_checkpoint_is_not_started_over(train, resume):
    run = train(*DIAL, "checkpoint.keep=0")
    assert "no checkpoint" in resume(run, "total_frames=300", "checkpoint.keep=2").err
    assert run.column("frames") == EVERY_TEN


def test_a_folder_that_holds_a_run_is_not_overwritten(train):
    run = train(*DIAL)
    before, again = run.files(), train(*DIAL, "seed=1")
    assert (again.status, run.files()) == (1, before)
    assert "already holds a run" in again.err


def test_a_folder_can_be_used_again_after_a_refusal(train):
    assert [train(*DIAL, f"collector.num_envs={n}").status for n in (3, 2)] == [1, 0]


def test_a_folder_is_never_written_by_two_runs(train, resume):
    run = train(*DIAL)
    before = run.files()
    with locked(run.folder):
        refused = resume(run, "total_frames=400")
    assert (refused.status, run.files()) == (1, before)
    assert f"in use by another run (process {os.getpid()})" in refused.err
