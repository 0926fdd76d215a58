import pytest

from runner.command_line import main
from tests.runner.runs import Run


@pytest.fixture
def command(tmp_path, capfd, monkeypatch):
    """`python -m runner` in this process, from an empty folder that is not Slurm's."""
    monkeypatch.chdir(tmp_path)
    for name in ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"):
        monkeypatch.delenv(name, raising=False)

    def run(*args, folder=tmp_path):
        capfd.readouterr()
        status = main(list(args))
        return Run(folder, status, *capfd.readouterr())

    return run


@pytest.fixture
def train(command, tmp_path):
    def run(*args, folder="run"):
        where = (f"hydra.run.dir={tmp_path / folder}", f"hydra.sweep.dir={tmp_path / folder}")
        return command("logger=none", "device=cpu", *where, *args, folder=tmp_path / folder)

    return run


@pytest.fixture
def resume(command):
    return lambda run, *args: command(f"resume={run.folder}", *args, folder=run.folder)
