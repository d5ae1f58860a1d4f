"""The memory-bound kernels around a matmul: one prepares an operand, and the others finish partial sums."""

import math
from typing import Any

import tilelang.language as T

from tl_mma.kernels.epilogue import Epilogue
from tl_mma.kernels.launch_order import overlap_launches
from tl_mma.kernels.signature import Place, TensorType, declare
from tl_mma.language import current_target
from tl_mma.language.prefetch import PREFETCH_LINE
from tl_mma.layouts.shifted import fragment_k
from tl_mma.runtime import jit

ROW_BYTES = 128  # repacked rows are padded to this, which is what one TMA request reads
PART_COLUMNS = 4  # the rows of partial sums are padded to 16 bytes
SUMS_IN_FLIGHT = 32  # that one thread loads at once
_THREADS = 256
_CHUNK_WORDS = ROW_BYTES // 4
# Bits of an f32. The parts of anything above the largest split would round up to an infinity.
_SIGN_BIT, _TF32_MASK, _SMALLEST_TF32, _LARGEST_SPLIT = 0x80000000, 0xFFFFE000, 0x2000, 0x7F7FFFFC


def _place(index: Any, counts: dict[str, Any]) -> Place:
    """The `index`th point of a grid, counting along its last axis first."""
    place = {}
    for axis in reversed(list(counts)[1:]):
        place[axis], index = T.truncmod(index, counts[axis]), T.truncdiv(index, counts[axis])
    return {axis: _held(value) for axis, value in (place | {next(iter(counts)): index}).items()}


def _held(value: Any) -> Any:
    """Copied into each address instead, a division would be widened to 64 bits."""
    return T.alloc_var("int32", init=value)[0]


