import os
import subprocess
import sys

import pytest

from tests.runner.runs import ROOT


@pytest.mark.slow
def test_gymnasiums_jax_envs_are_exchanged_with_no_copy_and_trained_on(tmp_path):
    command = [sys.executable, "-m", "tests.collectors.envs.jax_checks", tmp_path]
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    checks = subprocess.run(command, cwd=ROOT, env=on_cpu, capture_output=True, text=True)
    assert checks.returncode == 0, checks.stderr
