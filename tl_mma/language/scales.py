"""Scale factors of block-scaled multiplies, as kernel authors give them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T
from tvm.script.ir_builder import tirx as build

from tl_mma.language.target import current_target
from tl_mma.language.tensor_memory import TmemView, current_crew, has_tensor_memory, record_use
from tl_mma.language.tensors import as_region, matrix_extents
from tl_mma.language.trace import annotated_layout, caller_line, current_trace
from tl_mma.layouts import ScaleFactors, as_dtype
from tl_mma.layouts.checks import listed
from tl_mma.layouts.tmem.scales import ATOM_ROWS
from tl_mma.lowering import tmem_ops
from tl_mma.lowering.block_scales import scale_layout
from tl_mma.lowering.emitter import Expr
from tl_mma.lowering.multiply import Operand, clear_with
from tl_mma.lowering.records import annotations
from tl_mma.lowering.tmem_records import BlockScales, Move

_SCALE_TYPES = {"float8_e8m0fnu": "ue8m0", "uint8": "ue8m0", "float8_e4m3fn": "ue4m3", "float8_e4m3": "ue4m3"}


@dataclass(frozen=True)
class Scales:
    """The shared regions of one multiply's scales, and the tensor memory that they are copied to."""

    regions: tuple[Any, Any]
    record: BlockScales
    view: TmemView
    stages: tuple[Expr, ...]  # which of the record's are used

    @classmethod
    def of(cls, scale_A: Any, scale_B: Any, a: Operand, b: Operand, ctas: int, wait: bool) -> "Scales":
        trace = current_trace("mma")
        if not has_tensor_memory():
            raise ValueError(
                f"scale_A and scale_B need sm_100a's block-scaled instructions, which {current_target()} lacks; scale "
                "the operands or the partial sums yourself"
            )
        regions = as_region(scale_A, "scale_A"), as_region(scale_B, "scale_B")
        (a_rows, count), (b_rows, b_count) = map(_whole_matrix, regions, ("scale_A", "scale_B"))
        types = {_SCALE_TYPES.get(str(region.buffer.dtype)) for region in regions}
        if len(types) > 1 or None in types:
            raise ValueError(
                f"the scales are {regions[0].buffer.dtype} and {regions[1].buffer.dtype}, but must both be powers of "
                "two (float8_e8m0fnu, or its bits as uint8) or both float8_e4m3fn"
            )
        k = a.extents[1] * (2 if a.dtype.name == "u8" else 1)
        wanted = tuple(-(-rows // ATOM_ROWS) * ATOM_ROWS for rows in (a.extents[0], b.extents[0] * ctas))
        if (a_rows, b_rows) != wanted or count != b_count or k not in (16 * count, 32 * count):
            raise ValueError(
                f"scale_A is {a_rows}x{count} and scale_B is {b_rows}x{b_count}, but they must have {wanted[0]} and "
                f"{wanted[1]} rows (all of M and of N, in multiples of {ATOM_ROWS}), and a scale for every "
                f"{listed((16, 32))} of the {k} along K"
            )
        (a_stage, a_stages), (b_stage, b_stages) = ((0, 1) if wait else _stage(region) for region in regions)
        columns = ScaleFactors(a_rows, count).columns * a_stages + ScaleFactors(b_rows, count).columns * b_stages
        key = "scales", wanted, count, current_crew(trace), *(region.buffer for region in regions if not wait)
        if key not in trace.staged_operands:
            shape = ATOM_ROWS, -(-columns // 8) * 8
            trace.staged_operands[key] = TmemView.allocate(shape, as_dtype("s32"), is_operand=False, letter="D")
        view = trace.staged_operands[key]
        record = BlockScales(view.tile, str(types.pop()), k // count, (a_rows, b_rows), count, (a_stages, b_stages))
        return cls(regions, record, view, (a_stage, b_stage))

    def with_stages(self, clear: Expr) -> Expr:
        """The run-time value of an op that uses these scales."""
        return clear_with(clear, *self.stages)

    @contextmanager
    def in_tensor_memory(self, c_region: Any, wait: bool) -> Iterator[None]:
        """Around the multiply. Both ops claim to write C, which keeps TileLang from moving them away from it."""
        trace = current_trace("mma")
        for region in self.regions:
            layout, annotated = scale_layout(region.buffer), annotated_layout(trace, region.buffer)
            if annotated is None:
                T.annotate_layout({region.buffer: layout})
            elif not layout.is_equal(annotated):
                raise ValueError(
                    f"`{region.buffer.name}` holds scales, but has another layout; drop its annotation, or in a "
                    'Pipeline use Slot(..., holds="scales")'
                )
        move = Move("scales", self.view.window(trace), current_crew(trace), scales=self.record)
        record_use(trace, move)

        def emit(move: Move) -> None:
            marks = annotations(move, caller_line())
            build.evaluate(tmem_ops.gemm_op(*self.regions, c_region, (1, 1, 1), self.with_stages(False), marks))

        emit(move)
        yield
        emit(replace(move, kind="scales done"))
        if not wait:
            trace.unfinished_operands += [region.buffer for region in self.regions]


def _stage(region: Any) -> tuple[Expr, int]:
    """Which of its buffer's matrices a region is, and how many there are."""
    index, extents = 0, [int(extent) for extent in list(region.buffer.shape)[:-2]]
    for axis, extent in zip(region.region, extents, strict=False):
        index = index * extent + axis.min
    return index, math.prod(extents)


def _whole_matrix(region: Any, what: str) -> tuple[int, int]:
    buffer, extents = region.buffer, matrix_extents(region, what)
    if not buffer.scope().startswith("shared") or extents != tuple(int(extent) for extent in buffer.shape)[-2:]:
        raise ValueError(
            f"{what} is {extents} of `{buffer.name}` in {buffer.scope()} memory, but must be a whole T.alloc_shared "
            "buffer, or a whole stage of one"
        )
    return extents
