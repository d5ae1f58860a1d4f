"""The tiles of a pipeline's stages, and how TMA fills them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import tilelang.language as T
from tilelang import tvm
from tvm.script.ir_builder import IRBuilder

from tl_mma.language import tma
from tl_mma.language.accumulator import Accumulator, Operand, accumulator_type
from tl_mma.language.cluster import cluster_position, multicast_mask
from tl_mma.language.stage_pool import PackedTile, StagePool
from tl_mma.language.stage_tile import StageTile
from tl_mma.language.tensor_memory import TmemView, has_tensor_memory
from tl_mma.language.tensors import Corner, is_column_major, strides
from tl_mma.language.trace import is_multiple
from tl_mma.layouts import ScaleFactors, SmemTile, as_dtype
from tl_mma.layouts.checks import require_one_of, unknown
from tl_mma.layouts.tmem.scales import ATOM_BYTES, ATOM_ROWS, ATOM_SCALES
from tl_mma.lowering import ptx
from tl_mma.lowering.block_scales import scale_layout
from tl_mma.lowering.buffers import kept_address, shared_address, tile_layout
from tl_mma.lowering.crews import leads_pair, pair_leader
from tl_mma.lowering.emitter import Expr, Instruction, unrolled, unsigned, when
from tl_mma.lowering.tcgen05_ptx import pair_tma_load
from tl_mma.schedules.tiling import as_extents

_HEIGHTS = 8  # how finely a load of fewer columns is cut
_CONTENTS = ("shared", "scales", "gathered", "shifted", "accumulator", "operand")


@dataclass(frozen=True)
class Slot:
    """One tile in every stage of a `Pipeline`.

    `like` is the global tensor that fills it, which gives its type and storage order, or just a type. `shared_along`
    names the cluster axis (0 or 1) whose blocks all want the same tile, so that it is read once and multicast: a part
    by each block if `partitioned`, and otherwise all by each in turn. `evict` is "first" for data that is read once.

    Past the tensor's edge a tile reads as zero, but TMA is three times slower there. With `zero_fill=False`, stored
    rows past the edge are skipped and hold anything: right where they feed only results that are never stored.
    `columns`, a run-time multiple of 8 up to the tile's, is how many are wanted: the rest may hold anything.
    `page_dense` keeps each group of 8 rows together in shared memory.

    A slot that holds "gathered" values is a few 32-bit ones, which threads fetch from anywhere: see `Stage.gather`.
    One that holds "shifted" rows takes them from a 16-bit matrix with any row stride, for a `ShiftedReader`.
    On sm_100a a slot may instead hold an "accumulator" or an "operand" in tensor memory. It does not start at zero.
    One that holds "scales" is the (rows, blocks along K) scale factors of a multiply. Its tensor has them in the order
    of `layouts.ScaleFactors.smem`, with the shape (rows / 128, blocks / 4, 512).
    """

    shape: tuple[int, int]
    like: Any
    shared_along: int | None = None
    partitioned: bool = True
    swizzle_bytes: int | None = None
    evict: str = "normal"
    zero_fill: bool = True
    page_dense: bool = False
    holds: str = "shared"
    columns: Expr = None

    @property
    def dtype(self) -> Any:
        return self.like.dtype if isinstance(self.like, tvm.tirx.Buffer) else as_dtype(self.like).tilelang


class TmemSlot:
    """A slot's tensor memory, for all stages."""

    def __init__(self, name: str, slot: Slot, stages: int) -> None:
        if slot.holds not in ("accumulator", "operand"):
            raise unknown("content for a slot", slot.holds, _CONTENTS)
        if not has_tensor_memory():
            raise ValueError(
                f"`{name}` holds an {slot.holds}, but only sm_100a has tensor memory to pass one between threads; "
                "multiply it and use it in one role"
            )
        is_operand = slot.holds == "operand"
        dtype = as_dtype(slot.dtype) if is_operand else accumulator_type(slot.dtype)
        shape = as_extents(slot.shape, ("rows", "columns"), f"the shape of `{name}`")
        self._view = TmemView.allocate(shape, dtype, is_operand=is_operand, stages=stages)

    def stage(self, index: Expr) -> Accumulator | Operand:
        view = self._view.stage(index)
        return (Operand if view.tile.is_operand else Accumulator)(view.extents, view.tile.dtype, view)


