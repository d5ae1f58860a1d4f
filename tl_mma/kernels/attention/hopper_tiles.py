"""Which tiles of queries a persistent block takes."""

from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.attention.scores import Mask, Rows
from tl_mma.kernels.attention.tensors import Tensors
from tl_mma.schedules.attention_config import WARPGROUP_QUERIES, HopperAttentionConfig

Expr = Any


class Tile:
    """Variables for a tile of queries, and for where its first and last tiles of keys start."""

    def __init__(self) -> None:
        self.batch, self.head, self.first_query, self.first_key, self.last_key, self.postponed_keys = (
            T.alloc_var(T.int32, 0) for _ in range(6)
        )
        self.rows = Rows(self.batch[0], self.head[0], self.first_query[0])


class TileOrder:
    """Shares the tiles of queries among the blocks, so that all finish together with no counter in memory.

    Under a causal mask later tiles take longer. So heads go in groups of about two tiles a block, whose keys stay in
    L2; from group to group the tiles lengthen and shorten in turn; and rounds are dealt forwards and backwards in turn.
    """

    def __init__(self, config: HopperAttentionConfig, tensors: Tensors, mask: Mask) -> None:
        self.config, self.tensors, self.mask = config, tensors, mask
        self.tiles_a_head = T.ceildiv(tensors.queries, config.tile_queries)
        self.tiles = tensors.batches * tensors.heads * self.tiles_a_head
        self.sms = tl_mma.current_target().num_sms
        self.blocks = T.min(self.tiles, self.sms)
        # Warpgroups with no queries cost least in the shortest tile, so a causal head starts that far before query 0.
        # Tiles that are whole tiles of keys keep to the diagonal instead.
        self.starts_early = mask.variant.limits_future and config.tile_queries % config.tile_keys != 0
        # Where weights fade with distance, the nearest keys go first. They settle the peak, and show what vanishes.
        self.starts_nearest = mask.variant.may_fade and not mask.variant.limits_future

    def _index(self, round: Expr) -> Expr:
        block = T.get_block_binding()
        return round * self.sms + T.Select(round & 1 == 0, block, self.sms - 1 - block)

    @tl_mma.method
    def rounds(self) -> Expr:
        tiles = T.alloc_var(T.int32, self.tiles)
        rounds = T.alloc_var(T.int32, _divide(tiles, self.sms))
        rounds += T.Select(self._index(rounds) < tiles, 1, 0)
        return rounds

    @tl_mma.method
    def locate(self, round: Expr, tile: Tile) -> None:
        """Set `tile` to this block's in the given round."""
        tensors, variant, BM, BN = self.tensors, self.mask.variant, self.config.tile_queries, self.config.tile_keys
        # Variables throughout: TileLang spends seconds on each nested division that it can see into.
        index, count = T.alloc_var(T.int32, self._index(round)), T.alloc_var(T.int32, self.tiles_a_head)
        flat_head, number = T.alloc_var(T.int32), T.alloc_var(T.int32)
        if variant.limits_past or variant.limits_future:
            heads = T.alloc_var(T.int32, T.max(_divide(2 * self.sms + (count >> 1), count), 1))
            group = T.alloc_var(T.int32, _divide(index, heads * count))
            flat_head = group * heads
            index -= flat_head * count
            heads = T.min(heads, tensors.batches * tensors.heads - flat_head)
            number = _divide(index, heads)
            flat_head += index - number * heads
            number = T.Select(group & 1 == 0, number, count - 1 - number)
        else:
            flat_head = _divide(index, count)
            number = index - flat_head * count
        tile.batch[0] = _divide(flat_head, tensors.heads)
        tile.head[0] = flat_head - tile.batch[0] * tensors.heads
        tile.first_query[0] = number * BM
        if self.starts_early:
            tile.first_query[0] -= (count * BM - tensors.queries) & -WARPGROUP_QUERIES
        first, last = self.mask.tile_range(
            tile.first_query[0], T.min(tile.first_query[0] + BM, tensors.queries) - 1, BN
        )
        tile.first_key[0], tile.last_key[0] = first * BN, last * BN
        if self.starts_nearest:
            nearest = T.max(T.min(self.mask.position(tile.first_query[0] + BM - 1) // BN, last), first)
            tile.postponed_keys[0] = (last - nearest) * BN

    def visited(self, key: Expr, tile: Tile) -> Expr:
        """The tile of keys to take when a count down from the last to the first has reached `key`."""
        if not self.starts_nearest:
            return key
        turned, span = key - tile.postponed_keys[0], tile.last_key[0] + self.config.tile_keys - tile.first_key[0]
        return turned + T.Select(turned < tile.first_key[0], span, 0)

    def output_row(self, first_query: Expr) -> Expr:
        """Where a multiplying thread stores a tile. TMA clips rows past the end, but takes none before the start."""
        if not self.starts_early:
            return first_query
        own_query = first_query + (T.get_thread_binding() // 128 - 1) * WARPGROUP_QUERIES
        return T.Select(own_query < 0, self.tensors.queries, first_query)


def _divide(dividend: Expr, divisor: Expr) -> Expr:
    """Unsigned, which takes half the instructions."""
    return (T.cast(dividend, T.uint32) // T.cast(divisor, T.uint32)).astype(T.int32)
