"""Writing an accumulator's tile to global memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tilelang.language as T
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as build

from tl_mma.language import shifted_store, tma
from tl_mma.language.accumulator import Accumulator
from tl_mma.language.control import working_threads
from tl_mma.language.lane_store import store_from_lanes
from tl_mma.language.named_barriers import can_sync_warpgroups, sync_warpgroup
from tl_mma.language.strips import Strip
from tl_mma.language.target import current_target
from tl_mma.language.tensors import Corner, as_region, is_column_major, matrix_extents
from tl_mma.language.trace import (
    Trace,
    active_threads,
    alignment,
    computed_once,
    current_trace,
    lane_index,
    running_team,
    warp_index,
    when_unproved,
)
from tl_mma.layouts import SmemTile
from tl_mma.layouts.checks import require_one_of
from tl_mma.lowering import ptx
from tl_mma.lowering.buffers import pointer, shared_address
from tl_mma.lowering.emitter import Expr, bind, unsigned, when
from tl_mma.schedules import MmaTiling
from tl_mma.schedules.hopper_matmul import SLICE_BYTES, staging_bytes_per_warp

_WARP_ROWS = 16
_MANY_SUMS = 128  # for a thread


def store(
    fragment: Any,
    destination: Any,
    *,
    aligned: bool | None = None,
    evict: str = "normal",
    end_row: Expr | None = None,
    columns: Expr | None = None,
    slices: int = 2,
) -> None:
    """Cast a fragment, and write it at the place in a global tensor where `destination` starts, clipped to the tensor.

    On chips with TMA, an f32 accumulator goes through shared memory, and the write runs on behind the next tile's
    multiplies. That needs the tensor's base and run-time strides to be multiples of 16 bytes, which the launch checks;
    pass `aligned=False` if they may not be. `aligned=True` promises that rows end on such a multiple too, which saves
    the code for those that do not. Rows from `end_row` on, which may not be past the tensor's, are left as they are.
    So are all but the fragment's first `columns` columns. A warp stages up to `slices` of 2 KiB at a time.
    """
    trace = current_trace("store")
    require_one_of(slices, (1, 2), "slices of a store")
    if isinstance(fragment, Accumulator):
        corner = Corner.of(destination, fragment.shape, "the destination of a store")
        for column, part in fragment.slices():
            limits: Any = {
                "slices": slices,
                "end_row": end_row,
                "columns": None if columns is None else columns - column,
            }
            store(part, corner.tensor[corner.moved(0, column).indices], aligned=aligned, evict=evict, **limits)
        return
    region, threads = as_region(fragment, "what is stored"), working_threads(trace, "the store")
    if (holders := trace.holders.get(region.buffer, threads)) != threads:
        raise ValueError(
            f"threads {threads.start} to {threads.stop - 1} store a fragment that threads {holders.start} to "
            f"{holders.stop - 1} hold; store it in the role or branch that multiplies into it"
        )
    shape = matrix_extents(region, "what is stored")
    corner = replace(Corner.of(destination, shape, "the destination of a store"), end_row=end_row)
    if columns is not None:
        corner = replace(corner, end_column=corner.indices[-1] + columns)
    tiling = trace.tilings.get(region.buffer)
    if tiling and tiling.shape == shape and not _suits_stmatrix(tiling):
        store_from_lanes(region.buffer, corner, bool(aligned))
        return
    if (
        tiling is None
        or (tiling.shape, str(region.buffer.dtype)) != (shape, "float32")
        or str(corner.tensor.dtype) not in ("float16", "bfloat16", "float32")
    ):
        if not corner.ends_early:
            build.evaluate(T.copy(region, corner.tensor[corner.indices]))
        else:
            store_from_lanes(region.buffer, corner, bool(aligned))
        return
    start_bits = alignment(corner.indices[-2 if is_column_major(corner.tensor) else -1]) * corner.dtype.bits
    by_tma = aligned is not False and start_bits % 128 == 0 and not tma.obstacle(corner.tensor)
    write: _Writer = _write_by_lanes
    is_wanted: Expr = True
    if by_tma and aligned and end_row is None and (strip := Strip.at(corner, columns)):
        write = partial(_write_in_strip, policy=tma.l2_policy(evict), strip=strip)
        if math.prod(shape) > _MANY_SUMS * len(threads):  # with no branch, ptxas mixes in the work before, and spills
            is_wanted = computed_once(corner.is_inside(), "is_inside")
    elif by_tma:
        write = partial(_write_by_tma, policy=tma.l2_policy(evict), rows_are_whole=bool(aligned))
    with when(is_wanted):
        _store_through_shared(trace, region.buffer, tiling, corner, write, int(slices))


def _suits_stmatrix(tiling: MmaTiling) -> bool:
    """Whether the chip has it, and each warp holds blocks of 16 rows as wgmma's warps do."""
    return current_target().has_clusters and tiling.mma_block_size[0] % _WARP_ROWS == 0 and not tiling.swap_a_b


