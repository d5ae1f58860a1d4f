"""Rows that start anywhere, from global memory into wgmma's A: see `layouts.shifted`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import tilelang.language as T
from tvm.script.ir_builder import IRBuilder

from tl_mma.language import tma
from tl_mma.language.cluster import cluster_position, multicast_mask
from tl_mma.language.slots import Slot, SlotBuffer
from tl_mma.language.stage_pool import PackedTile, StagePool, unpacked
from tl_mma.language.tensors import Corner, is_column_major, strides
from tl_mma.language.trace import (
    active_threads,
    assign,
    computed_once,
    current_trace,
    is_multiple,
    lane_index,
    variable,
    warp_index,
)
from tl_mma.layouts.checks import require_multiple, require_one_of
from tl_mma.layouts.shifted import BLOCK_K, K_STEPS, PHASES, RUN_K
from tl_mma.lowering import ptx
from tl_mma.lowering.buffers import pointer
from tl_mma.lowering.emitter import Expr, Instruction, unrolled, unsigned, when

_TAKE_BYTES = Instruction("take_bytes", "prmt.b32 %0, %1, %2, %3;", "=r*1,r,r,r")
_KEEP_BYTES = Instruction("keep_bytes", "prmt.b32 %0, %0, %1, %2;", "+r*1,r,r")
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
        corner, base = self._corner(source), computed_once(self._address(stage), "base")
        height = T.Select(self._is_whole(corner), self.tile.mn // PHASES, self._last_height(corner))
        ptx.EXPECT_BYTES.emit(barrier, height * PHASES * self.tile.k * 2)
        for phase, box in self._own_phases(corner):
            start = base + unsigned(phase * (self.size_bytes // PHASES))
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

    def _own_phases(self, corner: Corner) -> Iterator[tuple[Expr, list[Expr]]]:
        """A tensor map sees 16 rows as one. Those after the last whole 16 need a second, which ends where they do."""
        tensor, (row, column), stride = corner.tensor, corner.indices, strides(corner.tensor)[0]
        rows, count = tensor.shape[0], PHASES // math.gcd(PHASES, self.sharers if self.slot.partitioned else 1)
        first = count * cluster_position(self.sharing_axes[0]) if self.sharers > 1 else 0
        # Worked out from the phase, the coordinates would be kept from step to step, and spill.
        start, step = variable("start", first * stride.astype("int32") + column), stride.astype("int32")

        def box(groups: Expr, phases: Expr, height: Expr) -> list[Expr]:
            shape = groups, (phases - 1) * step + tensor.shape[1]
            grouped = T.StridedTensor(shape, (PHASES * stride, 1), tensor.dtype, data=tensor.data)
            line: Any = SimpleNamespace(chunk_elements=self.tile.k, swizzle_bytes=0)
            at = Corner(grouped, (row // PHASES, start[0] & -PHASES))
            return tma.box_operands(at, line, height, _PROMOTION_BYTES)

        whole = T.max(1, rows // PHASES), T.min(rows, PHASES)
        ragged = T.ceildiv(rows, PHASES), T.truncmod(rows - 1, PHASES) + 1
        with when(first < PHASES):
            with when(self._is_whole(corner)), unrolled(count, "phase") as phase:
                yield first + phase, box(*whole, self.tile.mn // PHASES)
                assign(start, start[0] + step)
            with when(T.Not(self._is_whole(corner))), unrolled(count, "phase") as phase:
                longer, shorter = (box(*each, self._last_height(corner)) for each in (ragged, whole))
                yield first + phase, [T.Select(first + phase < ragged[1], longer[0], shorter[0]), *longer[1:]]
                assign(start, start[0] + step)

    def _is_whole(self, corner: Corner) -> Expr:
        return corner.indices[0] + self.tile.mn <= corner.tensor.shape[0]

    def _last_height(self, corner: Corner) -> Expr:
        """The rows of a box in a tile that passes the tensor's end: fewer, unless the slot has `zero_fill`."""
        if self.slot.zero_fill or not is_multiple(corner.indices[0], self.tile.mn):
            return self.tile.mn // PHASES
        return T.max(1, T.ceildiv(T.truncmod(corner.tensor.shape[0], self.tile.mn), PHASES))


class ShiftedReader:
    """A thread's share of a slot of shifted rows, for warpgroups that lie along the rows."""

    def __init__(self, slot: Slot) -> None:
        threads, (rows, columns) = active_threads(current_trace("ShiftedReader")), slot.shape
        require_multiple(rows, len(threads) // 2, "the rows of the slot", "64 for each warpgroup")
        warp, wave_rows = warp_index() - threads.start // 32, rows * 128 // len(threads)
        self._row_bytes, self._blocks = 2 * (columns + PHASES), range(0, wave_rows, 64)
        phases, stride = [lane_index() // 4 + half for half in (0, 8)], strides(slot.like)[0].astype("int32")
        line = warp // 4 * (wave_rows // PHASES) + warp % 4
        self._first_k = lane_index() % 4 * RUN_K
        self._offsets = []
        for phase in phases:
            word_bytes = 2 * (self._first_k + (phase * stride & PHASES - 2))
            offset = (phase * (rows // PHASES) + line) * self._row_bytes + word_bytes
            self._offsets.append(computed_once(unsigned(offset), "run_offset"))
        self._skipped_bytes = computed_once((phases[0] * stride & 1) * 2, "skipped_bytes")
        self._runs = [
            [IRBuilder.name("run", T.alloc_local((_RUN_WORDS,), "uint32")) for _ in phases] for _ in self._blocks
        ]

    def read(self, tile: ShiftedTile, first_k: int) -> None:
        """Take the 64 of K from `first_k` on, from a tile of a `Pipeline`'s stage."""
        for block, runs in zip(self._blocks, self._runs, strict=True):
            for offset, run in zip(self._offsets, runs, strict=True):
                with unrolled(_RUN_WORDS, "word") as word:
                    skipped = unsigned(block // PHASES * self._row_bytes + 2 * first_k + 4 * word)
                    ptx.load_words(1).emit(pointer(run, (word,), 1, "w"), tile.address + offset + skipped)

    def realign(self, fragment: Any, k_left: Expr) -> None:
        """Fill a (rows, 64) fragment that `mma` takes as A with what was read, and with zeros from `k_left` on."""
        for run, pair, register in self._pairs(fragment):
            take_word(register, run[pair], run[pair + 1], self._skipped_bytes)
        with when(k_left < BLOCK_K):  # what follows a row is the next one
            own_left = computed_once(k_left - self._first_k, "own_left")
            for _, pair, register in self._pairs(fragment):
                selector = T.Select(own_left > 2 * pair + 1, 0x3210, T.Select(own_left > 2 * pair, 0x4410, 0x4444))
                _KEEP_BYTES.emit(register, 0, selector)

    def _pairs(self, fragment: Any) -> Iterator[tuple[Any, Expr, Expr]]:
        """The run, the place in it, and the fragment's register, of every two elements."""
        for block, runs in zip(self._blocks, self._runs, strict=True):
            for half, run in enumerate(runs):
                with unrolled(RUN_K // 2, "pair") as pair:
                    yield run, pair, pointer(fragment, (block + 8 * half, 8 * pair), 2, "rw")
