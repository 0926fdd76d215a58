import importlib
import json
import subprocess
import sys

import pytest

from runner.algorithms.ppo import PPO
from runner.storage import source_files
from tests.runner.runs import DIAL, ROOT


@pytest.fixture
def package(tmp_path, monkeypatch):
    files = {
        "__init__.py": "",
        "loss.py": "import numpy\nfrom . import terms\ndef loss():\n    from .deep.late import x",
        "terms.py": "SCALE = 1",
        "deep/late.py": "x = 1",
        "unused.py": "",
    }
    for name, text in files.items():
        (tmp_path / "lab" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "lab" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path / "lab"
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        del sys.modules[name]


def test_imports_are_followed_through_the_users_files_and_not_into_libraries(package):
    found = source_files.digests([importlib.import_module("lab.loss").loss])
    assert list(found) == ["lab/__init__.py", "lab/deep/late.py", "lab/loss.py", "lab/terms.py"]
    assert found == {name: source_files.digest_now(name) for name in found}


def test_a_built_in_has_its_blocks_and_networks_and_no_other_algorithm():
    found = source_files.digests([PPO]).keys()
    assert {"runner/algorithms/blocks/estimators.py", "runner/networks/distributions.py"} <= found
    assert not {"runner/algorithms/sac.py", "runner/training/trainer.py"} & found


def test_an_edit_counts_only_once_the_module_is_imported_again(package):
    terms = importlib.import_module("lab.terms")
    before = source_files.digests([terms])
    (package / "terms.py").write_text("SCALE = 1.0")
    assert source_files.digests([terms]) == before != source_files.digests([importlib.reload(terms)])


SCRIPT = f"""
import argparse, gymnasium, runner
from tests.runner.user_code import Ladder

scale, args = {{scale}}, argparse.Namespace(shift={{scale}}, seed={{seed}})
gymnasium.register('Own-v0', Ladder, kwargs=dict(pay=scale), disable_env_checker=True)

def term():
    return scale + seed

def shift():
    return args.shift + args.seed

class Bonus:
    def on_log(self, run, row):
        row["bonus"] = {{sign}}term() + shift()

for seed in [{{seed}}]:
    runner.train(*{DIAL[1:]}, "env.id=Own-v0", "logger=none", "total_frames=10", f"seed={{{{seed}}}}",
                 callbacks=[Bonus()], folder="{{name}}", config_dir={DIAL[0].partition("=")[2]!r})
"""


@pytest.mark.slow
def test_in_a_script_the_definitions_count_and_the_loop_over_seeds_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def sources(name, scale=1, seed=0, sign="+"):
        (tmp_path / "script.py").write_text(SCRIPT.format(name=name, scale=scale, seed=seed, sign=sign))
        subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
        return json.loads((tmp_path / name / "run.json").read_text())["code"]["sources"]

    first, changed = sources("first"), sources("changed", scale=5, sign="-")
    assert sources("other_seed", seed=1) == first
    differing = {name for name in first if first[name] != changed[name]}
    assert differing == {"__main__.Bonus", "__main__.term", "__main__.shift", "Own-v0 as registered"}
