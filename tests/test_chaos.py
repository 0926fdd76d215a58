"""A few seeded cases of the chaos command, and a short soak."""

import subprocess
import sys

import pytest

from scripts.chaos.cases import Case
from scripts.chaos.soak import soak
from tests.runner.runs import ROOT

pytestmark = pytest.mark.slow

CASES = {0: "disk stays full", 13: "console closed", 22: "run killed", 128: "run killed"}


def test_a_run_comes_through_each_kind_of_fault():
    assert {number: Case.pick(0, number).fault for number in CASES} == CASES
    command = [sys.executable, "-m", "scripts.chaos", "--only", *map(str, CASES)]
    chaos = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert chaos.returncode == 0, chaos.stdout + chaos.stderr
    assert chaos.stdout.count("ok     ") >= len(CASES) - 1  # not every system lets it mount a disk


@pytest.mark.parametrize(("collector", "weights"), [("multiasync", "snapshot"), ("multisync", "central")])
def test_a_short_soak_stays_whole_and_flat(collector, weights):
    assert soak(8, collector, weights) == []
