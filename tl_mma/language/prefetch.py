"""Bringing the start of a matrix into L2 with all the blocks of a grid together."""

from typing import Any

import tilelang.language as T
from tvm.script.ir_builder import tirx as build

from tl_mma.language.control import working_threads
from tl_mma.language.division import quotient
from tl_mma.language.target import current_target
from tl_mma.language.tensors import Corner, is_column_major
from tl_mma.language.trace import as_count, assign, computed_once, current_trace, variable
from tl_mma.lowering.emitter import Expr, Instruction, unsigned, when

PREFETCH_LINE = Instruction("prefetch_line", "prefetch.global.L2 [%0];", "l")
_LINE_BYTES = 128
_RUN_LINES = 4  # adjacent ones, which memory reads from one open page


def prefetch_rows(matrix: Any, kib: Expr, *, parts: Expr = 1, part_rows: Expr = 0) -> None:
    """Have each block ask L2 for `kib` KiB of a (K, N) matrix, so that together they ask for its first rows.

    Blocks start in order, so the earliest ask for what all need soonest. With `parts`, they ask for the first rows of
    that many parts of K, each `part_rows` long. L2 is coherent, so this is safe even before `T.pdl_sync`. AMD has
    no such instruction, and there this does nothing.
    """
    trace = current_trace("prefetch_rows")
    threads, corner = working_threads(trace, "the prefetch"), Corner.of(matrix, (1, 1), "what is prefetched")
    kib, parts, part_rows = as_count(kib, "kib", 0), as_count(parts, "parts"), as_count(part_rows, "part_rows", 0)
    if current_target().is_amd:
        return
    columns, along_k = corner.ends[1], is_column_major(corner.tensor)
    line = _LINE_BYTES * 8 // corner.dtype.bits
    run_rows, run_columns = (_RUN_LINES * line, 1) if along_k else (1, _RUN_LINES * line)
    runs_across = unsigned(T.ceildiv(columns, run_columns))

    block: Expr = 0
    for axis, extent in enumerate(trace.launch.grid_extents):
        block = block * extent + T.get_block_binding(axis)
    lines = unsigned(kib * (1024 // _LINE_BYTES))
    upcoming = variable(
        "next_line", unsigned(block) * lines + unsigned(T.get_thread_binding() - threads.start), "uint32"
    )
    with build.While(upcoming[0] < (unsigned(block) + 1) * lines):
        run, offset = upcoming[0] // _RUN_LINES, (upcoming[0] % _RUN_LINES).astype("int32") * line
        layer = quotient(run, runs_across)
        depth = quotient(layer, parts)
        part = (layer - depth * unsigned(parts)).astype("int32")
        row = part * part_rows + depth.astype("int32") * run_rows + offset * along_k
        column = (run - layer * runs_across).astype("int32") * run_columns + offset * (not along_k)
        place = corner.moved(computed_once(row, "row"), computed_once(column, "column"))
        with when(place.is_inside()):
            PREFETCH_LINE.emit(T.address_of(place.tensor[place.indices]))
        assign(upcoming, upcoming[0] + len(threads))
