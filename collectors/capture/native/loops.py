"""Writes a kernel: one nest of C++ loops over tensors whose shapes and strides are known."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

TYPES = {torch.float32: "float", torch.int64: "long", torch.int32: "int", torch.uint8: "unsigned char"}
TYPES[torch.bool] = TYPES[torch.uint8]  # which vectorises, as C++'s bool does not
TASK_ELEMENTS = 16_384  # fewer are not worth handing to another thread
LONG_SUM = 1024  # terms, beyond which float32 would lose digits


class UnsupportedError(Exception):
    """The operation is left to torch."""


class Kernel(NamedTuple):
    body: str  # of `int kernel(char **p, long task)`, with the operands' addresses in `p`
    operands: Sequence[Tensor | None]
    tasks: int = 1


class Reduction(NamedTuple):
    """The statement updates `total` for each element along `dims`. Then `out` becomes `result`."""

    dims: Collection[int]
    start: str = "0"
    result: str = "total"


class _Dim(NamedTuple):
    size: int
    strides: list[int]  # of each operand


def loop(
    statement: str,
    operands: Mapping[str, object],
    places: Collection[str] = ("out",),
    reduction: Reduction | None = None,
    shape: Sequence[int] | None = None,
) -> Kernel:
    """Runs `statement` for each element, with each operand as a variable; `places` are references.

    The others broadcast to `shape`, which is by default that of the first. Numbers are operands too, so that
    runs which differ in a setting share their compiled code.
    """
    tensors = {name: as_operand(value) for name, value in operands.items()}
    shape = next(iter(tensors.values())).shape if shape is None else shape
    strides = [tensor.expand(shape).stride() for tensor in tensors.values()]
    dims = [_Dim(size, [stride[index] for stride in strides]) for index, size in enumerate(shape)]
    reduced = reduction.dims if reduction else ()
    kept = _merged([dim for index, dim in enumerate(dims) if index not in reduced], by=0)
    inner = _merged([dim for index, dim in enumerate(dims) if index in reduced], by=-1) if reduction else []

    # Each variable is read in the outermost loop that fixes it.
    nest, variables = [*kept, *inner], [""] * (len(kept) + len(inner) + 1)
    for position, (name, tensor) in enumerate(tensors.items()):
        steps = {level: dim.strides[position] for level, dim in enumerate(nest) if dim.strides[position]}
        index, kind = "+".join(f"i{level}*{step}" for level, step in steps.items()) or 0, TYPES[tensor.dtype]
        variables[0] += f"auto *{name}_ = ({kind} *)p[{position}];"
        variables[max(steps, default=-1) + 1] += f"auto {'&' * (name in places)}{name} = {name}_[{index}];"

    rows = _rows_per_task(kept, inner)
    along_inner = bool(inner) and (inner[-1].strides[-1] == 1 or kept[-1].size == 1)
    code = f"{statement};"
    for level, dim in reversed(list(enumerate(nest))):
        start, end, simd = "0", str(dim.size), ""
        if level == 0 and rows < dim.size:
            start, end = f"task*{rows}", f"lower(task*{rows}+{rows}, {dim.size})"
        if level == len(kept) - 1 and not along_inner:
            simd = '_Pragma("omp simd")'
        elif level == len(nest) - 1 and along_inner and statement.startswith("total +="):
            simd = '_Pragma("omp simd reduction(+:total)")'
        code = (
            f"{simd} for (long i{level}={start}; i{level}<{end}; i{level}++) {{{variables[level + 1]}{code}}}"
        )
        if reduction and level == len(kept):
            kind = "double" if math.prod(dim.size for dim in inner) > LONG_SUM else "float"
            code = f"{kind} total = {reduction.start};{code}out = {reduction.result};"
    return Kernel(f"{variables[0]}{code}return 0;", list(tensors.values()), -(-kept[0].size // rows))


def as_operand(value: object) -> Tensor:
    if isinstance(value, int | float):
        return torch.tensor(value, dtype=torch.float32 if isinstance(value, float) else torch.int64)
    if not (isinstance(value, Tensor) and value.dtype in TYPES and value.is_cpu and value.data_ptr()):
        raise UnsupportedError
    return value


def _merged(dims: list[_Dim], by: int) -> list[_Dim]:
    """In one operand's order in memory, with neighbours joined where they are contiguous in all."""
    merged: list[_Dim] = []
    for dim in sorted((dim for dim in dims if dim.size != 1), key=lambda dim: -dim.strides[by]):
        if merged and merged[-1].strides == [stride * dim.size for stride in dim.strides]:
            dim = _Dim(merged.pop().size * dim.size, dim.strides)
        merged.append(dim)
    return merged or [_Dim(1, [0] * 32)]


def _rows_per_task(kept: list[_Dim], inner: list[_Dim]) -> int:
    rows = max(1, TASK_ELEMENTS // math.prod(dim.size for dim in [*kept[1:], *inner]))
    return -(-rows // 64) * 64 if len(kept) == 1 else rows  # whole vectors and cache lines