@dataclass(frozen=True)
class _Slice:
    """16 rows of a fragment, as one warp stages them."""

    fragment: Any
    row: int  # in the first warp
    column: int
    tile: SmemTile
    start: Expr  # the shared address of `tile`

    def address(self, row: Expr, column: Expr) -> Expr:
        return self.start + unsigned(self.tile.address_bytes(row, column))

    def register(self, row: int, column: int, count: int = 1) -> Expr:
        return pointer(self.fragment, (self.row + row, self.column + column), count)


_Writer = Callable[[_Slice, Corner], None]


def _pieces(tiling: MmaTiling, widest: int) -> list[tuple[int, int, int]]:
    """The (row, column, width) of each slice. Widths are powers of two, as swizzles are."""
    rows, columns = tiling.wave_shape
    pieces = []
    for row in range(0, rows, tiling.atom.m):
        column = 0
        while column < columns:
            width = min(widest, 1 << (columns - column).bit_length() - 1)
            pieces.append((row, column, width))
            column += width
    return pieces


def _store_through_shared(
    trace: Trace, fragment: Any, tiling: MmaTiling, corner: Corner, write: _Writer, slices: int
) -> None:
    threads, warp_bytes = active_threads(trace), staging_bytes_per_warp(tiling.wave_shape, slices)
    columns_are_short = is_column_major(corner.tensor) and corner.dtype.bits == 16
    has_squares = tiling.atom.threads == 128 and tiling.wave_shape[1] % 64 == 0
    together = columns_are_short and has_squares and not trace.warps_apart and can_sync_warpgroups()
    if trace.lent:
        first_byte = trace.lent.address
        warp_bytes = min(warp_bytes, trace.lent.size_bytes // (len(threads) // 32 * SLICE_BYTES) * SLICE_BYTES)
        trace.lent.share_out(warp_bytes, together)
    else:
        together = together and (threads, warp_bytes, False) not in trace.staging
        first_byte = _staging_area(trace, threads, warp_bytes, together)
    warp, in_flight = warp_index() - threads.start // 32, warp_bytes // SLICE_BYTES
    corner = corner.moved(*tiling.wave_origin(warp * 32 // tiling.atom.threads))
    if together:
        base = bind(first_byte + unsigned(warp // 4 * 4 * warp_bytes), "staging")
        _store_by_warpgroup(fragment, tiling, corner, base, in_flight, warp % 4, write)
    else:
        base = bind(first_byte + unsigned(warp * warp_bytes), "staging")
        corner = corner.moved(warp % (tiling.atom.threads // 32) * _WARP_ROWS, 0)
        if write is _write_by_lanes and shifted_store.has_rows(corner):
            shifted_store.store_rows(fragment, tiling, corner, base, warp_bytes)
        else:
            _store_by_warp(fragment, tiling, corner, base, in_flight, write)
        if trace.lent and write is _write_by_lanes:  # TMA and wgmma use the stage next
            ptx.FENCE_ASYNC.emit()
    if not trace.role:  # a block may not end while TMA reads its shared memory
        ptx.wait_stores(0).emit()


def _staging_area(trace: Trace, threads: range, warp_bytes: int, together: bool) -> Expr:
    """Its address. Stores share one where they can, since a kernel's ring usually takes the rest of shared memory."""
    (team, teams), team_bytes = running_team(trace), len(threads) // 32 * warp_bytes
    key = threads, warp_bytes, together
    if not together and not trace.warps_apart and (threads, warp_bytes, True) in trace.staging:
        key = threads, warp_bytes, True
        ptx.wait_stores(0).emit()  # other warps may have staged in this one's part
        sync_warpgroup()
    if key not in trace.staging:
        staging = T.alloc_shared((teams * team_bytes,), "uint8")
        trace.staging[key] = IRBuilder.name(f"staging_{len(trace.staging)}", staging)
        if trace.role:
            trace.role.at_exit.append(ptx.wait_stores(0).emit)
    return shared_address(trace.staging[key]) + unsigned(team * team_bytes)


def _store_by_warp(
    fragment: Any, tiling: MmaTiling, corner: Corner, base: Expr, in_flight: int, write: _Writer
) -> None:
    """Each warp writes its own rows, so that no warp waits for another."""
    for number, (row, column, width) in enumerate(_pieces(tiling, SLICE_BYTES * 8 // corner.dtype.bits // _WARP_ROWS)):
        tile = SmemTile(_WARP_ROWS, width, corner.dtype, "MN" if is_column_major(corner.tensor) else "K")
        piece = _Slice(fragment, row, column, tile, base + unsigned(number % in_flight * SLICE_BYTES))
        # The first slice cannot know which part of the staging area the last tile left in flight.
        if number == 0 or number >= in_flight:
            ptx.wait_stores(in_flight - 1 if number else 0).emit()
            ptx.SYNC_WARP.emit()
        (_stage_16_bits if corner.dtype.bits == 16 else _stage_32_bits)(piece)
        write(piece, corner.moved(row, column))


def _store_by_warpgroup(
    fragment: Any, tiling: MmaTiling, corner: Corner, base: Expr, in_flight: int, warp: Expr, write: _Writer
) -> None:
    """A warp holds only 32 bytes of a column, so the four stage 64x64 together, and each writes 16 whole columns."""
    square, strip = (SmemTile(64, columns, corner.dtype, "MN") for columns in (64, 16))
    for number, (row, column, _) in enumerate(_pieces(tiling, 64)):
        if number == 0 or in_flight == 1:
            ptx.wait_stores(0).emit()
            sync_warpgroup()
        start = base + unsigned(number % in_flight * square.size_bytes)
        _stage_16_bits(_Slice(fragment, row, column, square, start), warp * _WARP_ROWS)
        ptx.FENCE_ASYNC.emit()
        ptx.wait_stores(0).emit()  # so that the barrier also frees the other square
        sync_warpgroup()
        own = _Slice(fragment, row, column, strip, start + unsigned(warp * strip.size_bytes))
        if write is _write_by_lanes:
            shifted_store.write_columns(own.address, (strip.mn, strip.k), corner.moved(row, column + warp * strip.k))
        else:
            write(own, corner.moved(row, column + warp * strip.k))


def _stage_16_bits(piece: _Slice, first_row: Expr = 0) -> None:
    lane, width, transposed = lane_index(), piece.tile.k, piece.tile.major == "MN"
    for first in range(0, width, 16):
        blocks = [piece.register(0, across, 4) for across in range(first, min(first + 16, width), 8)]
        # Lanes 8i to 8i + 7 give the addresses of matrix i's rows, or of its columns when it is transposed.
        down, across = first_row + lane // 8 % 2 * 8, first + lane // 16 % len(blocks) * 8
        at = (down, across + lane % 8) if transposed else (down + lane % 8, across)
        ptx.store_rounded(piece.tile.dtype, len(blocks), transposed).emit(piece.address(*at), *blocks)


def _stage_32_bits(piece: _Slice) -> None:
    lane, run = lane_index(), 2 if piece.tile.major == "K" else 1  # a lane holds two adjacent columns
    for row in (0, 8):
        for column in (first + offset for first in range(0, piece.tile.k, 8) for offset in range(0, 2, run)):
            address = piece.address(row + lane // 4, column + lane % 4 * 2)
            ptx.store_floats(run).emit(address, piece.register(row, column, run))


def _write_by_tma(piece: _Slice, corner: Corner, policy: Expr, rows_are_whole: bool) -> None:
    """TMA clips a row only to a multiple of 16 bytes, so lanes write a slice in which a row ends between two."""
    (box_rows, row_elements), axis = piece.tile.storage_shape, -1 if piece.tile.major == "K" else -2
    length, vector = corner.tensor.shape[axis], 128 // piece.tile.dtype.bits
    may_be_ragged = not rows_are_whole and alignment(length) % vector != 0
    is_ragged = T.And(may_be_ragged, T.And(length % vector != 0, corner.indices[axis] + row_elements > length))
    if corner.end_row is not None:
        is_ragged = T.Or(is_ragged, corner.indices[-2] + piece.tile.mn > corner.end_row)
    if corner.end_column is not None:
        is_ragged = T.Or(is_ragged, corner.indices[-1] + piece.tile.k > corner.end_column)
    ptx.FENCE_ASYNC.emit()
    ptx.SYNC_WARP.emit()
    with when_unproved(T.And(bind(ptx.ELECT(), "leader"), T.Not(is_ragged))):
        box = tma.box_operands(corner, piece.tile, box_rows)
        ptx.tma_store(len(corner.indices)).emit(piece.start, policy, *box)
    ptx.COMMIT_STORES.emit()
    if may_be_ragged or corner.ends_early:
        end = corner.end_column if axis == -1 else corner.end_row
        with when_unproved(T.And(is_ragged, corner.is_inside()) if corner.ends_early else is_ragged):
            if may_be_ragged or (end is not None and alignment(end) % vector):
                _write_by_lanes(piece, corner, build.serial)
            else:
                _write_vectors(piece, corner)


def _write_in_strip(piece: _Slice, corner: Corner, policy: Expr, strip: Strip) -> None:
    ptx.FENCE_ASYNC.emit()
    ptx.SYNC_WARP.emit()
    with when_unproved(T.And(bind(ptx.ELECT(), "leader"), corner.indices[-1] < corner.end_column)):
        ptx.tma_store(len(corner.indices) + 1).emit(piece.start, policy, *strip.box_operands(corner, piece.tile))
    ptx.COMMIT_STORES.emit()


def _write_vectors(piece: _Slice, corner: Corner) -> None:
    """Lanes write 16 bytes each, of rows that are whole."""
    (rows, row_elements), run = piece.tile.storage_shape, 128 // piece.tile.dtype.bits
    lanes_along = row_elements // run
    words = IRBuilder.name("vector", T.alloc_local((4,), "uint32"))
    with build.serial(-(-rows * lanes_along // 32)) as step:
        outer, inner = (step * 32 + lane_index()) // lanes_along, lane_index() % lanes_along * run
        place = (outer, inner) if piece.tile.major == "K" else (inner, outer)
        with when_unproved(T.And(outer < rows, corner.moved(*place).is_inside())):
            ptx.load_words(4).emit(pointer(words, (0,), 4, "w"), piece.address(*place))
            ptx.STORE_VECTOR.emit(T.address_of(corner.tensor[corner.moved(*place).indices]), pointer(words, (0,), 4))


def _write_by_lanes(piece: _Slice, corner: Corner, loop: Callable[[int], Any] = build.unroll) -> None:
    """Adjacent lanes write adjacent elements, so that a warp fills whole sectors wherever the rows start."""
    tile, tensor = piece.tile, corner.tensor
    rows, row_elements = tile.storage_shape
    lanes_along, lane = min(32, row_elements), lane_index()
    ptx.SYNC_WARP.emit()
    with loop(rows * lanes_along // 32) as step:
        for first in range(0, row_elements, lanes_along):
            outer, inner = step * (32 // lanes_along) + lane // lanes_along, first + lane % lanes_along
            place = (outer, inner) if tile.major == "K" else (inner, outer)
            bits = bind(ptx.load_bits(tile.dtype.bits)(piece.address(*place)).astype(f"uint{tile.dtype.bits}"), "bits")
            with when_unproved(corner.moved(*place).is_inside()):
                build.buffer_store(tensor, T.reinterpret(bits, tensor.dtype), corner.moved(*place).indices)
