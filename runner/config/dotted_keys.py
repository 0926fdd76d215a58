"""A nested config under the names that the command line uses."""

from collections.abc import Iterable, Mapping
from typing import Any


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"algo": {"lr": 1}}` becomes `{"algo.lr": 1}`."""
    flat = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def is_among(key: str, groups: Iterable[str]) -> bool:
    """Whether `key` is one of these, or lies under one."""
    return any(f"{key}.".startswith(f"{group}.") for group in groups)
