"""Accumulators and computed operands, and waiting for the multiplies that use them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self

import tilelang.language as T
from tilelang import tvm
from tilelang.language import copy_op
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as build

from tl_mma.language.target import current_target
from tl_mma.language.tensor_memory import TmemView, has_tensor_memory, wait_for_multiplies
from tl_mma.language.tensors import as_region, matrix_extents
from tl_mma.language.trace import Trace, active_threads, current_trace
from tl_mma.layouts import DType, as_dtype, tmem_atom
from tl_mma.layouts.checks import as_int, listed
from tl_mma.lowering import ptx, wgmma
from tl_mma.lowering.buffers import pointer
from tl_mma.lowering.emitter import Expr
from tl_mma.schedules.tiling import as_extents

_ACCUMULATOR_TYPES = ("f32", "s32", "f16", "f64")


class _NamesTheFix(type):
    def __repr__(cls) -> str:  # TileLang refuses an unknown argument by printing its type
        return f"<tl_mma.{cls.__name__}, which is opaque: use {cls._USES}>"  # type: ignore[attr-defined]


class _Slicer:
    def __init__(self, cut: Callable[[Any], Any]) -> None:
        self._cut = cut

    def __getitem__(self, key: Any) -> Any:
        return self._cut(key)


class _Opaque(metaclass=_NamesTheFix):
    """A matrix in registers or, with a `view`, in tensor memory. There a fragment holds a copy on its way in or out."""

    _USES = ""

    def __init__(self, shape: tuple[int, int], dtype: DType, view: TmemView | None) -> None:
        self.shape, self.dtype, self._view = shape, dtype, view
        self._fragments: dict[Any, Any] = {}
        self._cut_from: tuple[_Opaque, Expr, Expr] | None = None

    @property
    def slice(self) -> Any:
        """`x.slice[rows, columns]` is a part of it, which may start at a run-time value."""
        return _Slicer(self._slice)

    def _slice(self, key: Any) -> Self:
        if not isinstance(key, tuple) or len(key) != 2 or not all(isinstance(axis, slice) for axis in key):
            raise ValueError(f"the slice is {key!r}, but must be two ranges, as in .slice[:, 64:128]")
        (row, rows), (column, columns) = map(_range, key, self.shape)
        part = type(self)((rows, columns), self.dtype, self._view and self._view.part(row, column, (rows, columns)))
        part._cut_from = self, row, column
        return part

    def _fragment(self, blocks: bool = False) -> Any:
        key = self._view and (active_threads(current_trace("read")), blocks)
        if key not in self._fragments:
            fragment = T.alloc_fragment(self.shape, self.dtype.tilelang)
            self._fragments[key] = IRBuilder.name(type(self).__name__.lower(), fragment)
        return self._fragments[key]

    def _registers(self) -> Any:
        """Its storage, where that is registers."""
        if self._cut_from is None:
            return self._fragment()
        whole, *start = self._cut_from
        outer = as_region(whole._registers(), "a slice")
        axes = zip(outer.region, start, self.shape, strict=True)
        ranges = [tvm.ir.Range.from_min_extent(axis.min + offset, extent) for axis, offset, extent in axes]
        return tvm.tirx.BufferRegion(outer.buffer, ranges)

    def write(self, fragment: Any, pending: int = 0) -> None:
        """Wait for the multiplies that use it, and set it, with a cast if need be. `pending` is as in `read`."""
        trace, what = current_trace("write"), f"the {type(self).__name__.lower()}"
        region = as_region(fragment, f"the value written to {what}")
        if (shape := matrix_extents(region, "the value")) != self.shape:
            raise ValueError(f"the value is {shape}, but {what} is {self.shape}; they must be equal")
        own = [key for key, each in self._fragments.items() if each.same_as(region.buffer)]
        if self._view:
            blocks = bool(own) and own[0][1]
            if not region.buffer.same_as(self._fragment(blocks)):
                build.evaluate(T.copy(region, self._fragment(blocks)))
            self._view.move("store", self._fragment(blocks), blocks)
            _note_wait(trace, pending)
        elif not own:
            wait(self, pending=pending)
            build.evaluate(T.copy(region, self._registers()))

    def _refuse(self, *_: Any) -> NoReturn:
        kind = type(self).__name__.lower()
        raise TypeError(f"an {kind} is opaque, since on some targets it is not in registers; use {self._USES}")

    __getitem__ = __setitem__ = __iter__ = __tvm_ffi_object__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        return f"<{self.shape[0]}x{self.shape[1]} {self.dtype} {type(self).__name__.lower()}; use {self._USES}>"


def _copy_extent(value: Any, stock: Callable[[Any], Any] = copy_op.get_extent) -> Any:
    """T.copy's first question about an argument. Of one that it does not know, it says only that it has no extents."""
    return value._refuse() if isinstance(value, _Opaque) else stock(value)


