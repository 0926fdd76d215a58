"""An MLP's `weight0` is short for `linears[0].weight`, and so on."""

import re
from typing import Any

from torch import nn

SHORT_NAME = re.compile(r"(weight|bias)(\d+)")


def allow_short_names(mlp_class: Any) -> None:
    mlp_class.__getattr__, mlp_class.__setattr__ = _get, _set


def _get(mlp: Any, name: str) -> Any:
    if name[-1].isdigit() and (short := SHORT_NAME.fullmatch(name)):
        return mlp.get_parameter(f"linears.{short[2]}.{short[1]}")
    return nn.Module.__getattr__(mlp, name)


def _set(mlp: Any, name: str, value: Any) -> None:
    if short := SHORT_NAME.fullmatch(name):
        return setattr(mlp.linears[int(short[2])], short[1], value)
    nn.Module.__setattr__(mlp, name, value)
