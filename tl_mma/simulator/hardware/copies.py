"""Asynchronous copies: cp.async, bulk copies, and TMA through tensor maps."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, wraps

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..faults import KernelFault
from . import mbarriers
from .memory import (
    OFFSET_MASK,
    RANK_SHIFT,
    GlobalBuffer,
    check_alignment,
    check_bounds,
    own_offset,
    resolve,
    shared_address,
)
from .ordering import Plane, Unit
from .registers import Registers
from .threads import Group, Pointer, operation, restrict
from .values import Array, Bits, DType, Value, numpy_type, tainted

CHUNK_BYTES = 16  # what swizzles move, and what bulk copies are made of
# CUtensorMapDataType, in order.
_ELEMENT_TYPES = (
    *("uint8", "uint16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64", "bfloat16", "float32", "float32"),
)
_TFLOAT32 = 11


@dataclass(frozen=True)
class Swizzle:
    """Rows of `row_bytes` whose atoms are permuted by the address bits from 7 up."""

    row_bytes: int
    atom_bytes: int = CHUNK_BYTES

    def __call__(self, addresses: Array, base_offset: int = 0) -> Array:
        return addresses ^ ((addresses >> 7) - base_offset) % (self.row_bytes // self.atom_bytes) * self.atom_bytes


NO_SWIZZLE = Swizzle(CHUNK_BYTES)
_MAP_SWIZZLES = (NO_SWIZZLE, Swizzle(32), Swizzle(64), Swizzle(128), Swizzle(128, 32))  # CUtensorMapSwizzle


@dataclass(frozen=True)
class TensorMap:
    """Axes are innermost first, as the driver takes them."""

    origin: Pointer
    dtype: DType
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: Swizzle
    rounds_to_tf32: bool

    @staticmethod
    def encode(type_code: int, rank: int, origin: Pointer, *fields: int) -> TensorMap:
        """Takes and checks the arguments of cuTensorMapEncodeTiled."""
        shape, strides, box, steps = (fields[i * rank : (i + 1) * rank] for i in range(4))
        interleave, swizzle_code, _, nan_fill = fields[4 * rank :]
        what = f"the tensor map of {origin.buffer}"
        if type_code >= len(_ELEMENT_TYPES) or swizzle_code >= len(_MAP_SWIZZLES):
            raise KernelFault("not modelled", f"data type {type_code} with swizzle mode {swizzle_code} in {what}")
        if interleave or nan_fill or set(steps) != {1}:
            raise KernelFault("not modelled", f"interleaving, NaN fill or element strides in {what}")
        dtype, swizzle = numpy_type(_ELEMENT_TYPES[type_code]), _MAP_SWIZZLES[swizzle_code]
        row_bytes, address = box[0] * dtype.itemsize, origin.buffer.base + origin.offset
        rules = {
            f"rank {rank} must be 1 to 5": 1 <= rank <= 5,
            f"its address must be a multiple of 16, and is {address % 16} past one": address % 16 == 0,
            f"sizes {shape} must be 1 to 2^32": all(1 <= size <= 1 << 32 for size in shape),
            f"strides {strides[1:]} must be multiples of 16 bytes, below 2^40": all(
                0 <= stride < 1 << 40 and stride % 16 == 0 for stride in strides[1:]
            ),
            f"box {box} must have sides of 1 to 256": all(1 <= side <= 256 for side in box),
            f"the box's rows of {row_bytes} bytes must be a multiple of 16": row_bytes % 16 == 0,
            f"the box's rows of {row_bytes} bytes must fit the {swizzle.row_bytes}-byte swizzle": (
                swizzle == NO_SWIZZLE or row_bytes <= swizzle.row_bytes
            ),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise KernelFault("bad launch", f"the driver would refuse {what}: {'; '.join(broken)}")
        if row_bytes < swizzle.row_bytes:
            raise KernelFault("not modelled", f"box rows of {row_bytes} bytes, narrower than the swizzle, in {what}")
        return TensorMap(origin, dtype, shape, (dtype.itemsize, *strides[1:]), box, swizzle, type_code == _TFLOAT32)

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.dtype.itemsize

    @property
    def box_array_shape(self) -> tuple[int, ...]:
        return (*self.box[:0:-1], self.box[0] * self.dtype.itemsize)

    def window(self, corner: list[int], stores: bool) -> tuple[tuple[slice, ...], Array, Array | None] | None:
        """The part of a box that is inside the tensor: where it is in the box, and views of its bytes and taint."""
        if len(corner) != len(self.shape):
            raise KernelFault("illegal instruction", f"{len(corner)} coordinates for a map of rank {len(self.shape)}")
        buffer, itemsize = self.origin.buffer, self.dtype.itemsize
        corner = [(start + (1 << 31)) % (1 << 32) - (1 << 31) for start in corner]
        check_alignment(f"the start of a TMA box in {buffer}", corner[0] * itemsize, CHUNK_BYTES)
        lows = [max(start, 0) for start in corner]
        # An H100 clips a store's rows only to whole chunks.
        row = -(-self.shape[0] * itemsize // CHUNK_BYTES) * CHUNK_BYTES // itemsize if stores else self.shape[0]
        shape = (row, *self.shape[1:])
        sizes = [min(c + side, size) - low for c, side, size, low in zip(corner, self.box, shape, lows, strict=True)]
        if min(sizes) <= 0:
            return None
        first = self.origin.offset + sum(low * stride for low, stride in zip(lows, self.strides_bytes, strict=True))
        reach = sum((size - 1) * stride for size, stride in zip(sizes, self.strides_bytes, strict=True)) + itemsize
        check_bounds(buffer, first, reach, buffer.size)
        skips = [low - start for low, start in zip(lows, corner, strict=True)]
        sizes[0], skips[0] = sizes[0] * itemsize, skips[0] * itemsize

        def view(memory: Array) -> Array:
            return as_strided(memory[buffer.lead + first :], sizes[::-1], (*self.strides_bytes[:0:-1], 1))

        inside = tuple(slice(skip, skip + size) for skip, size in zip(skips[::-1], sizes[::-1], strict=True))
        return inside, view(buffer.data), None if buffer.taint is None else view(buffer.taint)


@lru_cache(maxsize=512)
def _chunks(offset: int, size: int, swizzle: Swizzle) -> Array:
    return swizzle(np.arange(offset, offset + size, CHUNK_BYTES))


def _as_chunks(bits: Bits) -> Bits:
    return bits.apply(lambda array: array.reshape(-1, CHUNK_BYTES))


def _deliver(group: Group, name: str, bits: Bits, swizzle: Swizzle, where: list[int], paired: bool = False) -> None:
    """Writes a copy's bytes into one block or, with a mask, several, and counts them on each one's barrier."""
    address, barrier_address, mask = where
    size = bits.data.size
    for rank in [address >> RANK_SHIFT] if mask < 0 else group.block.ranks(mask & 0xFFFF):
        # With cta_group::2, the barrier's address says which block of each receiving pair counts the bytes.
        counter = rank & ~1 | barrier_address >> RANK_SHIFT & 1 if paired else rank
        if mask < 0 and counter != barrier_address >> RANK_SHIFT:
            raise KernelFault("illegal instruction", f"the mbarrier of a {name} is not in the block that it writes")
        barrier, access = mbarriers.completion(group, counter << RANK_SHIFT | barrier_address & OFFSET_MASK, name)
        receiver = group.block.peer(rank, access if counter == rank else None)
        receiver.shared.store(access, _chunks(address & OFFSET_MASK, size, swizzle), _as_chunks(bits))
        barrier.update(landed=size)


def _collect(group: Group, name: str, offset: int, size: int, swizzle: Swizzle) -> Bits:
    """Reads shared memory for a copy that belongs to the thread's current bulk group."""
    block, warps = group.block, group.block.warps(group)
    queue = block.clocks.queue(Unit.BULK_STORE, int(warps[0]))
    access = block.issue(group, name, queue.agent, queue.clock)
    return block.shared.load(access, _chunks(offset, size, swizzle), CHUNK_BYTES, block.clocks.through_proxy(warps))