copy_op.get_extent = _copy_extent


def _range(axis: slice, limit: int) -> tuple[Expr, int]:
    """The start and the extent of one axis of a slice."""
    start, stop = 0 if axis.start is None else axis.start, limit if axis.stop is None else axis.stop
    extent = as_int(tvm.arith.Analyzer().simplify(tvm.tirx.const(0) + stop - start), "the extent of a slice")
    known = int(start) if isinstance(start, int | tvm.tirx.IntImm) else 0
    if axis.step is not None or not 0 <= known <= limit - extent:
        raise ValueError(f"the slice is {start}:{stop} of an axis of {limit}; keep it inside, with no step")
    return start, extent


class Operand(_Opaque):
    """An A that the kernel computes, wherever the target's multiplies read it from."""

    _USES = "operand.write(fragment) to set it, and pass it to tl_mma.mma as A"


class Accumulator(_Opaque):
    """The C of a multiply, wherever the target keeps it. Only `mma` and these methods may touch it."""

    _USES = "acc.read() for a fragment with its value, and acc.write(fragment) or acc.clear() to set it"

    def read(self, pending: int = 0, *, blocks: bool = False) -> Any:
        """Wait for the multiplies into it, and return its value as a fragment.

        The last `pending` multiplies of these threads may go on, and must not be into this accumulator. From tensor
        memory a thread gets adjacent elements of one row, which suits reductions along rows. With `blocks` it gets
        what it would hold of a register accumulator, if the layout allows, which suits `store`.
        """
        if not self._view:
            wait(self, pending=pending)
            return self._fragment()
        trace = current_trace("read")
        tiling = self._view.block_tiling(trace) if blocks else None
        fragment = self._fragment(blocks=tiling is not None)
        if tiling:
            trace.tilings[fragment] = tiling
        self._view.move("load", fragment, blocks=tiling is not None)
        _note_wait(trace, pending)
        return fragment

    def slices(self, columns: int = 64) -> Iterator[tuple[int, Any]]:
        """Yield the (first column, fragment) of parts that cover it, so that few registers are needed to write it out.

        A part of tensor memory has about `columns` columns. An accumulator in registers is one part.
        """
        width, view = self.shape[1], self._view
        if place := view and current_trace("slices").memory.place(view.tile):
            is_folded = place.fragment.atom.columns < place.atom_columns
            width = place.atom_columns if is_folded else min(width, as_int(columns, "columns"))
        for first in range(0, self.shape[1], width):
            part = self if width == self.shape[1] else self.slice[:, first : min(first + width, self.shape[1])]
            yield first, part.read(blocks=True)

    def clear(self) -> None:
        """Set it to zero."""
        if self._view:
            self._view.move("clear", self._fragment())
            _note_wait(current_trace("clear"), 0)
        else:
            build.evaluate(T.clear(self.read()))

    def _registers(self) -> Any:
        if self._cut_from:
            raise ValueError(
                "only an accumulator in tensor memory can be sliced, and this one is in registers; allocate one for "
                "each part"
            )
        return self._fragment()