def _expect(barrier: Expr, size_bytes: Expr, ctas: int) -> Expr:
    """Have a barrier wait for a load, and give the address that the load signals. A pair's first block counts both."""
    with when(ctas == 1 or leads_pair()):
        ptx.EXPECT_BYTES.emit(barrier, size_bytes * ctas)
    return barrier if ctas == 1 else ptx.PEER_ADDRESS(barrier, pair_leader())


def _tma_load(rank: int, multicast: bool, ctas: int) -> Instruction:
    return (ptx.tma_load if ctas == 1 else pair_tma_load)(rank, multicast)


class ScaleBuffer:
    """The shared memory of a slot of scale factors. They are loaded as they are stored, in whole atoms."""

    def __init__(self, name: str, slot: Slot, stages: int) -> None:
        if slot.shared_along is not None:
            raise ValueError(f"`{name}` holds scales, which every block loads for itself; drop shared_along")
        self.slot, self.factors = (
            slot,
            ScaleFactors(*as_extents(slot.shape, ("rows", "scales"), f"the shape of `{name}`")),
        )
        self.buffer = IRBuilder.name(name, T.alloc_shared((stages, *slot.shape), slot.dtype))
        T.annotate_layout({self.buffer: scale_layout(self.buffer)})
        self.size_bytes = self.factors.rows * self.factors.count
        self.sharing_axes: list[int] = []

    def stage(self, index: Expr) -> StageTile:
        return StageTile(self.buffer, index)

    def load(self, source: Any, stage: Expr, barrier: Expr, ctas: int = 1, columns: Expr | None = None) -> None:
        base = shared_address(self.buffer) + unsigned(stage * self.size_bytes)
        barrier = _expect(barrier, self.size_bytes, ctas)
        for offset_bytes, box in self._boxes(source):
            copy = _tma_load(len(box) - 1, False, ctas)
            copy.emit(base + unsigned(offset_bytes), barrier, tma.l2_policy(self.slot.evict), *box)

    def prefetch(self, source: Any) -> None:
        for _, box in self._boxes(source):
            ptx.tma_prefetch(len(box) - 1).emit(*box)

    def _boxes(self, source: Any) -> Iterator[tuple[int, list[Expr]]]:
        """One for every 128 rows. A box is at most 256 elements wide, so it takes an atom as 128 words."""
        corner = Corner.of(source, (1, 1), "the source of a load")
        tensor, atom = corner.tensor, corner.tensor.shape[-1]
        if (
            len(tensor.shape) < 3
            or not tvm.arith.Analyzer().can_prove_equal(atom, ATOM_BYTES)
            or tensor.dtype != self.buffer.dtype
        ):
            raise ValueError(
                f"`{tensor.name}` is {tuple(tensor.shape)} of {tensor.dtype}, but scales are loaded from (rows / 128, "
                f"scales / 4, {ATOM_BYTES}) of {self.buffer.dtype}, in the order of layouts.ScaleFactors.smem"
            )
        outer_strides = [stride // 4 for stride in strides(tensor)[:-1]]
        words = T.StridedTensor(
            (*list(tensor.shape)[:-1], ATOM_BYTES // 4), (*outer_strides, 1), "int32", data=tensor.data
        )
        *leading, first, along, _ = corner.indices
        line: Any = SimpleNamespace(chunk_elements=ATOM_BYTES // 4, swizzle_bytes=0)
        for row in range(0, self.factors.rows, ATOM_ROWS):
            at = Corner(words, (*leading, first + row // ATOM_ROWS, along, 0))
            yield self.factors.smem(row, 0), tma.box_operands(at, line, self.factors.count // ATOM_SCALES)


class GatheredSlot:
    """A slot's list of 32-bit values, for all stages."""

    def __init__(self, name: str, slot: Slot, stages: int) -> None:
        rows, self._length = as_extents(slot.shape, ("rows", "columns"), f"the shape of `{name}`")
        if (rows, as_dtype(slot.dtype).bits) != (1, 32):
            raise ValueError(f"`{name}` is {slot.shape} of {slot.dtype}, but only one row of 32-bit values is gathered")
        # In static shared memory it fills the gap between the barriers and the first swizzle period.
        self.buffer = IRBuilder.name(name, T.alloc_shared((stages, self._length), slot.dtype, scope="shared"))

    def gather(self, source_of: Callable[[Expr], Any], stage: Expr, threads: range) -> None:
        with unrolled(-(-self._length // len(threads)), "round") as turn:
            entry = turn * len(threads) + T.get_thread_binding() - threads.start
            with when(self._length % len(threads) == 0 or entry < self._length):
                address = shared_address(self.buffer) + unsigned((stage * self._length + entry) * 4)
                ptx.GATHER_WORD.emit(address, T.address_of(source_of(entry)))


class SlotBuffer:
    """A slot's shared memory, for all stages."""

    def __init__(self, name: str, slot: Slot, stages: int, pool: StagePool | None = None) -> None:
        from_tensor = isinstance(slot.like, tvm.tirx.Buffer)
        column_major = from_tensor and is_column_major(slot.like)
        shape = as_extents(slot.shape, ("rows", "columns"), f"the shape of `{name}`")
        if slot.page_dense and column_major:
            raise ValueError(f"`{name}` is page-dense, so its tensor must be row-major; use tl_mma.transposed")
        self.slot, self._pool, major = slot, pool, "MN" if column_major else "K"
        self.tile = SmemTile(
            shape[0], shape[1], as_dtype(slot.dtype), major, slot.swizzle_bytes, page_dense=slot.page_dense
        )
        self.size_bytes = self.tile.size_bytes
        self.sharers = 1
        if slot.shared_along is not None:
            require_one_of(slot.shared_along, (0, 1), "shared_along")
            self.sharers = T.get_cluster_dims()[slot.shared_along]
        self.sharing_axes = [slot.shared_along or 0] if self.sharers > 1 else []
        rows, self._row_axis = self.tile.storage_shape[0], -1 if column_major else -2
        # A box's size is a run-time value, so one box can stop at any stored row.
        is_narrowed = slot.columns is not None and column_major and rows <= tma.MAX_BOX_ROWS
        self._rows: Expr = slot.columns if is_narrowed else rows
        self._parts = self.sharers if slot.partitioned and is_multiple(self._rows, 8 * self.sharers) else 1  # of atoms
        self._part_rows = self._box_rows = self._rows // self._parts
        self._box_starts, self._heights = [0], range(0)
        if not is_narrowed:
            most_rows = 8 if slot.page_dense else tma.MAX_BOX_ROWS
            self._box_rows = max(count for count in range(8, most_rows + 1, 8) if self._part_rows % count == 0)
            self._box_starts = list(range(0, self._part_rows, self._box_rows))
            if column_major and self._box_starts == [0]:  # for a load of fewer columns: each has its own tensor map
                step = -(-rows // (_HEIGHTS * 8 * self._parts)) * 8 * self._parts
                self._heights = range(step, rows, step)
        if pool:  # several chunks along K lie a whole tile's height apart
            is_one_chunk = self.tile.storage_shape[1] == self.tile.chunk_elements
            used_bytes = self.size_bytes // rows * (self._rows if is_one_chunk else rows)
            self.buffer, self._first_unit = pool.add(name, self.tile, used_bytes)
        else:
            self.buffer = IRBuilder.name(name, T.alloc_shared((stages, *shape), slot.dtype))
            T.annotate_layout({self.buffer: tile_layout(self.buffer, self.tile, column_major)})
            self._start = kept_address(self.buffer)

    def stage(self, index: Expr) -> StageTile | PackedTile:
        if self._pool:
            return PackedTile(self.buffer[self._pool.unit(index, self._first_unit), :, :], self.tile)
        return StageTile(self.buffer, index)

    def _address(self, stage: Expr) -> Expr:
        if self._pool:
            return self._pool.address(stage, self._first_unit)
        return self._start + unsigned(stage * self.size_bytes)

    def load(self, source: Any, stage: Expr, barrier: Expr, ctas: int = 1, columns: Expr | None = None) -> None:
        """From one thread: fill a stage's tile, and have `barrier` wait for its bytes: a pair's, in its first block."""
        mask = multicast_mask(self.sharing_axes)
        base, corner, rows = self._address(stage), self._corner(source), self.tile.storage_shape[0]
        if columns is not None and self._heights and ctas == 1:
            step = self._heights.step
            rows_read = T.min(rows, T.ceildiv(T.max(1, columns), step) * step)
            boxes = self._own_boxes(corner, None, rows_read, stage)
        else:
            rows_left = self._rows_left(corner) if ctas == 1 else None  # a pair's first block counts bytes for both
            rows_read = self._rows if rows_left is None else T.max(0, T.min(self._rows, rows_left))
            boxes = self._own_boxes(corner, rows_left, None, stage)
        barrier = _expect(barrier, rows_read * (self.size_bytes // rows), ctas)
        for offset_bytes, box in boxes:
            copy = _tma_load(len(box) - 1, self.sharers > 1, ctas)
            copy.emit(base + unsigned(offset_bytes), barrier, tma.l2_policy(self.slot.evict), *box, *mask)

    def prefetch(self, source: Any) -> None:
        """From one thread: bring into L2 what `load` would read."""
        corner = self._corner(source)
        for _, box in self._own_boxes(corner, self._rows_left(corner)):
            ptx.tma_prefetch(len(box) - 1).emit(*box)

    def _corner(self, source: Any) -> Corner:
        tile = self.tile
        corner = Corner.of(source, (tile.mn, tile.k), "the source of a load")
        if corner.dtype != tile.dtype or is_column_major(corner.tensor) != (tile.major == "MN"):
            raise ValueError(
                f"`{corner.tensor.name}` ({corner.dtype}) and the tile `{self.buffer.name}` ({tile.dtype}) differ in "
                f"type or storage order, and TMA converts neither; use Slot({self.slot.shape}, {corner.tensor.name})"
            )
        return corner

    def _rows_left(self, corner: Corner) -> Expr | None:
        """How many stored rows the tensor has from `corner` on; None if all the tile's rows are to be written."""
        start, extent = corner.indices[self._row_axis], corner.tensor.shape[self._row_axis]
        is_on_grid = is_multiple(start, self._box_rows) or is_multiple(start, self._rows)
        return extent - start if is_on_grid and not self.slot.zero_fill else None

    def _own_boxes(
        self, corner: Corner, rows_left: Expr | None, height: Expr | None = None, stage: Expr = 0
    ) -> Iterator[tuple[Expr, list[Expr]]]:
        """The (offset in the tile, TMA operands) of each box that this block reads, each under its own condition."""
        tile, box_rows = self.tile, self._box_rows
        row_elements = tile.storage_shape[1]
        place = sum(cluster_position(axis) for axis in self.sharing_axes)
        part_rows = self._part_rows if height is None else height // self._parts
        with when(self._parts == self.sharers or place == stage % self.sharers):
            for row in self._box_starts:
                row += place * part_rows if self._parts > 1 else 0
                with when(rows_left is None or row < rows_left):
                    for chunk in range(0, row_elements, tile.chunk_elements):
                        at = (row, chunk) if tile.major == "K" else (chunk, row)
                        box = tma.box_operands(corner.moved(*at), tile, box_rows)
                        if rows_left is not None:  # the tensor's last rows get a tensor map of their own
                            last_rows = T.max(1, T.truncmod(corner.tensor.shape[self._row_axis], box_rows))
                            last_map = tma.box_operands(corner, tile, last_rows)[0]
                            box[0] = T.Select(row + box_rows <= rows_left, box[0], last_map)
                        for each in () if height is None else self._heights:
                            box[0] = T.Select(
                                height == each, tma.box_operands(corner, tile, each // self._parts)[0], box[0]
                            )
                        yield tile.offset_bytes(*at), box
