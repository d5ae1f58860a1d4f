"""Writing 16-bit rows or columns that do not start on 16 bytes in global memory.

What takes the time is sectors that are written in part, so these are kept to the two ends of runs that are long.
"""

from collections.abc import Callable
from typing import Any

import tilelang.language as T
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as build

from tl_mma.language.shifted import take_word
from tl_mma.language.tensors import Corner, is_column_major, strides
from tl_mma.language.trace import assign, computed_once, lane_index, variable
from tl_mma.layouts import SmemTile
from tl_mma.lowering import ptx
from tl_mma.lowering.buffers import pointer
from tl_mma.lowering.emitter import Expr, Instruction, bind, unrolled, unsigned, when
from tl_mma.schedules import MmaTiling

_ROWS = 8
_VECTOR = 8  # elements in 16 bytes
_SECTOR = 16
_ADDRESS = Instruction("address", "mov.u64 %out, %0;", "l", "uint64")
_STORE_ELEMENT = Instruction("store_element", "@%2 st.global.b16 [%0], %1;", "l,h,p")
_STORE_VECTOR = Instruction("store_vector", "@%2 st.global.v4.b32 [%0], {%1};", "l,r*4,p")


def has_rows(corner: Corner) -> bool:
    """Whether `store_rows` can write there."""
    return corner.dtype.bits == 16 and any(getattr(each, "value", None) == 1 for each in strides(corner.tensor)[-2:])


def store_rows(fragment: Any, tiling: MmaTiling, corner: Corner, staging: Expr, staging_bytes: int) -> None:
    """Write this warp's rows of an f32 fragment, the first of them at `corner`, 8 at a time."""
    if is_column_major(corner.tensor):
        _store_elements(fragment, tiling, corner)
        return
    (rows, columns), widest = tiling.wave_shape, staging_bytes // (2 * _ROWS)
    ptx.wait_stores(0).emit()
    for row in (block + half for block in range(0, rows, tiling.atom.m) for half in (0, _ROWS)):
        for column in range(0, columns, widest):
            with when((start := corner.moved(row, column)).is_inside()):
                strip = _Strip(min(widest, columns - column), start, staging)
                ptx.SYNC_WARP.emit()
                strip.stage(fragment, row, column)
                ptx.SYNC_WARP.emit()
                strip.write_vectors()
                strip.write_ends()


def write_columns(staged: Callable[[Expr, Expr], Expr], shape: tuple[int, int], corner: Corner) -> None:
    """Write a staged (64, columns) piece of a column-major tensor. A warp's writes each start on a sector."""
    length, columns = shape
    with when(corner.is_inside()):
        runs = _Runs(corner, (columns, length), along=-2)
        cursor = variable("cursor", runs.first_byte, "uint64")
        with _loop(columns, at_once=4) as column:
            first = computed_once(lane_index() - (cursor[0].astype("int32") >> 1 & _SECTOR - 1), "first")
            end = computed_once(unsigned(T.Select(column < runs.count, runs.length, 0)), "end")
            held = [_element(staged(first + row & length - 1, column)) for row in range(0, length, 32)]
            start = computed_once(cursor[0] + (2 * first).astype("int64").astype("uint64"), "start")
            for turn, bits in enumerate([*held, held[0]]):
                _STORE_ELEMENT.emit(_after(start, 32 * turn), bits, unsigned(first + 32 * turn) < end)
            assign(cursor, cursor[0] + runs.stride_bytes)


