"""The distribution as pip installs it, run from another folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT)
    return next(folder.glob("onecopy-*.whl"))


def git_url(folder):
    """A repository of the working tree, so that changes that are not committed yet count too."""
    for name in ("collectors", "runner", "conf"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--message=Test"]):
        run("git", *arguments, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_trains_and_reports_from_any_folder(source, tmp_path):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    elsewhere.mkdir()
    run(*PIP, "install", *OFFLINE, "--target", site, source(tmp_path / "source"))
    assert {path.name for path in site.iterdir() if not path.suffix} == {"collectors", "runner"}

    def python(*arguments):
        return run(sys.executable, *arguments, cwd=elsewhere, env={**os.environ, "PYTHONPATH": str(site)})

    assert python("-c", "import runner; print(runner.__file__)").startswith(str(site))
    python("-m", "runner", "collector=multisync", "total_frames=1024")
    (folder,) = (elsewhere / "outputs").iterdir()
    assert json.loads((folder / "summary.json").read_text())["frames"] == 1024
    python("-m", "runner.report", folder)
    assert "CartPole-v1" in (folder / "report.html").read_text()
