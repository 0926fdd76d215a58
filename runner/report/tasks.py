"""What a run's return was measured on. Returns are compared only within one task."""

from __future__ import annotations

import json
from collections.abc import Sequence

from runner.report.runs import StoredRun

Task = tuple[tuple[str, str], ...]  # settings and their values, in order

NOT_OF_THE_TASK = ("device", "render_mode")  # among an env's kwargs


def task_of(run: StoredRun, metric: str | None = None) -> Task:
    """`eval.env` laid over `env` and how episodes are played; just `env` for what training measured."""
    settings = run.settings | run.per_run
    kwargs = _kwargs(settings, "env.kwargs.")
    task: dict[str, object] = {
        "id": run.setting("env.id") or "",
        "wrappers": settings.get("env.wrappers", []),
    }
    step_limits = [settings.get("collector.max_frames_per_traj")]
    if metric.startswith("eval/") if metric else run.evaluates:
        own = _kwargs(settings, "eval.env.kwargs.")
        replaced = {name.partition(".")[0] for name in own}
        kwargs = {name: x for name, x in kwargs.items() if name.partition(".")[0] not in replaced} | own
        task |= {name: x for name in task if (x := settings.get(f"eval.env.{name}")) is not None}
        task["deterministic"] = settings.get("eval.deterministic", True)
        step_limits.append(settings.get("eval.max_steps"))
    task["max_steps"] = min((x for x in step_limits if isinstance(x, int | float)), default=None)
    task |= {f"kwargs.{name}": value for name, value in kwargs.items()}
    return tuple((name, _text(value)) for name, value in sorted(task.items()))


def title(task: Task, others: Sequence[Task]) -> str:
    """The env's id, and whatever tells this task from others with that id."""
    own = dict(task)
    same_env = [other for other in map(dict, others) if other["id"] == own["id"]]
    evaluated = "deterministic" in own
    siblings = [other for other in same_env if ("deterministic" in other) == evaluated]
    names = sorted({name for other in siblings for name in other})
    parts = [
        f"{name.removeprefix('kwargs.')}={own.get(name, 'default')}"
        for name in names
        if any(other.get(name) != own.get(name) for other in siblings)
    ]
    if not evaluated and siblings != same_env:
        parts.append("not evaluated")
    return own["id"] + f" ({', '.join(parts)})" * bool(parts)


def _kwargs(settings: dict[str, object], prefix: str) -> dict[str, object]:
    return {
        name: value
        for key, value in settings.items()
        if key.startswith(prefix) and (name := key.removeprefix(prefix)) not in NOT_OF_THE_TASK
    }


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
