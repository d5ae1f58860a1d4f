"""A persistent tile loop whose last round, if it would leave half of the blocks idle, is of half tiles."""

from collections.abc import Iterator

import tilelang.language as T
from tvm.script.ir_builder import tirx as build

from tl_mma.language.cluster import cluster_position
from tl_mma.language.grid import cluster_turns, tile_in_bands
from tl_mma.language.trace import assign, computed_once, scope
from tl_mma.layouts.checks import require_one_of
from tl_mma.lowering.emitter import Expr, bind, unsigned


def halved_tiles(rows: Expr, halves: Expr, *, band_rows: Expr = 16) -> Iterator[tuple[Expr, Expr, bool]]:
    """As `tiles`, where each of `rows` rows is `halves` half tiles wide. Yields (row, first half, whether it is alone).

    The body is traced twice: for whole tiles, and then for halves. Launch a block for each half, or as many as fit.
    """
    x, y, _ = T.get_cluster_dims()
    require_one_of(y, (1,), "N of the cluster for halved_tiles")
    rows, columns, odd = unsigned(T.ceildiv(rows, x)), unsigned(halves) // 2, unsigned(halves) % 2
    upcoming, clusters = cluster_turns(0, 1)
    count = computed_once(rows * columns, "whole_tiles")
    spare = computed_once(count % clusters, "spare_tiles")
    cut = computed_once(T.Select(T.Or(2 * spare <= clusters, odd == 1), spare, unsigned(0)), "cut_tiles")

    def take() -> Expr:
        index = bind(upcoming[0], "tile")
        assign(upcoming, index + clusters)
        return index

    def place(row: Expr, half: Expr) -> tuple[Expr, Expr]:
        row = row.astype("int32") * x + cluster_position(0)
        return computed_once(row, "tile_index"), computed_once(half.astype("int32"), "tile_index")

    with scope(build.While(upcoming[0] < count - cut)):
        row, column = tile_in_bands(take(), rows, columns, band_rows)
        yield *place(row, 2 * column), False
    with scope(build.While(upcoming[0] < count + cut + odd * rows)):
        index = take() - (count - cut)  # the cut tiles' halves, and then those that end the rows
        is_cut = index < 2 * cut
        whole = bind(T.Select(is_cut, count - cut + index // 2, unsigned(0)), "whole")
        row, column = tile_in_bands(whole, rows, T.max(columns, 1), band_rows)
        yield (
            *place(T.Select(is_cut, row, index - 2 * cut), T.Select(is_cut, 2 * column + index % 2, 2 * columns)),
            True,
        )
