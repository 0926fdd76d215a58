"""Run folders that earlier releases wrote. fixtures/make.sh made them."""

import re
import shutil
from pathlib import Path

import pytest

from collectors.replay import ReplayBuffer
from runner import evaluate
from tests.runner.runs import ROOT, Run

STORED = sorted((Path(__file__).parent / "fixtures").glob("format-*/*"))


@pytest.fixture(params=STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def run(request, tmp_path):
    return Run(shutil.copytree(request.param, tmp_path / "stored"))


def test_it_scores_what_it_scored_then(run, capfd):
    assert evaluate.main([str(run.folder)]) == 0
    score = float(re.search(r"return (\S+)", capfd.readouterr().out)[1])
    assert score == pytest.approx(run.summary["eval/return_mean"], rel=0.01)


def test_it_resumes_with_its_history_and_replay(run, resume):
    history, total = run.rows, 2 * run.summary["frames"]
    had_replay = any(run.folder.glob("checkpoints/*/replay"))
    assert resume(run, f"total_frames={total}").status == 0
    assert run.rows[: len(history)] == history
    assert run.column("frames") == [row["frames"] for row in history] + [
        total // 2 + row["frames"] for row in history
    ]
    if had_replay:
        assert len(ReplayBuffer.load(max(run.folder.glob("checkpoints/*/replay")))) == total


def test_the_documented_example_loads_a_policy():
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/runs.md").read_text(), re.DOTALL)[1]
    names = {"RUN_DIR": Path(__file__).parent / "fixtures/format-1/ppo"}
    exec(example, names)
    assert names["total"] >= 8  # the pole cannot fall sooner