def below_tf32(x: Any) -> Any:
    """What tensor cores drop from an f32, rounded so that they keep all of it.

    It has the sign of what they keep, and is zero only if that is. All four products of the parts of an infinity and
    of a number are then the same infinity, where one with a zero would be NaN.
    """
    bits = T.reinterpret(x, "uint32")
    size = T.min(bits & T.uint32(_SIGN_BIT - 1), T.uint32(_LARGEST_SPLIT))
    high = size & T.uint32(_TF32_MASK)
    low = T.reinterpret(T.reinterpret(size, "float32") - T.reinterpret(high, "float32"), "uint32")
    rounded = (low + T.uint32(_SMALLEST_TF32 // 2)) & T.uint32(_TF32_MASK)
    return T.reinterpret(T.max(rounded, T.min(high, T.uint32(_SMALLEST_TF32))) | bits & T.uint32(_SIGN_BIT), "float32")


def _declare_copy(source_type: TensorType, rows: int, chunks: int) -> tuple[Any, Any, dict[str, Any]]:
    """A repack's source, its (..., row, chunk, element) result, and the number of blocks along each axis."""
    sizes, tensors = declare({"source": source_type})
    counts, row_chunks = {axis: sizes[axis] for axis in source_type.axes[:-2]}, T.dynamic("chunks")
    shape = [*counts.values(), sizes["row"], row_chunks, ROW_BYTES * 8 // T.dtype(source_type.dtype).bits]
    counts.update(row=T.ceildiv(sizes["row"], rows), chunk=T.ceildiv(row_chunks, chunks))
    return tensors["source"].buffer, T.arg("packed", T.Tensor(shape, source_type.dtype)), counts


@jit(pass_configs={"tl.disable_safe_memory_legalize": True})  # its guards would be most of the instructions
def repack(source_type: TensorType, low_part: bool, in_fragment_order: bool, rows: int) -> Any:
    """Copy (..., row, column) with any strides into contiguous rows that are padded with zeros to `ROW_BYTES`.

    A thread takes one word of each of `rows` rows.
    """
    word, chunks = 32 // T.dtype(source_type.dtype).bits, _THREADS // _CHUNK_WORDS
    stored_column = fragment_k if in_fragment_order else lambda column: column

    @T.prim_func
    def repack() -> None:
        source, packed, counts = _declare_copy(source_type, rows, chunks)
        with T.Kernel(math.prod(counts.values()), threads=_THREADS) as block:
            place, lane = _place(block, counts), T.get_thread_binding() % _CHUNK_WORDS
            outer, row = [place[axis] for axis in source_type.axes[:-2]], place["row"] * rows
            chunk, last_row = place["chunk"] * chunks + T.get_thread_binding() // _CHUNK_WORDS, source.shape[-2] - 1
            column, values = (chunk * _CHUNK_WORDS + lane) * word, T.alloc_local((rows, word), source_type.dtype)
            T.clear(values)
            if current_target().has_clusters:  # noqa: SIM102
                if lane < rows and column < source.shape[-1]:
                    PREFETCH_LINE.emit(T.address_of(source[(*outer, T.min(row + lane, last_row), column)]))
            overlap_launches(hand_on_first=True)
            for j in T.unroll(word):  # by elements, since the rows start anywhere
                if column + j < source.shape[-1]:
                    for i in T.unroll(rows):
                        values[i, j] = source[(*outer, T.min(row + i, last_row), column + j)]
            for i in T.unroll(rows):
                if row + i <= last_row and chunk < packed.shape[-2]:
                    for j in T.vectorized(word):
                        at = (*outer, row + i, chunk, stored_column(lane * word) + j)
                        packed[at] = below_tf32(values[i, j]) if low_part else values[i, j]

    return repack


@jit
def repack_columns(source_type: TensorType, low_part: bool, in_fragment_order: bool) -> Any:
    """As `repack`, for a source whose columns are contiguous."""
    rows = 128

    @T.prim_func
    def repack() -> None:
        source, packed, counts = _declare_copy(source_type, rows, 1)
        with T.Kernel(math.prod(counts.values()), threads=_THREADS) as block:
            place, columns = _place(block, counts), int(packed.shape[-1])
            outer, row = [place[axis] for axis in source_type.axes[:-2]], place["row"] * rows
            tile = T.alloc_shared((rows, columns + 4), source_type.dtype)
            overlap_launches(hand_on_first=True)
            for j, i in T.Parallel(columns, rows, coalesced_width=1):
                value = source[(*outer, row + i, place["chunk"] * columns + j)]
                tile[i, fragment_k(j) if in_fragment_order else j] = below_tf32(value) if low_part else value
            for i, j in T.Parallel(rows, columns):
                packed[(*outer, row + i, place["chunk"], j)] = tile[i, j]

    return repack


@jit(pass_configs={"tl.disable_safe_memory_legalize": True}, lean=True)  # it clamps its own indices
def add_partitions(out_type: TensorType, input_types: tuple[TensorType, ...], epilogue: Epilogue, width: int) -> Any:
    """out = epilogue(the sum of the parts, in order). Its arguments are the output, the inputs, then the parts.

    Those are (part, the output's axes with N in runs of `width`, the run). Each thread takes one run.
    """
    types = {"out": out_type} | {f"input_{i}": each for i, each in enumerate(input_types)}
    at_once = SUMS_IN_FLIGHT // width

    @T.prim_func
    def add_partitions() -> None:
        sizes, tensors = declare(types)
        count, runs = T.dynamic("count, runs")
        parts = T.arg("parts", T.Tensor((count, runs, width), T.float32))
        row_runs = T.ceildiv(sizes["n"], PART_COLUMNS) * (PART_COLUMNS // width)
        with T.Kernel(T.ceildiv(runs, 128), threads=128) as block:
            run = _held(T.min(block * 128 + T.get_thread_binding(), runs - 1))
            place = _place(run, {axis: sizes[axis] for axis in out_type.axes} | {"n": row_runs})
            loaded, totals = T.alloc_local((at_once, width), T.float32), T.alloc_local((width,), T.float32)
            T.clear(totals)
            overlap_launches(hand_on_first=True)
            for batch in T.serial(T.ceildiv(count, at_once)):
                T.clear(loaded)
                for i in T.unroll(at_once):  # all the loads first: their latency is nearly all of the time
                    if batch * at_once + i < count:
                        for j in T.vectorized(width):
                            loaded[i, j] = parts[batch * at_once + i, run, j]
                for i in T.unroll(at_once):
                    for j in T.unroll(width):
                        totals[j] += loaded[i, j]
            for j in T.unroll(width):
                at = place | {"n": place["n"] * width + j}
                if block * 128 + T.get_thread_binding() < runs and at["n"] < sizes["n"]:
                    inputs = [tensors[name].at(at).astype("float32") for name in list(types)[1:]]
                    tensors["out"].buffer[tuple(at[axis] for axis in out_type.axes)] = epilogue([totals[j]], inputs)

    return add_partitions


@jit(pass_configs={"tl.disable_safe_memory_legalize": True})  # it clamps its own indices
def interleave_phases(types: tuple[TensorType, ...], epilogue: Epilogue) -> Any:
    """Finish a product whose column n was summed in phase n % phases, from K index `first + phase * step` on.

    Its arguments are the phases' sums, A, B, the output, the epilogue's inputs, `first` and `step`.
    """
    names = ["sums", "a", "b", "out", *(f"input_{index}" for index in range(len(types) - 4))]
    rows = 4  # for each thread, which reads its weights once

    @T.prim_func
    def interleave_phases() -> None:
        sizes, tensors = declare(dict(zip(names, types, strict=True)))
        first, step = T.arg("first", T.int32()), T.arg("step", T.int32())
        with T.Kernel(T.ceildiv(sizes["n"], 128), T.ceildiv(sizes["m"], rows), threads=128) as (x, y):
            n = _held(T.min(x * 128 + T.get_thread_binding(), sizes["n"] - 1))
            phase, column = _held(T.truncmod(n, sizes["phase"])), _held(T.truncdiv(n, sizes["phase"]))
            places = [{"m": T.min(y * rows + row, sizes["m"] - 1), "n": n} for row in range(rows)]
            skipped = first + (sizes["phase"] - 1) * step
            totals = T.alloc_local((rows,), T.float32)
            overlap_launches()
            for row, place in enumerate(places):
                totals[row] = tensors["sums"].at(place | {"phase": phase, "column": column})
            for index in T.serial(skipped):
                k = _held(index + T.Select(index < first + phase * step, 0, sizes["k"] - skipped))
                weight = tensors["b"].at({"k": k, "n": n}).astype("float32")
                for row, place in enumerate(places):
                    totals[row] += tensors["a"].at(place | {"k": k}).astype("float32") * weight
            for row, place in enumerate(places):
                if y * rows + row < sizes["m"] and x * 128 + T.get_thread_binding() < sizes["n"]:
                    inputs = [tensors[name].at(place).astype("float32") for name in names[4:]]
                    tensors["out"].buffer[place["m"], n] = epilogue([totals[row]], inputs)

    return interleave_phases