def _write_out(
    group: Group, buffer: GlobalBuffer, bits: Bits, data: Array, taint: Array | None, add: DType | None
) -> None:
    buffer.accept(group, bits.taint)
    if add is None:
        data[...] = bits.data
    else:
        buffer.accept(group, taint)
        data[...] = (data.copy().view(add) + bits.data.copy().view(add)).view(np.uint8)
    if taint is not None:
        taint[...] = 0


def _round_to_tf32(words: Array) -> None:
    """To nearest, ties to even."""
    rounded = (words + 0xFFF + (words >> 13 & 1)) & 0xFFFFE000
    words[...] = np.where(np.isfinite(words.view(np.float32)), rounded, words)


def _with_one_map(copy: Callable[..., None]) -> Callable[..., None]:
    """Threads that run together may have chosen different tensor maps."""

    @wraps(copy)
    def for_each_map(group: Group, maps: Value, *operands: Value) -> None:
        if isinstance(maps, TensorMap):
            return copy(group, maps, *operands)
        if not all(isinstance(each, TensorMap) for each in np.ravel(maps)):
            raise KernelFault("illegal instruction", "the tensor map operand of a TMA copy is not a tensor map")
        for tensor_map, own in zip(maps, np.eye(len(maps), dtype=bool), strict=True):
            copy(group.subset(own), tensor_map, *(restrict(operand, own) for operand in operands))

    return for_each_map


