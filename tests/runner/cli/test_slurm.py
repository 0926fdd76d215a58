"""The real submitit, with scripts that stand in for Slurm's commands. The tests send Slurm's signals."""

import os
import signal

import psutil
import pytest
import submitit

from runner import Callback
from tests.runner.runs import DIAL, ROOT, Run, start, wait_for

pytestmark = pytest.mark.slow

COMMANDS = {
    # Runs each task in the background, and again for as long as it has been requeued.
    "sbatch": """
        last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
        for task in $(seq 0 "${last:-0}"); do (
            export SLURM_JOB_ID=7$task JOB=7$task
            [ -z "$last" ] || export SLURM_ARRAY_JOB_ID=70 SLURM_ARRAY_TASK_ID=$task JOB=70_$task
            while bash "$1"; rm "$CLUSTER/$JOB.requeued"; do
                export SLURM_RESTART_COUNT=$((SLURM_RESTART_COUNT + 1))
            done
            echo "$JOB|FAILED|node" >> "$CLUSTER/ended"
        ) >> "$CLUSTER/log" 2>&1 & done
        echo Submitted batch job 70
    """,
    "srun": 'shift 5; echo $$ > "$CLUSTER/$JOB.pid"; exec "$@"',
    "scontrol": '[ "$1" = requeue ] && touch "$CLUSTER/$2.requeued"',
    "sacct": 'echo "JobID|State|NodeList"; cat "$CLUSTER/ended"',
}
# With so short a limit, submitit takes every warning for the end of the job's time.
SLURM = ("-m", *DIAL, "hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=1", "logger=none")


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    (folder := tmp_path / "cluster").mkdir()
    for name, script in COMMANDS.items():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)
    (folder / "ended").touch()
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("CLUSTER", str(folder))
    yield folder
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("CLUSTER") == str(folder):
            process.kill()
    print((folder / "log").read_text())


class Attempts(Callback):
    """Says when an attempt has learned from a batch, and finishes the third."""

    def on_log(self, run, row):
        attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
        (run.folder / f"attempt{attempt}").touch()
        if attempt == "2":
            run.stop()


def test_a_job_saves_and_is_requeued_at_its_time_limit_and_when_its_workers_are_signalled_too(
    cluster, tmp_path
):
    args = ("collector=multisync", "total_frames=1e9", "log_every_frames=10", "hydra.sweep.dir=sweep")
    process = start(*SLURM, *args, f"callbacks=[{{_target_:{__name__}.Attempts}}]", cwd=tmp_path)
    job = Run(tmp_path / "sweep/0")

    def training(attempt):
        wait_for((job.folder / f"attempt{attempt}").exists, process)
        return psutil.Process(int((cluster / "70.pid").read_text()))

    training(0).send_signal(signal.SIGUSR2)

    task = training(1)
    for each in [task, *task.children(recursive=True)]:
        each.terminate()
    wait_for((job.folder / "summary.json").exists, process)
    preempted = job.summary
    assert (preempted["status"], job.checkpoints[-1]) == ("interrupted", preempted["frames"])
    task.send_signal(signal.SIGUSR2)

    output = process.communicate()[0]
    assert (process.returncode, job.summary["status"]) == (0, "finished"), output
    assert job.log.count("Resuming at frame") == 2
    assert job.summary["frames"] > preempted["frames"]
    assert job.column("train/updates") == list(range(1, job.summary["frames"] // 10 + 1))


def test_the_sweep_outlasts_a_killed_job_and_one_that_is_out_of_time(cluster, train, monkeypatch):
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 0)
    sweep = train(
        *SLURM, "hydra.launcher.max_num_timeout=0", "algo.mishap_at=20", "algo.mishap=SIGKILL,SIGUSR2"
    )
    assert (sweep.status, sweep.job(1).checkpoints) == (1, [20])
    assert "job 0 (algo.mishap=SIGKILL): killed" in sweep.err
    assert "job 1 (algo.mishap=SIGUSR2): interrupted" in sweep.err
    assert "Traceback" not in sweep.err
    assert "hydra.launcher.max_num_timeout" in (cluster / "log").read_text()
