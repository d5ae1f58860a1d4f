"""Attention for every target, and for KV caches.

The heads that share keys share a tile, so a cache is read once however few the queries. The keys may be shared out
among blocks, whose results `merge_pieces` then joins. Threads gather the keys themselves, so pages can have any size,
and nothing past a sequence's length is ever read.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.attention.key_ring import KeyRing
from tl_mma.kernels.attention.scores import Rows, Scoring, Variant, adjust
from tl_mma.kernels.attention.shares import Piece, PieceOfShare, Share
from tl_mma.kernels.attention.softmax import Softmax
from tl_mma.kernels.attention.tensors import PASS_CONFIGS, Tensors
from tl_mma.kernels.launch_order import overlap_launches
from tl_mma.runtime import jit
from tl_mma.schedules.attention_config import AttentionConfig

Expr = Any


class ChainedMultiplies:
    """The weights feed the second multiply from registers, or on Blackwell from tensor memory."""

    def __init__(self, config: AttentionConfig, dtype: str) -> None:
        # Each warp owns whole rows, so the softmax stays inside it.
        self.options = {"policy": T.GemmWarpPolicy.FullRow, "instruction": config.instruction}
        self.weights = tl_mma.alloc_operand((config.tile_rows, config.tile_keys), dtype)

    def score(self, queries: Any, keys: Any, scores: Any) -> None:
        tl_mma.mma(queries, keys, scores, transpose_B=True, clear_accum=True, **self.options)

    def accumulate(self, weights: Any, values: Any, output: Any) -> None:
        self.weights.write(weights)
        tl_mma.mma(self.weights, values, output, **self.options)


class WeightStationaryMultiplies:
    """Blackwell's, for as few as 32 rows. A row spans several warps, so the weights go through shared memory."""

    def __init__(self, config: AttentionConfig, dtype: str) -> None:
        self.weights = T.alloc_shared((config.tile_rows, config.tile_keys), dtype)

    def score(self, queries: Any, keys: Any, scores: Any) -> None:
        tl_mma.bulk_mma_ws(queries, keys, scores, transpose_B=True, accumulate=False, b_page_dense=True)

    @tl_mma.method
    def accumulate(self, weights: Any, values: Any, output: Any) -> None:
        T.copy(weights, self.weights)
        tl_mma.bulk_mma_ws(self.weights, values, output)
        tl_mma.wait(output)


@dataclass(frozen=True)
class RowTile:
    """A tile of rows that share a head of keys, in any sequence."""

    config: AttentionConfig
    tensors: Tensors
    scoring: Scoring
    group: int
    kv_head: Expr
    first_row: Expr

    def rows(self, batch: Expr) -> Rows:
        return Rows(batch, self.kv_head * self.group, self.first_row, self.group)

    def extent(self, batch: Expr) -> tuple[Expr, Expr, Expr]:
        """The sequence's length, and the first key and the number of the tiles that these rows see."""
        tensors, rows, length = self.tensors, self.rows(batch), self.tensors.keys
        if self.scoring.variant.has_lengths:
            length = T.alloc_var(T.int32, T.max(T.min(tensors.Lengths[batch], length), 0))[0]
        last_query = T.min(rows.query(self.config.tile_rows - 1), tensors.queries - 1)
        first, last = self.scoring.mask(tensors.queries, length).tile_range(
            rows.query(0), last_query, self.config.tile_keys
        )
        return length, first * self.config.tile_keys, last + 1 - first


