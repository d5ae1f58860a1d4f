"""Blackwell's multiply, by the PTX manual's "Data Path Layout Organization" and "Block Scaling"."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter

import numpy as np

from ..faults import KernelFault
from . import mbarriers
from .arithmetic import Matrix, storage_type
from .copies import CHUNK_BYTES
from .descriptors import K_BYTES, chunk_offsets, read_operand
from .machine import Block
from .memory import OFFSET_MASK, RANK_SHIFT, shared_address
from .ordering import Plane, Unit
from .tcgen05_forms import Form, Shape, decode
from .tensor_memory import LANES, TensorMemory, fence_before_sync, pair_of, visible_to
from .threads import Group, operation
from .values import Array, Value

_ALL_LANES = np.arange(LANES)


class _Issue:
    """One operation in a thread's tensor-core queue, on its block or pair. The queue runs in order."""

    def __init__(self, thread: Group, name: str, cta_group: int, strict: bool) -> None:
        issuer, warps = thread.block, thread.block.warps(thread)
        queue = issuer.clocks.queue(Unit.TENSOR_CORE, int(warps[0]))
        self.access = issuer.issue(thread, name, queue.agent, queue.clock)
        self.visible = visible_to(thread, self.access, strict)
        self.unqueued = self.access._replace(before=self.access.before.copy())  # as if the queue kept no order
        self.proxied = issuer.clocks.through_proxy(warps)
        for known in (self.access.before, self.visible):
            if known is not None:
                known[queue.agent] = queue.clock
        self.blocks = [issuer.peer(block.rank, self.access) for block in pair_of(issuer, cta_group)]
        self.memories = [TensorMemory.of(block, cta_group) for block in self.blocks]

    def operand(self, block: Block, descriptor: int, rows: int, name: str, k_major: bool) -> Matrix:
        return read_operand(block, self.access, self.proxied, descriptor, rows, name, k_major)

    def touch(self, memory: TensorMemory, lanes: Array, address: int, count: int, writes: bool) -> slice:
        """The columns from an address on, once checked."""
        first = address & 0xFFFF
        memory.touch(self.access, self.visible, lanes, np.arange(first, first + count), writes)
        return slice(first, first + count)


