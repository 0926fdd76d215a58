"""Changes to a stored run's config, for one evaluation."""

from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

from collectors.errors import InputError
from runner.config.composer import parse
from runner.config.text import escaped


def overridden(saved: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """A change to `env` also holds where the run's `eval.env` said otherwise."""
    config = OmegaConf.create({group: escaped(saved[group]) for group in ("env", "eval")})
    for override in map(parse, overrides):
        key = override.key_or_group
        if not key.startswith(("env.", "eval.")) or override.is_sweep_override():
            raise InputError(
                f"{override.input_line} cannot change an evaluation; give one value for a key under env or "
                "eval, as in env.kwargs.size=11"
            )
        if override.is_delete():
            _remove(config, key)
        else:
            OmegaConf.update(config, key, override.value())
        if key in ("env.id", "env.wrappers"):
            OmegaConf.update(config, f"eval.{key}", None)
        elif key.startswith("env.kwargs."):
            _remove(config, f"eval.{key}")
        elif key == "env.kwargs" and isinstance(given := override.value(), dict):
            for name in given:
                config.eval.env.kwargs.pop(name, None)
    changed: Any = OmegaConf.to_container(config, resolve=True)
    return saved | changed


def _remove(config: Any, key: str) -> None:
    parent, _, name = key.rpartition(".")
    if OmegaConf.is_dict(node := OmegaConf.select(config, parent)):
        node.pop(name, None)
