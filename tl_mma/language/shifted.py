"""Rows that start anywhere, from global memory into wgmma's A: see `layouts.shifted`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import tilelang.language as T
from tvm.script.ir_builder import IRBuilder

from tl_mma.language import tma
from tl_mma.language.cluster import cluster_position, multicast_mask
from tl_mma.language.slots import Slot, SlotBuffer
from tl_mma.language.stage_pool import PackedTile, StagePool, unpacked
from tl_mma.language.tensors import Corner, is_column_major, strides
from tl_mma.language.trace import active_threads, computed_once, current_trace, is_multiple, lane_index, warp_index
from tl_mma.layouts.checks import require_multiple, require_one_of
from tl_mma.layouts.shifted import K_STEPS, PHASES, RUN_K
from tl_mma.lowering import ptx
from tl_mma.lowering.buffers import pointer
from tl_mma.lowering.emitter import Expr, Instruction, unrolled, unsigned, when

_TAKE_BYTES = Instruction("take_bytes", "prmt.b32 %0, %1, %2, %3;", "=r*1,r,r,r")
_RUN_WORDS = RUN_K // 2 + 1
# A row of a box spans two lines of L2, and fetching their neighbours too takes a tenth longer.
_PROMOTION_BYTES = 128


def take_word(register: Expr, low: Expr, high: Expr, skipped_bytes: Expr) -> None:
    """Set a register to four adjacent bytes out of two words."""
    _TAKE_BYTES.emit(register, low, high, 0x3210 + skipped_bytes * 0x1111)


@dataclass(frozen=True)
class ShiftedTile(PackedTile):
    """A stage's tile, which only a `ShiftedReader` can read."""

    address: Expr