def _data_paths(form: Form, shape: Shape, address: int) -> list[Array]:
    """The lanes of a block's rows: one array for each equal share of N."""
    first_lane, row = address >> 16 & 0xFFFF, np.arange(shape.rows)
    half_used = shape.rows == 64 and form.cta_group == 1 and not form.weight_stationary
    if first_lane not in ((0, 16) if half_used else (0,)):
        raise KernelFault("misaligned", f"a tcgen05.mma operand of {shape.rows} rows starts at lane {first_lane}")
    if half_used:  # Layout F: 16 lanes of each warp's 32
        return [row // 16 * 32 + row % 16 + first_lane]
    return [row + start for start in range(0, LANES, shape.rows)]


def _scales(issue: _Issue, memory: TensorMemory, form: Form, shape: Shape, addresses: Sequence[int]) -> list[Matrix]:
    """Of A and of B. Row r's are in lane r % 32 and column r // 32, and each warp's 32 lanes need a copy."""
    factors: list[Matrix] = []
    for address, rows, first in zip(addresses, (shape.rows, shape.n), shape.first_scale_bytes, strict=True):
        if address >> 16 & 0x3FFF:  # CUTLASS leaves the scale's id in the top two bits
            raise KernelFault("misaligned", f"scale factors start at lane {address >> 16 & 0x3FFF}, not 0")
        bits = memory.read(_ALL_LANES, issue.touch(memory, _ALL_LANES, address, -(-rows // 32), writes=False))
        row = np.arange(rows)[:, None]
        place = slice(None), row % 32, row // 32 * 4 + first + np.arange(form.scales_per_row)
        copies = bits.apply(lambda array, place=place: array.reshape(4, 32, -1)[place])
        if not factors:  # a row of A reads only the copy in its own lanes
            copies = copies.apply(lambda array, row=row: array[row[:, 0] // 32, row[:, 0]][None])
        if copies.taint is None and (copies.data != copies.data[0]).any():
            raise KernelFault("tensor memory", "the four warps' copies of B's scale factors differ")
        factors.append(Matrix.decode(copies.apply(lambda array: array.max(axis=0)), shape.scale_type))
    return factors


@operation(needs="tcgen05", cost_steps=24)
def multiply(group: Group, form: Form, *operands: Value) -> None:
    """Operands: D, A, B, the instruction descriptor, whether to accumulate, and any scale factors' addresses."""
    for thread, (d, a, b, descriptor, accumulates, *scales) in group.each_thread(*operands):
        shape, issue = decode(form, descriptor), _Issue(thread, "tcgen05.mma", form.cta_group, form.strict)
        if form.a_in_tensor_memory and a >> 16 != d >> 16:
            raise KernelFault("misaligned", f"A starts at lane {a >> 16} and the accumulator at lane {d >> 16}")
        # Each block of a pair holds half of B, and its own rows of A and of the accumulator.
        halves = (shape.n // form.cta_group, shape.arithmetic.b, shape.b_k_major)
        right = Matrix.stack([issue.operand(block, b, *halves) for block in issue.blocks])
        paths = _data_paths(form, shape, d)
        width = shape.n // len(paths)
        for memory in issue.memories:
            for share, lanes in enumerate(paths):
                if form.a_in_tensor_memory:  # a lane sees only itself, so each share of N needs its own copy of A
                    columns = issue.touch(memory, lanes, a, K_BYTES // 4, writes=False)
                    left = Matrix.decode(memory.read(lanes, columns), shape.arithmetic.a)
                else:
                    left = issue.operand(memory.block, a, shape.rows, shape.arithmetic.a, shape.a_k_major)
                part = right.apply(itemgetter(slice(share * width, (share + 1) * width)))
                if scales:
                    left, part = map(Matrix.scaled, (left, part), _scales(issue, memory, form, shape, scales))
                columns = issue.touch(memory, lanes, d, width, writes=True)
                _accumulate(memory, lanes, columns, shape, left, part, accumulates)


def _accumulate(
    memory: TensorMemory, lanes: Array, columns: slice, shape: Shape, a: Matrix, b: Matrix, adds: int
) -> None:
    """A 16-bit sum is the low half of its column."""
    name, rows = shape.arithmetic.accumulator, len(lanes)
    size, previous = storage_type(name).itemsize, None
    if adds:
        words = memory.read(lanes, columns).apply(lambda array: array.reshape(-1, 4)[:, :size])
        previous = Matrix.decode(words, name).apply(lambda array: array.reshape(rows, -1))
    result = shape.arithmetic(a, b, previous, shape.sign).encode().apply(lambda array: array.reshape(rows, -1, size))
    memory.data[lanes, columns, :size] = result.data
    memory.taint[lanes, columns] = 0
    if result.taint is not None:
        memory.taint[lanes, columns, :size] = result.taint


@operation(needs="tcgen05", cost_steps=4)
def copy_scales(group: Group, cta_group: int, address: Value, descriptor: Value, strict: bool) -> None:
    """tcgen05.cp.32x128b.warpx4: 32 rows of 16 bytes, from each block's shared memory into every warp's lanes.

    The manual orders a copy before a multiply, but not after one, so it may not change scales that are still in use.
    """
    for thread, (target, source) in group.each_thread(address, descriptor):
        if target >> 16:
            raise KernelFault("misaligned", f"tcgen05.cp.warpx4 starts at lane {target >> 16}, not 0")
        issue, offsets = _Issue(thread, "tcgen05.cp", cta_group, strict), chunk_offsets(source, True, 32, 1, True)[:, 0]
        for memory in issue.memories:
            rows = memory.block.shared.load(issue.access, offsets, CHUNK_BYTES, issue.proxied)
            data, taint = rows.apply(lambda array: np.tile(array, (4, 1)).reshape(LANES, 4, 4))
            if strict and not np.array_equal(memory.data[:, target : target + 4], data):
                memory.touch(issue.unqueued, None, _ALL_LANES, np.arange(target, target + 4), writes=True)
            columns = issue.touch(memory, _ALL_LANES, target, 4, writes=True)
            memory.data[:, columns], memory.taint[:, columns] = data, 0 if taint is None else taint


@operation(needs="tcgen05")
def commit(group: Group, cta_group: int, place: Value, mask: Value) -> None:
    """Arrives once the thread's earlier multiplies finish. A mask of -1 stands for no multicast."""
    block, clocks = group.block, group.block.clocks
    TensorMemory.of(block, cta_group)
    for thread, (address, ranks) in group.each_thread(shared_address(group, place, 8), mask):
        warps = block.warps(thread)
        queue = clocks.queue(Unit.TENSOR_CORE, int(warps[0]))
        access = block.issue(thread, "tcgen05.commit", queue.agent, queue.clock)
        fence_before_sync(thread)
        knowledge = clocks.release(warps)
        knowledge[[Plane.FINISHED, Plane.TMEM_FENCED], queue.agent] = queue.close()
        for rank in [address >> RANK_SHIFT] if ranks < 0 else block.ranks(ranks):
            block.peer(rank, access)
            barrier = mbarriers.find(thread, rank << RANK_SHIFT | address & OFFSET_MASK, "tcgen05.commit")
            barrier.update(arrivals=1, knowledge=knowledge)