@operation(needs="TMA", cost_steps=4)
@_with_one_map
def tensor_load(
    group: Group, tensor_map: TensorMap, place: Value, barrier: Value, mask: Value, paired: bool, *corner: Value
) -> None:
    """A mask of -1 stands for no multicast."""
    addresses = shared_address(group, place, tensor_map.box_bytes), shared_address(group, barrier, 8)
    for thread, operands in group.each_thread(*addresses, mask, *corner):
        check_alignment("the shared address of a TMA load", operands[0], 128)
        box = Bits(np.zeros(tensor_map.box_array_shape, np.uint8))
        if window := tensor_map.window(operands[3:], stores=False):
            inside, box.data[window[0]], taint = window
            if taint is not None and taint.any():
                box = Bits(box.data, np.zeros_like(box.data))
                box.taint[inside] = taint  # type: ignore[index]
        if tensor_map.rounds_to_tf32:
            _round_to_tf32(box.data.view(np.uint32))
        _deliver(thread, "TMA load", box, tensor_map.swizzle, operands[:3], paired)


@operation(needs="TMA", cost_steps=4)
@_with_one_map
def tensor_store(group: Group, tensor_map: TensorMap, place: Value, adds: bool, *corner: Value) -> None:
    for thread, (offset, *starts) in group.each_thread(own_offset(group, place, tensor_map.box_bytes), *corner):
        check_alignment("the shared address of a TMA store", offset, 128)
        if any(start & 1 << 31 for start in starts):
            raise KernelFault("illegal instruction", f"a TMA store may not start at negative coordinates {starts}")
        box = _collect(thread, "TMA store", offset, tensor_map.box_bytes, tensor_map.swizzle)
        if window := tensor_map.window(starts, stores=True):
            inside, data, taint = window
            box = box.apply(lambda array, inside=inside: array.reshape(tensor_map.box_array_shape)[inside])
            _write_out(thread, tensor_map.origin.buffer, box, data, taint, tensor_map.dtype if adds else None)


def _global_run(buffer: Value, offset: int, size: int, shared: int) -> tuple[Array, Array | None]:
    if not isinstance(buffer, GlobalBuffer):
        raise KernelFault("illegal instruction", f"{buffer} is given where global memory is needed")
    check_alignment(f"the size and both addresses of a bulk copy of {buffer}", buffer.base + offset | size | shared, 16)
    check_bounds(buffer, offset, size, buffer.size)
    run = slice(buffer.lead + offset, buffer.lead + offset + size)
    return buffer.data[run], None if buffer.taint is None else buffer.taint[run]


@operation(needs="TMA", cost_steps=4)
def bulk_load(group: Group, place: Value, source: Value, size: Value, barrier: Value, mask: Value) -> None:
    source = resolve(group, source)
    addresses = shared_address(group, place, int(np.min(size))), shared_address(group, barrier, 8)
    for thread, (*where, offset, count) in group.each_thread(*addresses, mask, source.offset, size):
        data, taint = _global_run(source.buffer, offset, count, where[0])
        _deliver(thread, "bulk load", Bits(data, None if taint is None else tainted(taint)), NO_SWIZZLE, where)


@operation(needs="TMA", cost_steps=4)
def bulk_store(group: Group, target: Value, place: Value, size: Value, add: DType | None) -> None:
    target = resolve(group, target)
    offsets = own_offset(group, place, int(np.min(size)))
    for thread, (offset, target_offset, count) in group.each_thread(offsets, target.offset, size):
        data, taint = _global_run(target.buffer, target_offset, count, offset)
        bits = _collect(thread, "bulk store", offset, count, NO_SWIZZLE).apply(np.ravel)
        _write_out(thread, target.buffer, bits, data, taint, add)


