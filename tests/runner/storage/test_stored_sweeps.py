"""Sweeps and Optuna studies that an earlier release wrote. fixtures/make.sh made them."""

import shutil
from pathlib import Path

import pytest

from runner import evaluate_policy
from runner.report.__main__ import main as report
from runner.report.results import load_results
from tests.runner.runs import Run

SWEEPS = Path(__file__).parents[1] / "fixtures/sweeps-1"
STATUSES = {
    "grid": ["finished", "finished", "interrupted"],
    "journal-study": ["finished"] * 3,
    "sqlite-study/search": ["finished"] * 2,
}
FINISHED = [
    f"{sweep}/{job}"
    for sweep, statuses in STATUSES.items()
    for job, status in enumerate(statuses)
    if status == "finished"
]


def stored(name, tmp_path):
    return Run(shutil.copytree(SWEEPS / name, tmp_path / "stored"))


@pytest.mark.parametrize("name", STATUSES)
def test_each_job_is_reported_with_its_status_and_only_a_finished_one_with_a_score(name):
    rows = load_results(SWEEPS / name).set_index("folder").sort_index()
    assert list(rows["status"]) == STATUSES[name]
    finished = [SWEEPS / job for job in FINISHED if job.startswith(name)]
    scores = {str(job): Run(job).summary["eval/return_mean"] for job in finished}
    assert rows["eval/return_mean"].dropna().to_dict() == scores


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grid", ["ppo", "a2c", "interrupted"]),
        ("journal-study", ["0.00125", "0.00269", "0.0016"]),
        ("sqlite-study/search", ["algo.epochs", "30.5", "29.5"]),
    ],
)
def test_the_report_command_describes_the_jobs_and_writes_its_page(name, expected, tmp_path, capfd):
    folder = stored(name, tmp_path).folder
    report([str(folder)])
    printed, page = capfd.readouterr().out, (folder / "report.html").read_text()
    for text in expected:
        assert text in printed
        assert text in page


@pytest.mark.parametrize("checkpoint", ["last", "best"])  # each job was evaluated only at its end
@pytest.mark.parametrize("job", FINISHED)
def test_a_finished_job_scores_what_it_scored_then(job, checkpoint):
    score = evaluate_policy(SWEEPS / job, checkpoint)["eval/return_mean"]
    assert score == pytest.approx(Run(SWEEPS / job).summary["eval/return_mean"], rel=0.01)


def test_the_interrupted_job_resumes_from_its_checkpoint_and_finishes(tmp_path, resume):
    job = stored("grid", tmp_path).job(2)
    history, [saved_at] = job.rows, job.checkpoints
    assert 1024 < saved_at < 2048  # and it logs every 1,024 frames
    assert resume(job).status == 0
    assert f"Resuming at frame {saved_at} " in job.log
    assert job.rows[: len(history)] == history
    assert job.column("frames")[len(history) :] == [2048, 3072, 4096]
    assert list(load_results(job.folder.parent)["status"]) == ["finished"] * 3
