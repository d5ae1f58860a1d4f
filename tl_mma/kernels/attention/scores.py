"""What happens to scores before the softmax: the user's modifier, then the mask."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.attention.score_mod import UNCHANGED, ScoreMod
from tl_mma.kernels.attention.softmax import LOG2_E

Expr = Any


@dataclass(frozen=True)
class Variant:
    """What an attention kernel is compiled for. Lengths, strides, the scale and the window's width are not."""

    dtype: str
    limits_past: bool = False
    limits_future: bool = False
    bottom_right: bool = False  # the last query sits at the last key, and not the first at the first
    score_mod: ScoreMod | None = None
    scale_is_positive: bool = True
    writes_lse: bool = False
    has_lengths: bool = False
    page_keys: int = 0  # the keys in each page of a paged cache

    @property
    def may_fade(self) -> bool:
        """Whether the modifier can silence whole tiles of keys, as ALiBi does far from the query."""
        return self.score_mod is not None and self.score_mod.uses_the_key


@dataclass(frozen=True)
class Mask:
    """A query at position p sees the keys from p - `past` to p + `future`, of the sequence's `keys`."""

    variant: Variant
    queries: Expr
    keys: Expr
    past: Expr
    future: Expr

    def position(self, query: Expr) -> Expr:
        return query + (self.keys - self.queries) if self.variant.bottom_right else query

    def start(self, query: Expr) -> Expr:
        return T.max(self.position(query) - self.past, 0) if self.variant.limits_past else 0

    def stop(self, query: Expr) -> Expr:
        return T.min(self.position(query) + self.future + 1, self.keys) if self.variant.limits_future else self.keys

    def tile_range(self, first_query: Expr, last_query: Expr, tile_keys: int) -> tuple[Expr, Expr]:
        """The first and last tiles of keys that these queries see. If they see none, it is one hidden tile."""
        last = T.max(self.stop(last_query) - 1, 0) // tile_keys
        return T.min(self.start(first_query) // tile_keys, last) if self.variant.limits_past else 0, last

    def is_off_diagonal(self, first_query: Expr, last_query: Expr, first_key: Expr, tile_keys: int) -> Expr:
        return T.Or(first_key > self.position(last_query), first_key + tile_keys <= self.position(first_query))

    def cuts(self, first_query: Expr, last_query: Expr, first_key: Expr, tile_keys: int) -> Expr:
        """Whether any of these queries misses any of these keys."""
        beyond = first_key + tile_keys > self.stop(first_query)
        return T.Or(beyond, first_key < self.start(last_query)) if self.variant.limits_past else beyond


@dataclass(frozen=True)
class Rows:
    """Whose scores a tile's rows are: each query from the `first` row on has a row for each of `packed_heads`."""

    batch: Expr
    first_head: Expr
    first: Expr
    packed_heads: int = 1

    def head(self, row: Expr) -> Expr:
        return self.first_head + (self.first + row) % self.packed_heads

    def query(self, row: Expr) -> Expr:
        return (self.first + row) // self.packed_heads

    def indices(self, mask: Mask, row: Expr) -> tuple[Expr, Expr, Expr]:
        """The batch, head and query that a modifier is given."""
        return self.batch, self.head(row), mask.position(self.query(row))


class Scoring:
    """Make it first in a kernel: it adds the parameters for the scale, the window and the modifier's tensors."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.scale = T.arg("scale", T.float32())
        self.past, self.future = T.arg("past", T.int32()), T.arg("future", T.int32())
        # A positive scale keeps the scores in order, so it can wait for the exponential, where it costs nothing.
        defers_scale = variant.scale_is_positive and (variant.score_mod is None or variant.score_mod.adds_a_bias)
        self.to_log2 = self.scale * LOG2_E if defers_scale else LOG2_E  # for the result of `adjust`
        modifier = variant.score_mod or (None if defers_scale else UNCHANGED)
        self.modify: Any = modifier.declare(self.scale, keeps_units=defers_scale) if modifier else None

    def start_rows(self, rows: Rows, mask: Mask, height: int) -> None:
        """Call it for each tile of rows, before `adjust`."""
        if self.modify is not None:
            self.modify.start_rows(height, partial(rows.indices, mask))

    def mask(self, queries: Expr, keys: Expr) -> Mask:
        return Mask(self.variant, queries, keys, self.past, self.future)


class Ramp:
    """A bias like ALiBi's, which is linear within a tile off the diagonal, at one instruction for each score.

    `shift` is its height at the first key of each of a `Softmax`'s strands, in units of log2.
    """

    def __init__(self, height: int, width: int) -> None:
        self.height, self.width = height, width
        self.shift, self.gradient = T.alloc_fragment((height, 8), T.float32), T.alloc_fragment((height,), T.float32)
        self.applies = T.alloc_var(T.bool, False)

    @tl_mma.method
    def prepare(self, scoring: Scoring, mask: Mask, rows: Rows, first_key: Expr) -> None:
        """It needs no scores, so it can run under their multiply."""
        self.applies[0] = mask.is_off_diagonal(rows.query(0), rows.query(self.height - 1), first_key, self.width)
        if self.applies[0]:
            for row, strand in T.Parallel(self.height, 8):
                bias = scoring.modify(T.float32(0), row, *rows.indices(mask, row), first_key + strand, T.int32(0))
                self.shift[row, strand] = bias * scoring.to_log2
            for row in T.Parallel(self.height):
                self.gradient[row] = scoring.modify.gradient(row, *rows.indices(mask, row), first_key)
        else:
            T.clear(self.shift)
            T.clear(self.gradient)


@T.macro
def adjust(scores: Any, scoring: Scoring, mask: Mask, rows: Rows, first_key: Expr, ramp: Ramp | None = None) -> None:
    """Modify a tile of scores, and on the edges of the mask set the hidden ones to -inf."""
    height, width = (int(extent) for extent in scores.shape)
    if scoring.modify is not None and (ramp is None or T.Not(ramp.applies[0])):
        for row, column in T.Parallel(height, width):
            scores[row, column] = scoring.modify(
                scores[row, column], row, *rows.indices(mask, row), first_key + column % 8, column // 8 * 8
            )
    if ramp is not None:  # as an `else`, the compiler would join both branches' additions, and spill their operands
        for row, column in T.Parallel(height, width):
            scores[row, column] += ramp.gradient[row] * T.cast(column // 8 * 8, T.float32)
    if mask.cuts(rows.query(0), rows.query(height - 1), first_key, width):
        for row, column in T.Parallel(height, width):
            scores[row, column] = T.Select(
                _is_visible(mask, rows.query(row), first_key, column), scores[row, column], -T.infinity(T.float32)
            )


def _is_visible(mask: Mask, query: Expr, first_key: Expr, column: Expr) -> Expr:
    early = column < mask.stop(query) - first_key
    return T.And(early, column >= mask.start(query) - first_key) if mask.variant.limits_past else early