@operation(needs="clusters", cost_steps=4)
def bulk_to_peer(group: Group, place: Value, source: Value, size: Value, barrier: Value) -> None:
    block = group.block
    addresses = shared_address(group, place), shared_address(group, barrier, 8), own_offset(group, source)
    for thread, (address, barrier_address, offset, count) in group.each_thread(*addresses, size):
        check_alignment("the size and both addresses of a bulk copy", address | offset | count, CHUNK_BYTES)
        _, access = mbarriers.completion(thread, barrier_address, "bulk copy")
        fenced = block.clocks.through_proxy(block.warps(thread))
        bits = block.shared.load(access, _chunks(offset, count, NO_SWIZZLE), CHUNK_BYTES, fenced)
        _deliver(thread, "bulk copy", bits, NO_SWIZZLE, [address, barrier_address, -1])


@operation(needs="clusters")
def store_async(group: Group, place: Value, registers: Registers, barrier: Value) -> None:
    """st.async: registers into a peer's shared memory, counted on a barrier there."""
    bits = registers.read(group)
    addresses = np.broadcast_to(shared_address(group, place), group.threads.count)
    for part, mask, (barrier_address, rank) in group.cases(shared_address(group, barrier), addresses >> RANK_SHIFT):
        if rank != barrier_address >> RANK_SHIFT:
            raise KernelFault("illegal instruction", "the mbarrier of st.async is not in the block that it writes")
        data, offsets = (bits, addresses) if mask is None else (restrict(bits, mask), addresses[mask])
        counter, access = mbarriers.completion(part, barrier_address, "st.async")
        group.block.peer(rank, access).shared.store(access, offsets & OFFSET_MASK, data)
        counter.update(landed=data.data.size)


@operation(cost_steps=2)
def copy_async(group: Group, place: Value, source: Value, size: int, source_bytes: Value) -> None:
    """cp.async: each thread copies `source_bytes` and fills the rest of `size` with zeros."""
    if size not in (4, 8, 16):
        raise KernelFault("illegal instruction", f"cp.async copies 4, 8 or 16 bytes, not {size}")
    block = group.block
    data, taint = np.zeros((2, group.threads.count, size), np.uint8)
    for part, mask, (count,) in group.cases(source_bytes):
        if not 0 <= count <= size:
            raise KernelFault("illegal instruction", f"cp.async reads {count} bytes of {size}")
        if count:
            rows = slice(None) if mask is None else mask
            pointer = resolve(part, source if mask is None else restrict(source, mask))
            if count != size:
                check_alignment(pointer.buffer, pointer.buffer.address(part, pointer.offset), size)
            bits = pointer.buffer.load(part, pointer.offset, count)
            data[rows, :count], taint[rows, :count] = bits.data, 0 if bits.taint is None else bits.taint
    # TileLang's AMD version goes through registers, or is waited for by the next barrier.
    access = block.access(group, "cp.async", Unit.THREADS if block.chip.is_amd else Unit.CP_ASYNC)
    block.shared.store(access, own_offset(group, place, size), Bits(data, taint))


@operation()
def commit_group(group: Group, unit: Unit) -> None:
    for warp in group.block.warps(group).tolist():
        group.block.clocks.queue(unit, warp).commit()


@operation()
def wait_group(group: Group, unit: Unit, in_flight: int) -> None:
    clocks = group.block.clocks
    for warp in group.block.warps(group).tolist():
        queue = clocks.queue(unit, warp)
        clocks.learn(warp, queue.agent, queue.wait(in_flight))


@operation()
def arrive_after_copies(group: Group, place: Value, counts: bool) -> None:
    """cp.async.mbarrier.arrive. Without .noinc it raises the pending count first, so its arrival does not count."""
    clocks = group.block.clocks
    for part, _, (address,) in group.cases(shared_address(group, place, 8)):
        knowledge = clocks.nothing()
        for warp in group.block.warps(part).tolist():
            queue = clocks.queue(Unit.CP_ASYNC, warp)
            knowledge[Plane.FINISHED, queue.agent] = queue.close()
        barrier = mbarriers.find(part, address, "cp.async.mbarrier.arrive")
        barrier.update(part.threads.count if counts else 0, knowledge=knowledge)
