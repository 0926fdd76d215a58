"""The defaults in a user's `Settings`, as keys of the config: they are stored, and overridden with no `+`."""

import contextlib
import dataclasses
import json
import pkgutil
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from collectors.runtime.imports import import_for_good
from runner.config.text import escaped
from runner.config.typed import convert


def add_own_defaults(config: DictConfig, overrides: Sequence[str]) -> None:
    """To a config that `overrides` are about to be applied to."""
    parsed = OverridesParser.create().parse_overrides(list(overrides))
    given = {override.key_or_group: override for override in parsed}
    if "algo._target_" in given:
        target = given["algo._target_"].value()
    else:
        target = OmegaConf.select(config, "algo._target_", throw_on_resolution_failure=False)
    if not isinstance(target, str) or target.startswith("runner.algorithms."):
        return  # a built-in's file has every key, and its class would import torch
    if "torch" not in sys.modules:
        # This is about a second faster than letting the user's module import torch.
        import_for_good("runner.algorithms.interface")
    try:
        node: Any = OmegaConf.to_container(config.algo)
        defaults = list(_lacking(pkgutil.resolve_name(target).Settings, node, "algo"))
    except Exception:  # The job raises and logs this error later.
        return
    for key, default in defaults:
        override, has_default = given.get(key), default is not dataclasses.MISSING
        if override and override.is_add():
            continue  # Hydra refuses a `+` before a key that is there
        if override or has_default:
            OmegaConf.update(config, key, default if has_default else None, force_add=True)


def _lacking(settings: Any, node: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """The dotted keys of the fields that `node` lacks, with their defaults."""
    hints = typing.get_type_hints(settings, include_extras=True)
    for field in dataclasses.fields(settings):
        key, hint = f"{prefix}.{field.name}", hints[field.name]
        if field.init and field.name not in node:
            yield key, _as_written(field, hint)
        elif dataclasses.is_dataclass(hint) and isinstance(node.get(field.name), Mapping):
            yield from _lacking(hint, node[field.name], key)


def _as_written(field: dataclasses.Field[Any], hint: Any) -> Any:
    """MISSING if the field has no default, or one that a file would not give back, such as a function."""
    default: Any = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    with contextlib.suppress(TypeError, ValueError, ImportError):
        plain = dataclasses.asdict(default) if dataclasses.is_dataclass(type(default)) else default
        written = json.loads(json.dumps(plain))
        if convert(hint, written) == default:
            return escaped(written)
    return dataclasses.MISSING
