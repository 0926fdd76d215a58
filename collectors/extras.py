"""Optional dependencies."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error.name} is not installed; it comes with onecopy's {extra} extra: "
            f"run pip install '.[{extra}]' in a clone of onecopy"
        ) from None