class ShiftedBuffer(SlotBuffer):
    """The shared memory of a slot of shifted rows. A stage has the rows of one phase after those of another."""

    def __init__(self, name: str, slot: Slot, stages: int, pool: StagePool | None = None) -> None:
        rows, columns = self._shape = slot.shape
        require_multiple(rows, 64, f"the rows of `{name}`", "whole instructions")
        require_one_of(columns, K_STEPS, f"the columns of `{name}`")
        if len(getattr(slot.like, "shape", ())) != 2 or slot.dtype.bits != 16 or is_column_major(slot.like):
            raise ValueError(f"`{name}` holds shifted rows of {slot.like}; give a row-major matrix of a 16-bit type")
        super().__init__(name, replace(slot, shape=(rows, columns + PHASES), swizzle_bytes=0), stages, pool)

    def stage(self, index: Expr) -> ShiftedTile:
        return ShiftedTile(unpacked(super().stage(index)), self.tile, self._address(index))

    def load(self, source: Any, stage: Expr, barrier: Expr, ctas: int = 1, columns: Expr | None = None) -> None:
        mask = multicast_mask(self.sharing_axes)
        require_one_of(ctas, (1,), "ctas of a Pipeline with shifted rows")
        corner = self._corner(source)
        ptx.EXPECT_BYTES.emit(barrier, self._by_height(corner, lambda height: height * PHASES * self.tile.k * 2))
        for phase, box in self._own_phases(corner):
            start = self._address(stage) + unsigned(phase * self.size_bytes // PHASES)
            ptx.tma_load(2, self.sharers > 1).emit(start, barrier, tma.l2_policy(self.slot.evict), *box, *mask)

    def prefetch(self, source: Any) -> None:
        for _, box in self._own_phases(self._corner(source)):
            ptx.tma_prefetch(2).emit(*box)

    def _corner(self, source: Any) -> Corner:
        corner = Corner.of(source, self._shape, "the source of a load")
        if not corner.tensor.data.same_as(self.slot.like.data) or not is_multiple(corner.indices[0], PHASES):
            raise ValueError(
                f"shifted rows are loaded from {source}, but must come from the slot's own tensor, at a row that is "
                f"known to be a multiple of {PHASES}"
            )
        return corner

    def _own_phases(self, corner: Corner) -> Iterator[tuple[int, list[Expr]]]:
        readers = self.sharers if self.slot.partitioned else 1
        for reader in range(readers):
            with when(self.sharers == 1 or cluster_position(self.sharing_axes[0]) == reader):
                yield from ((phase, self._box(corner, phase)) for phase in range(reader, PHASES, readers))

    def _box(self, corner: Corner, phase: int) -> list[Expr]:
        """A phase's tensor map sees 8 rows as one, which ends where its own row does. Past that, TMA reads zeros."""
        tensor, (row, column), stride = corner.tensor, corner.indices, strides(corner.tensor)[0]
        start = phase * stride.astype("int32")
        shape = T.ceildiv(tensor.shape[0] - phase, PHASES), start + tensor.shape[1]
        eights = T.StridedTensor(shape, (PHASES * stride, 1), tensor.dtype, data=tensor.data)
        line: Any = SimpleNamespace(chunk_elements=self.tile.k, swizzle_bytes=0)
        at = Corner(eights, (row // PHASES, (start & -PHASES) + column))
        box = partial(tma.box_operands, at, line, promotion_bytes=_PROMOTION_BYTES)
        return [self._by_height(corner, lambda height: box(height)[0]), *box(1)[1:]]

    def _by_height(self, corner: Corner, value_for: Callable[[Expr], Expr]) -> Expr:
        """A value that depends on how many rows a box has: fewer in the last tile, unless the slot has `zero_fill`."""
        rows, tile_rows, whole = corner.tensor.shape[0], self.tile.mn, value_for(self.tile.mn // PHASES)
        if self.slot.zero_fill or not is_multiple(corner.indices[0], tile_rows):
            return whole
        last = value_for(T.max(1, T.ceildiv(T.truncmod(rows, tile_rows), PHASES)))
        return T.Select(corner.indices[0] + tile_rows <= rows, whole, last)


class ShiftedReader:
    """A thread's share of a slot of shifted rows, for warpgroups that lie along the rows."""

    def __init__(self, slot: Slot) -> None:
        threads, (rows, columns) = active_threads(current_trace("ShiftedReader")), slot.shape
        require_multiple(rows, len(threads) // 2, "the rows of the slot", "64 for each warpgroup")
        warp, wave_rows = warp_index() - threads.start // 32, rows * 128 // len(threads)
        self._row_bytes, self._blocks = 2 * (columns + PHASES), range(0, wave_rows, 64)
        phase, stride = lane_index() // 4, strides(slot.like)[0].astype("int32")
        shift = phase * stride & PHASES - 1
        line = phase * (rows // PHASES) + warp // 4 * (wave_rows // PHASES) + warp % 4 * 2
        offset = line * self._row_bytes + lane_index() % 4 * RUN_K * 2 + (shift >> 1) * 4
        # Phases that start in the same word would meet in one bank, so half of them read their second row first.
        self._is_reversed = computed_once(T.Select(stride & 1 == 1, phase & 1, phase >> 2), "is_reversed")
        self._offsets = [
            computed_once(unsigned(offset + (half ^ self._is_reversed) * self._row_bytes), "run_offset")
            for half in (0, 1)
        ]
        self._skipped_bytes = computed_once((shift & 1) * 2, "skipped_bytes")
        self._runs = [
            [IRBuilder.name("run", T.alloc_local((_RUN_WORDS,), "uint32")) for _ in (0, 1)] for _ in self._blocks
        ]

    def read(self, tile: ShiftedTile, first_k: int) -> None:
        """Take the 64 of K from `first_k` on, from a tile of a `Pipeline`'s stage."""
        for block, runs in zip(self._blocks, self._runs, strict=True):
            for offset, run in zip(self._offsets, runs, strict=True):
                with unrolled(_RUN_WORDS, "word") as word:
                    skipped = unsigned(block // PHASES * self._row_bytes + 2 * first_k + 4 * word)
                    ptx.load_words(1).emit(pointer(run, (word,), 1, "w"), tile.address + offset + skipped)

    def realign(self, fragment: Any) -> None:
        """Fill a (rows, 64) fragment that `mma` takes as A with what was read."""
        for block, runs in zip(self._blocks, self._runs, strict=True):
            for half in (0, 1):
                with unrolled(RUN_K // 2, "pair") as pair:
                    words = pair, pair + 1
                    low, high = (T.Select(self._is_reversed == half, runs[0][each], runs[1][each]) for each in words)
                    take_word(pointer(fragment, (block + 8 * half, 8 * pair), 2, "w"), low, high, self._skipped_bytes)
