"""Sharing a batch's keys evenly among blocks, however long each sequence is, and joining what the blocks find.

The sequences' tiles of keys are laid end to end and cut into equal shares. Each piece of a sequence gives a partial
result, numbered share + sequence: both only rise along the line, so no two pieces have the same number.
"""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.attention.softmax import BELOW_EVERY_SCORE, LOG2_E
from tl_mma.kernels.attention.tensors import PASS_CONFIGS, strided_parameter
from tl_mma.kernels.launch_order import overlap_launches
from tl_mma.runtime import jit
from tl_mma.schedules.attention_config import padded_head_size

Expr = Any
Extent = Callable[[Expr], tuple[Expr, Expr, Expr]]  # of a sequence: its length, and the first key and the steps to take
_LANES = 32
_MERGE_THREADS = 128
_MERGE_COLUMNS = 4  # for each thread: 16 bytes


@T.macro
def _sum_over_lanes(value: Expr) -> tuple[Expr, Expr]:
    """The sum over the lanes before this one, and over all."""
    before, total = T.alloc_var(T.int32, 0), T.alloc_var(T.int32, value)
    for level in T.unroll(_LANES.bit_length() - 1):
        other = T.alloc_var(T.int32, T.shfl_xor(total, 1 << level, _LANES))
        before += T.Select((T.get_thread_binding() >> level) & 1 == 1, other, 0)
        total += other
    return before, total


class Piece:
    """Variables for `steps` tiles of a sequence of `length` keys, `stride` apart from `first_key` on.

    Here it is the whole sequence.
    """

    def __init__(self, extent_of: Extent, batch: Expr, stride: Expr) -> None:
        self.extent_of, self.stride = extent_of, stride
        self.batch = T.alloc_var(T.int32, batch)
        self.length, self.first_key, self.steps = (T.alloc_var(T.int32, 0) for _ in range(3))

    @tl_mma.method
    def start(self) -> None:
        self.length[0], self.first_key[0], self.steps[0] = self.extent_of(self.batch[0])

    def move_on(self) -> None:
        """Nothing follows a whole sequence."""


class Share:
    """The steps from `start` to `stop` on the line. The first is in sequence `batch`, which opens at `place`."""

    def __init__(self, extent_of: Extent, batches: Expr, number: Expr, count: Expr, tile_keys: int) -> None:
        self.extent_of, self.batches, self.tile_keys = extent_of, batches, tile_keys
        self.quota, self.batch, self.place = (T.alloc_var(T.int32, 0) for _ in range(3))
        self.start, self.stop = number * self.quota[0], (number + 1) * self.quota[0]
        # Blocks that go in step, a fixed distance apart, can meet in the same memory banks. So half go backwards.
        self.stride = T.Select(number & 1 == 0, tile_keys, -tile_keys)
        self._find(count)

    @tl_mma.method
    def _find(self, count: Expr) -> None:
        """Every warp does so for itself, with a run of sequences for each lane."""
        run = T.alloc_var(T.int32, T.ceildiv(self.batches, _LANES))
        run_start, run_steps = T.alloc_var(T.int32, T.get_thread_binding() % _LANES * run), T.alloc_var(T.int32, 0)
        for number in T.serial(run):
            steps = self._steps(run_start + number)
            run_steps += T.Select(run_start + number < self.batches, steps, 0)
        before, total = _sum_over_lanes(run_steps)
        self.quota[0] = T.truncdiv(total + count - 1, count)
        is_passed = before + run_steps <= self.start
        self.batch[0] = _sum_over_lanes(T.Select(is_passed, run, 0))[1]
        self.place[0] = _sum_over_lanes(T.Select(is_passed, run_steps, 0))[1]
        for _ in T.serial(run - 1):
            steps = T.alloc_var(T.int32, self._steps(self.batch[0]))
            if self.place[0] + steps <= self.start:
                self.place[0] += steps
                self.batch[0] += 1

    def _steps(self, batch: Expr) -> Expr:
        return self.extent_of(T.min(batch, self.batches - 1))[2]


