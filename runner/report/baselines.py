"""Reads the files of `--baseline`: our curves.csv, or the form that SimbaV2, XQC and FlashSAC publish."""

import csv
import io
import itertools
import math
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from collectors.errors import InputError
from runner.report.runs import EVALUATION

# Each form's columns, starting with the method, the task and the metric.
BY_SEED = ("exp_name", "env_name", "metric", "seed", "env_step", "value")
POOLED = ("method", "task", "metric", "frames", "iqm", "low", "high")
METRICS = {"avg_return": EVALUATION, "avg_success": "eval/success_rate"}
ESCAPED_FORMULA = r"^'(?=\s*[-=+@])"  # as we write a name that a spreadsheet would run


@dataclass
class Baseline:
    """What a file has of one method, task and metric."""

    method: str
    task: str
    metric: str
    in_frames: bool  # and not in the simulator's steps
    # By seed and step, the value; or under the seed None, an interquartile mean and the ends of its interval.
    points: dict[str | None, dict[float, list[float]]] = field(default_factory=dict)


def read_baselines(path: Path) -> list[Baseline]:
    form, reader, title_lines = _table(path)
    x = next(name for name in ("env_step", "env_steps", "frames") if name in (reader.fieldnames or ()))
    baselines: dict[tuple[str, ...], Baseline] = {}
    spellings: dict[tuple[str, str], str] = {}
    for cells in reader:
        where = f"line {title_lines + reader.line_num} of {path}"
        if "".join(cells.pop(None, ())).strip():
            raise InputError(f"{where} has more cells than the header; look for a stray separator")
        row = {name: re.sub(ESCAPED_FORMULA, "", text.strip()) for name, text in cells.items()}
        if not any(row.values()):
            continue
        if empty := [name for name in (*form[:4], x) if not row[name]]:
            raise InputError(f"{where} has no {empty[0]}; fill it in on every line, or remove the line")
        for name in form[:3]:  # or one curve would silently become two
            folded = unicodedata.normalize("NFKC", row[name]).casefold().rstrip(".")
            if (first := spellings.setdefault((name, folded), row[name])) != row[name]:
                raise InputError(f"{where} has the {name} {row[name]!a}, after {first!a}; spell it one way")
        seed = row["seed"].removesuffix(".0") if form is BY_SEED else None
        measured = ["value"] if form is BY_SEED else ["iqm", "low", "high"]
        step, *values = (_number(where, name, row[name]) for name in (x, *measured))
        if not math.isfinite(step):
            raise InputError(f"{where} has {row[x]!r} as its {x}; give a number of steps")
        if math.isfinite(values[0]):  # or nothing was measured
            values = [end if math.isfinite(end) else values[0] for end in values]  # one seed has no interval
            method, task, metric = key = tuple(row[name] for name in form[:3])
            baselines.setdefault(key, Baseline(method, task, METRICS.get(metric, metric), x == "frames"))
            if baselines[key].points.setdefault(seed, {}).setdefault(step, values) != values:
                raise InputError(f"{where} has a second value for its run at {x} {row[x]}; remove one")
    if not baselines:
        raise InputError(f"{path} has no values under its header; check the file")
    return list(baselines.values())


def _table(path: Path) -> tuple[tuple[str, ...], csv.DictReader, int]:
    """The file's form, its rows, and the number of lines above them."""
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig"))
        for number, line in enumerate(lines, 1):
            for delimiter, form in itertools.product(",;\t", (BY_SEED, POOLED)):
                dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
                header = ["_".join(name.lower().split()) for name in next(csv.reader([line], **dialect))]
                if {*form} <= {*header}:
                    return form, csv.DictReader(lines, header, restval="", **dialect), number
    except (UnicodeDecodeError, csv.Error):
        raise InputError(f'{path} is not a CSV file in UTF-8; save it as "CSV UTF-8"') from None
    forms = " or ".join(",".join(form) for form in (BY_SEED, POOLED))
    raise InputError(f"{path} has no header that --baseline knows; it needs the columns {forms}")


def _number(where: str, name: str, text: str) -> float:
    try:
        return float(text or "nan")
    except ValueError:
        remedy = "write it like -1234.5, with a decimal point and no separator of thousands"
        raise InputError(f"{where} has {text!r} as its {name}, which is not a number; {remedy}") from None
