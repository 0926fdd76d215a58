"""Means of the figures that a simulator logs, summed where its tensors are until somebody reads them."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

Group = tuple[tuple[str, ...], torch.device]  # names that were logged together, on one device


class EnvLog:
    def __init__(self) -> None:
        self._groups: dict[Group, tuple[torch.Tensor, int]] = {}  # their sums, and how many steps had them

    def add(self, entries: Mapping[Any, Any]) -> None:
        """One step's. An array counts as its mean, and whatever is not a number is passed over."""
        by_device: dict[torch.device, dict[str, torch.Tensor]] = {}
        for name, value in entries.items():
            if isinstance(value, Real | np.bool_) or (
                isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
            ):
                value = torch.as_tensor(value, device="cpu")
            if isinstance(value, torch.Tensor) and value.numel():
                value = value.detach().float()
                by_device.setdefault(value.device, {})[str(name)] = value.mean() if value.dim() else value
        for device, scalars in by_device.items():
            self._add_sums((tuple(scalars), device), torch.stack(list(scalars.values())), 1)

    def _add_sums(self, group: Group, sums: torch.Tensor, count: int) -> None:
        before = self._groups.get(group)
        self._groups[group] = (sums, count) if before is None else (before[0] + sums, before[1] + count)

    def merge(self, other: EnvLog) -> None:
        for group, (sums, count) in other._groups.items():
            self._add_sums(group, sums, count)

    def take(self) -> dict[str, tuple[float, int]]:
        """Each name's sum and count since the last call. This is where the host waits."""
        groups, self._groups = self._groups, {}
        totals: dict[str, tuple[float, int]] = {}
        for (names, _), (sums, count) in groups.items():
            for name, value in zip(names, sums.tolist(), strict=True):
                total, steps = totals.get(name, (0.0, 0))
                totals[name] = total + value, steps + count
        return totals

    def __getstate__(self) -> dict[str, Any]:
        """As plain numbers: the process that receives it may not have the device."""
        return {"groups": [(names, sums.tolist(), n) for (names, _), (sums, n) in self._groups.items()]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._groups = {}
        for names, sums, count in state["groups"]:
            self._add_sums((names, torch.device("cpu")), torch.tensor(sums), count)
