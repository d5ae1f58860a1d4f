"""The memory-bound kernels around a matmul: one prepares an operand, and the others finish partial sums."""

import math
from typing import Any

import tilelang.language as T

from tl_mma.kernels.epilogue import Epilogue
from tl_mma.kernels.launch_order import overlap_launches
from tl_mma.kernels.signature import Place, TensorType, declare
from tl_mma.layouts.shifted import fragment_k
from tl_mma.runtime import jit

ROW_BYTES = 128  # repacked rows are padded to this, which is what one TMA request reads
PART_COLUMNS = 4  # the rows of partial sums are padded to 16 bytes
SUMS_IN_FLIGHT = 32  # that one thread loads at once
_THREADS = 256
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


def _below_tf32(x: Any) -> Any:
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


@jit
def repack(source_type: TensorType, low_part: bool, in_fragment_order: bool) -> Any:
    """Copy (..., row, column) with any strides into contiguous rows that are padded with zeros to `ROW_BYTES`."""
    leading = source_type.axes[:-2]
    chunk = ROW_BYTES * 8 // T.dtype(source_type.dtype).bits
    transposing = source_type.unit_axis == "row"
    rows, columns = (128, chunk) if transposing else (8, 8 * chunk)

    @T.prim_func
    def repack() -> None:
        sizes, tensors = declare({"source": source_type})
        chunks = T.dynamic("chunks")
        shape = [*(sizes[axis] for axis in leading), sizes["row"], chunks, chunk]
        packed = T.arg("packed", T.Tensor(shape, source_type.dtype))
        counts = {axis: sizes[axis] for axis in leading}
        counts.update(row=T.ceildiv(sizes["row"], rows), column=T.ceildiv(chunks * chunk, columns))
        with T.Kernel(math.prod(counts.values()), threads=_THREADS) as block:
            place = _place(block, counts)
            outer = [place[axis] for axis in leading]
            row, column = place["row"] * rows, place["column"] * columns
            tile = T.alloc_shared((rows, columns + 4 * transposing), source_type.dtype)
            overlap_launches(hand_on_first=True)
            # Threads read along the source's contiguous axis, one element each, since its rows start anywhere.
            for i, j in T.Parallel(*(columns, rows) if transposing else (rows, columns), coalesced_width=1):
                r, c = (j, i) if transposing else (i, j)
                value = tensors["source"].buffer[(*outer, row + r, column + c)]
                tile[r, fragment_k(c) if in_fragment_order else c] = _below_tf32(value) if low_part else value
            for i, j in T.Parallel(rows, columns):
                packed[(*outer, row + i, place["column"] * (columns // chunk) + j // chunk, j % chunk)] = tile[i, j]

    return repack


@jit(pass_configs={"tl.disable_safe_memory_legalize": True})  # it clamps its own indices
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