def accumulator_type(dtype: Any) -> DType:
    dtype = as_dtype(dtype)
    if dtype.name not in _ACCUMULATOR_TYPES:
        raise ValueError(
            f"the accumulator's type is {dtype}, but tensor cores accumulate in {listed(_ACCUMULATOR_TYPES)}; use "
            f"{'s32' if dtype.is_integer else 'f32'}, and cast when you copy it out"
        )
    return dtype


def alloc_accumulator(shape: Sequence[int], dtype: Any = "f32", *, layout: str | None = None) -> Accumulator:
    """An accumulator that starts at zero, in registers or TMEM as the target requires.

    In TMEM its layout follows from its multiplies. `layout`, a letter from "A" to "G", insists on one.
    """
    current_trace("alloc_accumulator")
    chip, dtype, extents = current_target(), accumulator_type(dtype), as_extents(shape, "MN", "the accumulator's shape")
    if has_tensor_memory():
        letter = None if layout is None else tmem_atom(layout, n=8).letter
        accumulator = Accumulator(extents, dtype, TmemView.allocate(extents, dtype, is_operand=False, letter=letter))
        accumulator.clear()
    elif layout is None:
        accumulator = Accumulator(extents, dtype, None)
        build.evaluate(T.clear(accumulator._fragment()))
    else:
        raise ValueError(f"layout={layout!r} is one of tensor memory, which {chip} lacks; leave it out")
    return accumulator


def alloc_operand(shape: Sequence[int], dtype: Any) -> Operand:
    """An (M, K) operand for `mma` to take as A: in TMEM where the target multiplies from there, or in registers."""
    current_trace("alloc_operand")
    current_target()
    extents, dtype = as_extents(shape, "MK", "the operand's shape"), as_dtype(dtype)
    return Operand(extents, dtype, TmemView.allocate(extents, dtype, is_operand=True) if has_tensor_memory() else None)


def view_of(value: Any) -> TmemView | None:
    return value._view if isinstance(value, _Opaque) else None


def region_of(value: Any, what: str) -> Any:
    """The region that stands for an A or a C, wherever it is."""
    view = view_of(value)
    return view.region if view else as_region(storage_of(value), what)


def storage_of(value: Any) -> Any:
    """What a multiply in registers uses for this A or C."""
    return value._registers() if isinstance(value, _Opaque) else value


def wait(*fragments: Any, pending: int = 0) -> None:
    """Wait until all but the last `pending` multiplies have finished, so that `fragments` may be used."""
    trace = current_trace("wait")
    pending = as_int(pending, "pending", minimum=0)
    if has_tensor_memory():  # a commit follows all of a thread's multiplies, so none stay pending
        wait_for_multiplies(trace)
    else:
        # A second wait is redundant, and in one basic block it makes ptxas serialise every wgmma of the kernel.
        here = IRBuilder.current().frames[-1]
        if trace.idle_in is None or not trace.idle_in.same_as(here):
            wgmma.wait(pending).emit()
            trace.idle_in = None if pending else here
        for fragment in fragments:
            buffer = as_region(storage_of(fragment), "what is waited for").buffer
            elements = int(buffer.shape[-2] * buffer.shape[-1]) // len(active_threads(trace))
            if elements * buffer.dtype.bits >= 32:
                ptx.pin(as_dtype(buffer.dtype), elements).emit(pointer(buffer, (0, 0), elements, "rw"))
    _note_wait(trace, pending)


def _note_wait(trace: Trace, pending: int) -> None:
    for buffer in dict.fromkeys(trace.unfinished_operands):
        ptx.OPERAND_DONE.emit(buffer.access_ptr("r"))
    if not as_int(pending, "pending", minimum=0):
        trace.unfinished_operands.clear()
    for watcher in trace.watchers:
        watcher.on_wait(pending)
