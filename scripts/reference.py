"""Writes the tables of docs/reference.md, from the comments beside each key and the list of metrics."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml

from benchmarks.page import ROOT, fill

CONF, PAGE = ROOT / "conf", ROOT / "docs/reference.md"
METRICS = ROOT / "runner/metrics/names.yaml"
FIRST = ("ppo", "sac", "dqn", "td3")
KEY = re.compile(r"( *)(\w+):(?: ([^#]+?))?(?:  # (.*))?")
ARGUMENT = re.compile(r"    (\w+): [^#]+?(?:  # (.*))?")


def keys_in(file: Path) -> Iterator[tuple[str, str, str]]:
    """Each dotted key that has a value, with that value and its comment."""
    path: list[str] = []
    for line in file.read_text().splitlines():
        if found := KEY.fullmatch(line):
            indent, name, value, comment = found.groups()
            path = [*path[: len(indent) // 2], name]
            if value:
                yield ".".join(path), value, comment or ""


def table(head: str, rows: Iterable[tuple[str, ...]]) -> str:
    rows = list(rows)
    if missing := [row[0] for row in rows if not row[-1]]:
        raise SystemExit(f"write a comment beside {', '.join(missing)}")
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"| {head} |", "|---" * (head.count("|") + 1) + "|", *lines])


def groups() -> str:
    folders = [folder for folder in sorted(CONF.iterdir()) if folder.is_dir() and folder.name != "preset"]
    options = {folder.name: sorted(f"`{file.stem}`" for file in folder.glob("*.yaml")) for folder in folders}
    return table("Group | Options", ((f"`{name}`", ", ".join(each)) for name, each in options.items()))


def keys() -> str:
    logger = [(f"logger.{key}", *rest) for key, *rest in keys_in(CONF / "logger/wandb.yaml")]
    found = [*keys_in(CONF / "config.yaml"), *logger[1:]]
    return table("Key and default | Meaning", ((f"`{key}={value}`", text) for key, value, text in found))


def algorithm_keys() -> str:
    """The first comment on a key serves every algorithm that has it. The others' are for their readers."""
    names = dict.fromkeys([*FIRST, *sorted(file.stem for file in CONF.glob("algo/*.yaml"))])
    users: dict[str, list[str]] = {}
    meanings: dict[str, str] = {}
    for name in names:
        for key, _, comment in keys_in(CONF / f"algo/{name}.yaml"):
            if key.startswith("algo."):
                users.setdefault(key, []).append(name)
                meanings[key] = meanings.get(key) or comment

    def row(key: str) -> tuple[str, str]:
        few = f" ({', '.join(sorted(users[key]))})" if meanings[key] and len(users[key]) <= 3 else ""
        return f"`{key.removeprefix('algo.')}`", meanings[key] + few

    return table("`algo.` | Meaning", map(row, users))


def arguments() -> str:
    source = (ROOT / "collectors/options.py").read_text().split("class Options:")[1].split("@classmethod")[0]
    found = [match.groups() for line in source.splitlines() if (match := ARGUMENT.fullmatch(line))]
    return table("Argument | Meaning", ((f"`{name}`", comment) for name, comment in found))


def metrics() -> str:
    meanings = yaml.safe_load(METRICS.read_text())
    return table("Name | Meaning", ((f"`{name}`", text) for name, text in meanings.items()))


TABLES = [groups, keys, algorithm_keys, arguments, metrics]

if __name__ == "__main__":
    for make in TABLES:
        fill(PAGE, make.__name__, make())