class PieceOfShare(Piece):
    """Each piece of a share in turn, and then one with no steps. Its sequence lies from `opening` to `closing`."""

    def __init__(self, share: Share) -> None:
        super().__init__(share.extent_of, share.batch[0] - 1, share.stride)
        self.share = share
        self.opening, self.closing = T.alloc_var(T.int32, 0), T.alloc_var(T.int32, share.place[0])

    def start(self) -> None:
        self.move_on()

    @tl_mma.method
    def move_on(self) -> None:
        share = self.share
        self.batch[0] += 1
        self.length[0], first_key, steps = self.extent_of(T.min(self.batch[0], share.batches - 1))
        self.opening[0] = self.closing[0]
        self.closing[0] = self.opening[0] + steps
        start, stop = T.max(self.opening[0], share.start), T.min(self.closing[0], share.stop)
        self.first_key[0] = first_key + (T.Select(self.stride > 0, start, stop - 1) - self.opening[0]) * share.tile_keys
        self.steps[0] = T.Select(self.batch[0] < share.batches, stop - start, 0)

    def numbers(self, end: Expr) -> Expr:
        """The number of its sequence's first piece if `end` is 0, and otherwise of the last."""
        return self.batch[0] + T.truncdiv(T.Select(end == 0, self.opening[0], self.closing[0] - 1), self.share.quota[0])


@jit(pass_configs=PASS_CONFIGS)
def merge_pieces(dtype: str, value_size: int, writes_lse: bool, at_once: int) -> Any:
    """The pieces' outputs, weighted by a softmax of their log-sum-exps. It loads `at_once` of a row's pieces."""
    row_threads = (1 << (padded_head_size(value_size) - 1).bit_length()) // _MERGE_COLUMNS
    block_rows = _MERGE_THREADS // row_threads

    @T.prim_func
    def merge() -> None:
        pieces, batches, heads, queries = T.dynamic("pieces, batches, heads, queries")
        Parts = T.arg("Parts", T.Tensor((pieces, heads, queries, value_size), T.float32))
        PartLse = T.arg("PartLse", T.Tensor((pieces, heads, queries), T.float32))
        Pieces = T.arg("Pieces", T.Tensor((batches, heads, queries, 2), T.int32))
        Out = strided_parameter("Out", (batches, heads, queries, value_size), dtype)
        Lse = T.arg("Lse", T.Tensor((batches, heads, queries), T.float32)) if writes_lse else None

        with T.Kernel(T.ceildiv(batches * heads * queries, block_rows), threads=_MERGE_THREADS) as block:
            batch = T.alloc_var(T.int32, block * block_rows + T.get_thread_binding() // row_threads)
            query = T.alloc_var(T.int32, T.truncmod(batch, queries))
            batch = T.truncdiv(batch, queries)
            head = T.alloc_var(T.int32, T.truncmod(batch, heads))
            batch = T.truncdiv(batch, heads)
            column = T.get_thread_binding() % row_threads * _MERGE_COLUMNS
            lse, part = T.alloc_local((at_once,), T.float32), T.alloc_local((at_once, _MERGE_COLUMNS), T.float32)
            value = T.alloc_local((_MERGE_COLUMNS,), T.float32)
            peak, total = T.alloc_var(T.float32, BELOW_EVERY_SCORE), T.alloc_var(T.float32, 0)
            T.clear(value)
            overlap_launches(hand_on_first=True)
            if T.And(batch < batches, column < value_size):
                first = T.alloc_var(T.int32, Pieces[batch, head, query, 0])
                last = T.alloc_var(T.int32, Pieces[batch, head, query, 1])
                while first <= last:
                    higher = T.alloc_var(T.float32, peak)
                    for i in T.unroll(at_once):  # all the loads first: their latency is nearly all of the time
                        piece = T.alloc_var(T.int32, T.min(first + i, last))
                        lse[i] = PartLse[piece, head, query]
                        for j in T.vectorized(_MERGE_COLUMNS):
                            part[i, j] = Parts[piece, head, query, column + j]
                        higher = T.max(higher, lse[i])
                    decay = T.exp2((peak - higher) * LOG2_E)
                    total *= decay
                    for j in T.unroll(_MERGE_COLUMNS):
                        value[j] *= decay
                    peak = higher
                    for i in T.unroll(at_once):
                        weight = T.Select(first + i <= last, T.exp2((lse[i] - peak) * LOG2_E), 0.0)
                        total += weight
                        for j in T.unroll(_MERGE_COLUMNS):
                            value[j] += weight * part[i, j]
                    first += at_once
                for j in T.unroll(_MERGE_COLUMNS):
                    Out[batch, head, query, column + j] = T.Select(total == 0, 0.0, value[j] / total)
                if writes_lse and column == 0:
                    Lse[batch, head, query] = peak + T.log2(total) * (1 / LOG2_E)

    return merge