def _store_elements(fragment: Any, tiling: MmaTiling, corner: Corner) -> None:
    """Straight from the lanes that hold them: a warp has too little of a column for staging to make a long run."""
    (rows, columns), pack = tiling.wave_shape, ptx.pack_pair(corner.dtype)
    for row in range(0, rows, tiling.atom.m):
        with when((start := corner.moved(row + lane_index() // 4, lane_index() % 4 * 2)).is_inside()):
            runs = _Runs(start, (columns, 2 * _ROWS), along=-2)
            cursor = variable("cursor", runs.first_byte, "uint64")
            with unrolled(columns // 4, "index") as index:
                column = index // 2 * 8 + index % 2
                for down in 0, _ROWS:
                    bits = pack(*[pointer(fragment, (row + down, column), 1)] * 2)
                    is_inside = T.And(column < runs.count, down < runs.length)
                    _STORE_ELEMENT.emit(_after(cursor[0], down), bits.astype("uint16"), is_inside)
                assign(cursor, cursor[0] + runs.stride_bytes * (1 + index % 2 * 6).astype("uint64"))


class _Runs:
    """As much as the tensor has of (count, length) runs of adjacent elements, which lie `along` an axis."""

    def __init__(self, corner: Corner, shape: tuple[int, int], along: int) -> None:
        across = -3 - along
        self.count, self.length = (
            computed_once(T.min(most, corner.ends[axis] - corner.indices[axis]), "left")
            for most, axis in zip(shape, (across, along), strict=True)
        )
        self.first_byte = bind(_ADDRESS(T.address_of(corner.tensor[corner.indices])), "first_byte")
        self.stride_bytes = 2 * strides(corner.tensor)[across].astype("uint64")

    def start(self, index: Expr) -> Expr:
        return self.first_byte + index.astype("uint64") * self.stride_bytes


class _Strip:
    """8 rows on their way from a fragment to `corner`."""

    def __init__(self, width: int, corner: Corner, staging: Expr) -> None:
        self._width, self._staging, self._rows = width, staging, _Runs(corner, (_ROWS, width), along=-1)
        self._tile = SmemTile(_ROWS, -(-width // 64) * 64, corner.dtype, "K")

    def stage(self, fragment: Any, row: int, first_column: int) -> None:
        lane, pack = lane_index(), ptx.pack_pair(self._tile.dtype)
        for first in range(0, self._width, 32):
            columns = range(first_column + first, first_column + min(first + 32, self._width), 8)
            pairs = [pack(*(pointer(fragment, (row, column + each), 1) for each in (0, 1))) for column in columns]
            pairs += pairs[-1:] * (len(pairs) == 3)  # stmatrix takes 1, 2 or 4
            address = self._staged(lane % 8, first + lane // 8 % len(pairs) * 8)
            ptx.store_matrices(len(pairs), False).emit(address, *pairs)

    def write_vectors(self) -> None:
        """Each lane cuts one aligned vector out of two staged ones."""
        lanes_along = max(4, 1 << (self._width // _VECTOR - 1).bit_length())
        first_row, column = lane_index() // lanes_along, lane_index() % lanes_along * _VECTOR
        words = IRBuilder.name("words", T.alloc_local((8,), "uint32"))
        cursor = variable("cursor", _after(self._rows.start(first_row), column), "uint64")
        with _loop(_ROWS * lanes_along // 32, at_once=2) as step:
            row, head = first_row + step * (32 // lanes_along), _head(cursor[0])
            for half in (0, 1):
                ptx.load_words(4).emit(pointer(words, (4 * half,), 4, "w"), self._staged(row, column + half * _VECTOR))
            for count, distance, skipped_bytes in (6, 2, head & 4), (5, 1, (head & 2) * 2), (4, 1, (head & 1) * 2):
                for word in range(count):
                    take_word(pointer(words, (word,), 1, "w"), words[word], words[word + distance], skipped_bytes)
            is_whole = T.And(row < self._rows.count, column + head + _VECTOR <= self._rows.length)
            _STORE_VECTOR.emit(_after(cursor[0], head), pointer(words, (0,), 4), is_whole)
            assign(cursor, cursor[0] + self._rows.stride_bytes * T.uint64(32 // lanes_along))

    def write_ends(self) -> None:
        """What comes before a row's first vector and after its last, one element from each lane."""
        for first_row in (0, 4):
            row, place = first_row + lane_index() // _VECTOR, lane_index() % _VECTOR
            start = computed_once(self._rows.start(row), "row_start")
            head = _head(start)
            tail = head + (T.max(self._rows.length - head, 0) & -_VECTOR)
            for column, end in (place, T.min(head, self._rows.length)), (tail + place, self._rows.length):
                bits = _element(self._staged(row, column))
                _STORE_ELEMENT.emit(_after(start, column), bits, T.And(row < self._rows.count, column < end))

    def _staged(self, row: Expr, column: Expr) -> Expr:
        """Columns past the end are never written out, so any will do for them."""
        tile = self._tile
        return self._staging + unsigned(tile.address_bytes(row, T.Select(column < tile.k, column, 0)))


def _loop(count: int, at_once: int) -> Any:
    """Unrolled in full, its loads would take registers that the sums still need."""
    return build.unroll(0, count, annotations={"pragma_unroll_factor": at_once})


def _element(address: Expr) -> Expr:
    return bind(ptx.load_bits(16)(address).astype("uint16"), "bits")


def _after(address: Expr, elements: Expr) -> Expr:
    return address + unsigned(2 * elements).astype("uint64")


def _head(address: Expr) -> Expr:
    """The elements from an address up to the next multiple of 16 bytes."""
    return computed_once(-(address.astype("int32") >> 1) & _VECTOR - 1, "head")
