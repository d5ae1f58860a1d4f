"""A tensor seen as strips of a run-time number of columns, so that TMA clips a store at the end of a strip."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tilelang import tvm
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as build

from tl_mma.language import tma
from tl_mma.language.tensors import Corner, is_column_major, strides
from tl_mma.language.trace import alignment, resolved
from tl_mma.layouts import SmemTile
from tl_mma.lowering.emitter import Expr

tirx = tvm.tirx


@dataclass(frozen=True)
class Strip:
    """The `number`th strip of `columns` columns, which starts at column `start`."""

    number: Expr
    start: Expr
    columns: Expr

    @classmethod
    def at(cls, corner: Corner, columns: Expr | None) -> "Strip | None":
        """If the corner's column is written as a product with `columns`, and the launch knows those."""
        start = corner.indices[-1]
        if columns is None or not isinstance(start, tirx.Mul) or not _is_known_at_launch(columns):
            return None
        ends_on_vector = is_column_major(corner.tensor) or alignment(columns) * corner.dtype.bits % 128 == 0
        if not ends_on_vector or len(corner.indices) == tma.MAX_RANK:
            return None
        for number, factor in (start.a, start.b), (start.b, start.a):
            if tvm.ir.structural_equal(resolved(factor), resolved(columns)):
                return cls(number, start, resolved(columns))
        return None

    def box_operands(self, corner: Corner, tile: SmemTile) -> list[Expr]:
        """As `tma.box_operands`, of a whole `tile`. A last strip that is narrower has a tensor map of its own."""
        tensor, (*leading, row, column) = corner.tensor, corner.indices
        (*outer, rows, length), (*outer_steps, row_step, step) = tensor.shape, strides(tensor)
        pitch = T.max(self.columns, 128 // tile.dtype.bits) if tile.major == "K" else T.max(self.columns, 1)
        whole, rest = T.truncdiv(length, pitch), T.truncmod(length, pitch)
        # A strip may be far wider than the tensor, but a tensor map's strides must stay below 2^40 bytes.
        strip_step = (pitch if tile.major == "K" else T.min(pitch, length)).astype("int64") * step

        def box(count: Expr, width: Expr) -> list[Expr]:
            steps = *outer_steps, strip_step, row_step, step
            view = T.StridedTensor((*outer, count, rows, width), steps, tensor.dtype, data=tensor.data)
            at = Corner(view, (*leading, self.number, row, column - self.start))
            return tma.box_operands(at, tile, tile.storage_shape[0])

        usual, *coordinates = box(T.max(whole, 1), T.min(pitch, length))
        is_narrower = T.And(self.start < length, self.start + self.columns > length)
        return [T.Select(is_narrower, box(whole + 1, T.max(rest, 1))[0], usual), *coordinates]


def _is_known_at_launch(value: Any) -> bool:
    """Whether it is a product of constants and the kernel's arguments."""
    value = resolved(value)
    if isinstance(value, tirx.Mul):
        return _is_known_at_launch(value.a) and _is_known_at_launch(value.b)
    function = next(each for each in IRBuilder.current().frames if isinstance(each, build.frame.PrimFuncFrame))
    return isinstance(value, tirx.IntImm) or any(map(value.same_as, function.args))
