"""docs/reference.md says what the code has."""

import itertools
import re

import pytest
import yaml

from scripts import reference
from tests.runner.runs import ROOT


@pytest.mark.parametrize("table", reference.TABLES, ids=lambda table: table.__name__)
def test_the_table_is_current(table):
    expected = f"<!-- {table.__name__} -->\n{table()}\n<!-- /"
    assert expected in reference.PAGE.read_text(), "run python -m scripts.reference"


def dotted(node, prefix=""):
    for name, value in node.items():
        yield from dotted(value, f"{prefix}{name}.") if value and isinstance(value, dict) else [prefix + name]


def test_every_key_that_yaml_reads_has_a_line():
    top = yaml.safe_load((ROOT / "conf/config.yaml").read_text())
    algorithms = [yaml.safe_load(file.read_text())["algo"] for file in ROOT.glob("conf/algo/*.yaml")]
    keys = {*dotted(top), *(key for algo in algorithms for key in dotted(algo))} - {"defaults"}
    assert keys <= set(re.findall(r"^\| `([\w.]+)", reference.PAGE.read_text(), re.MULTILINE))


def spelled_out(pattern):
    parts = re.split(r"[{}]", pattern)
    choices = [part.split(",") if number % 2 else [part] for number, part in enumerate(parts)]
    return map("".join, itertools.product(*choices))


def test_every_metric_that_the_source_names_is_described():
    described = {name for key in yaml.safe_load(reference.METRICS.read_text()) for name in spelled_out(key)}
    source = "".join(file.read_text() for file in ROOT.glob("runner/**/*.py"))
    named = set(re.findall(r'"((?:train|eval|loss|perf|copies)/\w+)"', source))
    assert len(named) > 30
    assert named <= described
