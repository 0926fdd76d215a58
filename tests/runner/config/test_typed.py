from dataclasses import dataclass
from typing import Any

import pytest

from runner.config.typed import convert


@dataclass(frozen=True)
class Inner:
    sizes: list[int]


@dataclass(frozen=True)
class Settings:
    rate: float | None
    inner: Inner
    factory: Any = None


def test_values_become_their_declared_types():
    factory = {"_target_": "builtins.round", "ndigits": 1}
    settings = convert(Settings, {"rate": 1, "inner": {"sizes": [1e3, "2"]}, "factory": factory})
    assert repr((settings.rate, settings.inner)) == "(1.0, Inner(sizes=[1000, 2]))"
    assert settings.factory(0.26) == 0.3


def test_a_null_target_is_none():
    assert (
        convert(Settings, {"rate": None, "inner": {"sizes": []}, "factory": {"_target_": None}}).factory
        is None
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rate": True, "inner": {"sizes": []}}, "algo.rate=True must be a number"),
        ({"rate": float("nan"), "inner": {"sizes": []}}, "algo.rate=nan must be a number"),
        ({"rate": 1, "inner": {"sizes": [1, None]}}, "algo.inner.sizes.1=null must be a whole number"),
        ({"rate": 1, "inner": {"size": []}}, "did you mean algo.inner.sizes"),
        ({"rate": 1}, "algo.inner has no value"),
        (
            {"rate": 1, "inner": {"sizes": []}, "factory": {"_target_": None, "width": 3}},
            "algo.factory._target_",
        ),
    ],
)
def test_an_error_names_the_dotted_key(values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert(Settings, values, "algo")