class Block:
    """One thread block's buffers and code. `new_piece()` gives variables that will go through its work."""

    def __init__(self, tile: RowTile, new_piece: Callable[[], Piece]) -> None:
        config, tensors, variant = tile.config, tile.tensors, tile.scoring.variant
        self.tile, self.config, self.tensors = tile, config, tensors
        BM, BN, D = config.tile_rows, config.tile_keys, tensors.padded_size
        is_stationary = config.instruction == "tcgen05.ws"
        self.q = T.alloc_shared((BM, D), variant.dtype)
        self.scores = tl_mma.alloc_accumulator((BM, BN), T.float32)
        self.output = tl_mma.alloc_accumulator((BM, D), T.float32)
        self.multiplies = (WeightStationaryMultiplies if is_stationary else ChainedMultiplies)(config, variant.dtype)
        self.softmax = Softmax(BM, strands=1 if is_stationary else 8)
        self.piece: Any = new_piece()
        self.ring = KeyRing(tensors, variant.page_keys, config, tile.kv_head, new_piece())
        self.piece.start()
        self.ring.piece.start()
        self.ring.fill()

    @tl_mma.method
    def attend(self) -> Any:
        """The piece's normalised output."""
        config, ring, softmax, scoring, piece = self.config, self.ring, self.softmax, self.tile.scoring, self.piece
        rows, mask = self.tile.rows(piece.batch[0]), scoring.mask(self.tensors.queries, piece.length[0])
        for number in ring.gather.passes(config.tile_rows):
            q_row = ring.gather.row(number)
            place = rows.batch, rows.head(q_row), rows.query(q_row)
            ring.gather.copy_row(self.tensors.Q, place, self.q, (q_row,), place[2] < self.tensors.queries)
        if config.stages > 1:
            ring.gather.close_group()
        scoring.start_rows(rows, mask, config.tile_rows)
        softmax.restart()
        for step in T.serial(piece.steps[0]):
            stage = ring.advance(step == 0)
            self.multiplies.score(self.q, ring.keys[stage, :, :], self.scores)
            fresh = self.scores.read()
            adjust(fresh, scoring, mask, rows, piece.first_key[0] + step * piece.stride)
            softmax.exponentiate(fresh, scoring.to_log2)
            so_far = self.output.read()
            softmax.rescale(so_far)
            self.output.write(so_far)
            self.multiplies.accumulate(fresh, ring.values[stage, :, :], self.output)
        softmax.finish(scoring.variant.dtype)
        result = self.output.read()
        softmax.normalise(result)
        return result

    @tl_mma.method
    def write(self, result: Any, rows: Rows) -> None:
        tensors = self.tensors
        for row, column in T.Parallel(*result.shape):
            if T.And(rows.query(row) < tensors.queries, column < tensors.Out.shape[3]):
                tensors.Out[rows.batch, rows.head(row), rows.query(row), column] = result[row, column]
        if tensors.Lse is not None:
            for row in T.Parallel(self.config.tile_rows):
                if rows.query(row) < tensors.queries:
                    tensors.Lse[rows.batch, rows.head(row), rows.query(row)] = self.softmax.log_sum_exp(row)

    @tl_mma.method
    def take_sequence(self) -> None:
        result = self.attend()
        staged = T.alloc_shared(result.shape, self.tensors.Out.dtype)  # it takes the place of the keys and values
        T.copy(result, staged)
        self.write(staged, self.tile.rows(self.piece.batch[0]))

    @tl_mma.method
    def take_share(self, share: Expr) -> None:
        tensors, piece = self.tensors, self.piece
        rows = self.tile.rows(piece.batch[0])
        while piece.steps[0] > 0:
            self.write(self.attend(), self.tile.rows(share + rows.batch))
            if piece.opening[0] >= piece.share.start:
                for row, end in T.Parallel(self.config.tile_rows, 2):
                    if rows.query(row) < tensors.queries:
                        tensors.Pieces[rows.batch, rows.head(row), rows.query(row), end] = piece.numbers(end)
            self.output.clear()
            piece.move_on()
            T.sync_threads()  # the next piece overwrites the queries


@jit(pass_configs=PASS_CONFIGS)
def portable_attention(
    variant: Variant, config: AttentionConfig, head_sizes: tuple[int, int], group: int, in_shares: bool
) -> Any:
    @T.prim_func
    def attention() -> None:
        tensors, scoring = Tensors(variant, head_sizes, in_shares), Scoring(variant)
        tensors.assume_aligned_rows()
        row_tiles = T.ceildiv(tensors.queries * group, config.tile_rows)
        jobs = tensors.Out.shape[0] + 1 - tensors.batches if in_shares else tensors.batches

        # Heads of one job are neighbours in the grid, so they read a page at the same time.
        with T.Kernel(row_tiles * tensors.kv_heads * jobs, threads=config.threads) as index:
            # Under a causal mask the last tiles are the longest, so they go first.
            first_row = T.alloc_var(T.int32, (row_tiles - 1 - T.truncmod(index, row_tiles)) * config.tile_rows)
            job = T.alloc_var(T.int32, T.truncdiv(index, row_tiles))
            kv_head = T.alloc_var(T.int32, T.truncmod(job, tensors.kv_heads))
            job = T.truncdiv(job, tensors.kv_heads)
            tile = RowTile(config, tensors, scoring, group, kv_head, first_row)
            overlap_launches()
            if in_shares:
                share = Share(tile.extent, tensors.batches, job, jobs, config.tile_keys)
                Block(tile, partial(PieceOfShare, share)).take_share(job)
            else:
                Block(tile, partial(Piece, tile.extent, job, config.tile_keys)).take_sequence()

    return attention
