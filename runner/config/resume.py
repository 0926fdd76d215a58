"""`resume=RUN_DIR`: the saved config becomes Hydra's primary one, so overrides apply to it as usual."""

from pathlib import Path

from hydra.core.config_store import ConfigStore

from collectors.errors import InputError
from runner.config.composer import quoted
from runner.config.saved import read_config

CONFIG_NAME = "resumed_run"
OPEN_GROUPS = ("collector", "weights", "logger")
FIXED_GROUPS = ("algo", "env", "preset", "experiment")


def prepare_resume(folder: Path, overrides: list[str]) -> list[str]:
    """Registers the run's config as `CONFIG_NAME`, and returns the overrides to compose it with."""
    saved = read_config(folder)
    kept = []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if key == "hydra.run.dir" and Path(value).resolve() != folder:
            raise InputError(f"a run resumes in its own folder; leave out {override}, or resume a copy of it")
        if key in OPEN_GROUPS + FIXED_GROUPS and value == saved["choices"].get(key):
            continue  # loading the option again would undo what the run had set on top of it
        if key in FIXED_GROUPS:
            raise InputError(
                f"cannot resume with {override} (the run has {key}={saved['choices'].get(key)}); "
                "leave it out, or start a new run"
            )
        if key == "logger":
            del saved["logger"]  # one logger's settings mean nothing to another
        kept.append(override)
    defaults = ["_self_", *({group: None} for group in OPEN_GROUPS), "application"]
    ConfigStore.instance().store(CONFIG_NAME, {"defaults": defaults, **saved})
    return [*kept, f"resume={quoted(str(folder))}", f"hydra.run.dir={quoted(str(folder))}"]
