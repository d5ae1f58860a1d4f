"""Tracing a multiply into tensor memory, or leaving its tiles to registers where tcgen05 cannot do it."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import tilelang.language as T
from tvm.script.ir_builder import tirx as build

from tl_mma.language.accumulator import alloc_operand, region_of, view_of
from tl_mma.language.scales import Scales
from tl_mma.language.target import current_target
from tl_mma.language.tensor_memory import TmemView, current_crew, record_use
from tl_mma.language.trace import Trace, active_threads, annotated_layout, caller_line, current_trace
from tl_mma.lowering import tcgen05, tmem_moves, tmem_ops
from tl_mma.lowering.buffers import tile_layout
from tl_mma.lowering.emitter import Expr
from tl_mma.lowering.multiply import Multiply, Operand, Plan
from tl_mma.lowering.records import annotations
from tl_mma.lowering.tmem_map import MemoryMap
from tl_mma.lowering.tmem_records import Move, TmemUse


def plan(multiply: Multiply, A: Any, C: Any, ctas: int, issuer: int | None, scales: Scales | None) -> Plan:
    """The multiply on tcgen05, or a ValueError. It emits nothing."""
    trace, a, c_view = current_trace("mma"), multiply.a, view_of(C)
    c, crew = c_view.window(trace), current_crew(trace)  # type: ignore[union-attr]
    if c.tile in trace.tiles_in_registers:
        raise ValueError(f"the {c.tile} is in registers, since mma.sync multiplies it; use one instruction for it")
    if a.space == "registers":
        a = replace(a, space="tmem", buffer_extents=a.extents, alignment=(0, 0))
    a_view = view_of(_as_operand(A, multiply.a, trace))
    multiply = replace(
        multiply,
        a=_readable(a),
        b=_readable(multiply.b),
        family=multiply.family or "tcgen05",
        tmem=TmemUse(
            c, a_view.window(trace) if a_view else None, crew, ctas, issuer, scales.record if scales else None
        ),
        # Both blocks' stages and tiles are in use until a pair's multiply ends, and only one thread could follow it.
        wait=multiply.wait or (ctas == 2 and not crew.leads_pair),
    )
    place: Any = trace.memory.place(c.tile)
    layout = place.fragment.atom if trace.memory.is_multiplied(c.tile) else None
    chosen = tcgen05.plan(multiply, current_target(), active_threads(trace), layout)
    chosen = replace(chosen, multiply=replace(multiply, atom_label=chosen.tiling.atom.label))
    memory = MemoryMap.of([*trace.tmem_uses, chosen.multiply])
    moves = [use for use in trace.tmem_uses if isinstance(use, Move) and not use.scales]
    moves = [move for move in moves if memory.place(move.window.tile)]
    if not c.needs_tmem:  # these same threads will read it
        moves.append(Move("load", c, crew))
    for move in moves:
        tmem_moves.plan(move, memory, range(move.crew.first, move.crew.first + move.crew.threads))
    return chosen


def _readable(operand: Operand) -> Operand:
    """Tensor cores transpose 32-bit values only from the swizzle that moves 32 bytes at a time."""
    if operand.space != "shared" or operand.major == "K" or operand.dtype.bits != 32:
        return operand
    if operand.swizzle_bytes is not None and operand.swizzle_base_bytes != 32:
        raise ValueError(
            f"{operand.name} is {operand.dtype} and not contiguous along K, which needs a layout that only the "
            "multiply can give it; use a plain T.alloc_shared buffer, or store A as (M, K) and B as (N, K)"
        )
    return replace(operand, swizzle_bytes=128, swizzle_base_bytes=32)


def _as_operand(A: Any, a: Operand, trace: Trace) -> Any:
    """For a fragment, the tile of tensor memory that it is copied to."""
    if a.space != "registers":
        return A
    key = region_of(A, "A").buffer, a.extents
    if key not in trace.staged_operands:
        trace.staged_operands[key] = alloc_operand(a.extents, a.dtype)
    return trace.staged_operands[key]


def emit(plan: Plan, A: Any, b_region: Any, C: Any, clear: Expr, scales: Scales | None) -> None:
    trace, multiply = current_trace("mma"), plan.multiply
    record_use(trace, multiply)
    if view_of(A) is None and plan.a_tile is None:
        fragment, A = A, _as_operand(A, replace(multiply.a, space="registers"), trace)
        A.write(fragment)
    a_region = region_of(A, "A")
    for region, tile in (a_region, plan.a_tile), (b_region, plan.b_tile):
        if tile and tile.swizzle_base_bytes == 32 and annotated_layout(trace, region.buffer) is None:
            T.annotate_layout({region.buffer: tile_layout(region.buffer, tile)})
        if tile and not multiply.wait:
            trace.unfinished_operands.append(region.buffer)
    c_region, marks = region_of(C, "C"), annotations(multiply, caller_line())
    clear = scales.with_stages(clear) if scales else clear
    with scales.in_tensor_memory(c_region, multiply.wait) if scales else nullcontext():
        build.evaluate(tmem_ops.gemm_op(a_region, b_region, c_region, multiply.shape, clear, marks))


def _views(*values: Any) -> list[TmemView]:
    return [view for view in map(view_of, values) if view]


def may_use_registers(A: Any, C: Any) -> bool:
    """Whether nothing so far has put these tiles in tensor memory."""
    trace, c_view = current_trace("mma"), view_of(C)
    is_whole = c_view is None or c_view.owners == active_threads(trace)
    return is_whole and not any(trace.memory.place(view.tile) for view in _views(A, C))


def keep_in_registers(A: Any, C: Any) -> None:
    if not may_use_registers(A, C):
        raise ValueError(
            "A or C is in tensor memory, where only tcgen05 can use it: another multiply, a slice or another role put "
            "it there; use tcgen05 and tl_mma.alloc_accumulator here too"
        )
    current_trace("mma").tiles_in_registers.update(view.tile for view in _views(A, C))
