"""From Hydra's sweep syntax to what Optuna searches."""

from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, Transformer
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from collectors.errors import InputError


def distribution(override: Override) -> BaseDistribution:
    """A range includes its end, except in a grid."""
    sweep, step, log = override.value(), None, False
    if isinstance(sweep, IntervalSweep):
        low, high, log = sweep.start, sweep.end, "log" in sweep.tags
    elif isinstance(sweep, RangeSweep) and not sweep.shuffle:
        low, high, step = sweep.start, sweep.stop, sweep.step
    else:
        return CategoricalDistribution(grid_values(override))
    try:
        if isinstance(low, int) and isinstance(high, int) and isinstance(step, int | None):
            return IntDistribution(low, high, log, step or 1)
        return FloatDistribution(low, high, log, step)  # type: ignore[arg-type]
    except ValueError as error:
        raise InputError(f"Optuna cannot search {override.input_line}; correct it: {error}") from None


def grid_values(override: Override) -> list[Any]:
    sweep = override.value()
    if not isinstance(sweep, IntervalSweep):
        return list(override.sweep_iterator(Transformer.encode))
    if isinstance(sweep.start, int) and isinstance(sweep.end, int):
        return list(range(sweep.start, sweep.end))
    raise InputError(f"a grid cannot hold {override.input_line}; list the values, or use range()")
