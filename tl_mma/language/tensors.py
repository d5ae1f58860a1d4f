"""Buffers and places in them, as kernel authors write them."""

from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T
from tilelang import tvm
from tilelang.utils.language import to_buffer_region

from tl_mma.layouts import DType, as_dtype
from tl_mma.lowering.emitter import Expr

tirx = tvm.tirx


def as_region(value: Any, what: str) -> Any:
    """A buffer, a slice of one, or a name bound to a slice, as a region of at least two axes."""
    if isinstance(value, tirx.Var) and T.has_let_value(value):
        value = T.get_let_value(value)
    if not isinstance(value, tirx.Buffer | tirx.BufferRegion | tirx.BufferLoad):
        raise ValueError(f"{what} is {value!r}, but must be a TileLang buffer or a slice of one")
    region = to_buffer_region(value)
    if len(region.region) < 2:
        raise ValueError(f"{what} is `{region.buffer.name}`, which has one axis, but a matrix needs two")
    return region


def matrix_extents(region: Any, what: str) -> tuple[int, int]:
    """The (rows, columns) of a region that is one matrix."""
    extents = [tvm.arith.Analyzer().simplify(axis.extent) for axis in region.region]
    if not all(isinstance(extent, tirx.IntImm) and extent.value > 0 for extent in extents):
        raise ValueError(f"{what} has extents {extents}, but a tile's must be positive and known at compile time")
    *leading, rows, columns = (extent.value for extent in extents)
    if any(extent != 1 for extent in leading):
        raise ValueError(
            f"{what} has shape {(*leading, rows, columns)}, but must be one matrix; pick a stage, as in "
            f"{region.buffer.name}[{'0, ' * len(leading)}:, :]"
        )
    return rows, columns


def strides(tensor: Any) -> list[Expr]:
    """A tensor's strides in elements, declared or implied."""
    if tensor.strides:
        return list(tensor.strides)
    implied = [tirx.const(1, "int64")]
    for extent in reversed(list(tensor.shape)[1:]):
        implied.insert(0, implied[0] * extent)
    return implied


def is_column_major(tensor: Any) -> bool:
    """Whether the second-last axis is the contiguous one."""
    across, along = (isinstance(stride, tirx.IntImm) and stride.value == 1 for stride in strides(tensor)[-2:])
    return across and not along


def transposed(tensor: Any) -> Any:
    """A view of a global tensor with its last two axes exchanged."""

    def exchange(values: Any) -> list[Expr]:
        *leading, rows, columns = values
        return [*leading, columns, rows]

    return T.StridedTensor(exchange(tensor.shape), exchange(strides(tensor)), tensor.dtype, data=tensor.data)


@dataclass(frozen=True)
class Corner:
    """Where a tile starts in a global tensor: `A[m, k]`, or a slice that starts there."""

    tensor: Any
    indices: tuple[Expr, ...]
    end_row: Expr | None = None  # the tensor counts as ending here, if that is sooner
    end_column: Expr | None = None

    @classmethod
    def of(cls, value: Any, shape: tuple[int, int], what: str) -> "Corner":
        region = as_region(value, what)
        if region.buffer.scope() != "global":
            raise ValueError(
                f"{what} is `{region.buffer.name}` in {region.buffer.scope()}, but must be a global tensor"
            )
        extents = [tvm.arith.Analyzer().simplify(axis.extent) for axis in region.region]
        if all(isinstance(extent, tirx.IntImm) for extent in extents):
            given = matrix_extents(region, what)
            fits_whole = isinstance(value, tirx.Buffer) and given[0] <= shape[0] and given[1] <= shape[1]
            if given not in ((1, 1), shape) and not fits_whole:
                raise ValueError(f"{what} is a {given} slice, but the tile is {shape}; give its first element")
        return cls(region.buffer, tuple(axis.min for axis in region.region))

    @property
    def dtype(self) -> DType:
        return as_dtype(self.tensor.dtype)

    def moved(self, rows: Expr, columns: Expr) -> "Corner":
        *leading, row, column = self.indices
        return replace(self, indices=(*leading, row + rows, column + columns))

    @property
    def ends(self) -> tuple[Expr, Expr]:
        """The row and the column at which the tensor counts as ending."""
        rows, columns = list(self.tensor.shape)[-2:]
        rows = rows if self.end_row is None else self.end_row
        return rows, columns if self.end_column is None else T.min(columns, self.end_column)

    def is_inside(self) -> Expr:
        rows, columns = self.ends
        return T.And(self.indices[-2] < rows, self.indices[-1] < columns)

    @property
    def ends_early(self) -> bool:
        return self.end_row is not None or self.end_column is not None
