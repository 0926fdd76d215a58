"""From the arguments of a run to the name of Hydra's primary config, and the overrides to compose it with."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from collectors.errors import InputError
from runner.config.composer import parse, quoted
from runner.config.environment import as_written
from runner.config.logger_list import lasting_settings
from runner.config.presets import NONE
from runner.config.saved import is_python_env, read_config

RESUMED = "resumed_run"
OPEN_GROUPS = ("collector", "weights", "logger")
FIXED_GROUPS = ("algo", "env", "preset", "experiment")


def read_overrides(
    arguments: Sequence[str], config_name: str = "config", env_id: str | None = None
) -> tuple[str, list[str]]:
    """`env_id` stands for an env that was given as a Python object."""
    # A run folder is taken as typed, since Hydra would read a comma or an equals sign in it as syntax.
    folders = [item.removeprefix("resume=") for item in arguments if item.startswith("resume=")]
    overrides = [str(parse(item).input_line) for item in arguments if not item.startswith("resume=")]
    overrides = ["logger=none" if item == "logger=[]" else item for item in overrides]
    env = [f"env.id={quoted(env_id)}"] if env_id else []
    if not folders or folders[-1] == "null":
        return config_name, ["env=gym"] * bool(env) + overrides + env
    folder = Path(re.sub(r"""^(['"])(.*)\1$""", r"\2", folders[-1])).expanduser().resolve()
    saved = read_config(folder)
    return RESUMED, _resuming(folder, saved, overrides + env * (not is_python_env(saved["env"]["id"])))


def _resuming(folder: Path, saved: dict[str, Any], overrides: list[str]) -> list[str]:
    """The saved config becomes Hydra's primary one, so that overrides apply to it as usual."""
    kept: list[str] = []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if key == "hydra.run.dir" and _folder_in(override) != folder:
            raise InputError(f"a run resumes in its own folder; leave out {override}, or resume a copy of it")
        if key in OPEN_GROUPS + FIXED_GROUPS and value == saved["choices"].get(key, NONE):
            continue  # loading the option again would undo what the run had set on top of it
        if key in FIXED_GROUPS:
            raise InputError(
                f"cannot resume with {override} (the run has {key}={saved['choices'].get(key)}); "
                "leave it out, or start a new run"
            )
        if key == "logger":
            kept[:0] = [f"++logger.{name}={_typed(x)}" for name, x in lasting_settings(saved, value).items()]
            saved["logger"] = {}  # one logger's settings mean nothing to another
        # The default of a user's setting is stored, and a command may still add it as a new key.
        kept.append(re.sub(r"^\+(?=algo\.)", "++", override))
    defaults = ["_self_", *({group: None} for group in OPEN_GROUPS), "application"]
    ConfigStore.instance().store(RESUMED, {"defaults": defaults, **as_written(saved)})
    return [*kept, f"resume={quoted(str(folder))}", f"hydra.run.dir={quoted(str(folder))}"]


def _typed(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_typed, value))}]"
    return "null" if value is None else quoted(value) if isinstance(value, str) else str(value)


def _folder_in(override: str) -> Path:
    return Path(str(parse(override).value()).replace("\\${", "${")).resolve()
