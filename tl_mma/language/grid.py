"""Persistent grids: as many blocks as run at once, each looping over tiles."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import tilelang.language as T
from tilelang import tvm
from tvm.script.ir_builder import tirx as build

from tl_mma.language.cluster import cluster_position
from tl_mma.language.division import quotient, reciprocal
from tl_mma.language.target import current_target
from tl_mma.language.trace import as_team, assign, computed_once, current_trace, scope, variable
from tl_mma.layouts.checks import as_int
from tl_mma.lowering import ptx
from tl_mma.lowering.emitter import Expr, bind, unsigned
from tl_mma.schedules.tile_order import banded_tile


def _cluster_counts(counts: Sequence[Expr], cluster: Sequence[int]) -> list[Expr]:
    if len(counts) < 2:
        raise ValueError(f"the tile counts are {tuple(counts)}, but must end with (tiles along M, tiles along N)")
    *leading, rows, columns = counts
    return [*leading, T.ceildiv(rows, cluster[0]), T.ceildiv(columns, cluster[1])]


def persistent_grid(*counts: Expr, cluster: Sequence[int] | int = 1, blocks_per_sm: int = 1) -> tuple[Expr, int, int]:
    """The grid for `T.Kernel(*grid, cluster_dims=cluster)` whose blocks share out `tiles(*counts)`."""
    x, y, z = (cluster, 1, 1) if isinstance(cluster, int) else (*cluster, 1, 1)[:3]
    resident = current_target().resident_clusters(x * y * z) * as_int(blocks_per_sm, "blocks_per_sm")
    total = T.max(1, math.prod(_cluster_counts(counts, (x, y))))
    # The fewest clusters that need no more rounds: they finish together, and so share the memory system evenly.
    return T.ceildiv(total, T.ceildiv(total, resident)) * x, y, z


def tiles(*counts: Expr, band_rows: Expr = 16, team: Expr = 0, teams: int = 1) -> Iterator[tuple[Expr, ...]]:
    """Loop over this block's tiles of a (..., M, N) grid of them, and yield each one's indices.

    The blocks of a cluster take adjacent tiles, along M for its first axis and N for its second, and make the same
    number of steps. Where a count is not a multiple of the cluster, an index may pass it: TMA reads zeros there, and
    `store` writes nothing. Tiles go down the columns of bands of `band_rows` rows, so that L2 serves their operands.
    Roles that take turns each get every `teams`th of the block's tiles.
    """
    current_trace("tiles")
    x, y, _ = T.get_cluster_dims()
    *leading, rows, columns = (unsigned(count) for count in _cluster_counts(counts, (x, y)))
    upcoming, stride = cluster_turns(team, teams)
    # A while loop, because TileLang runs a for loop once if its extent can only be 0 or 1.
    with scope(build.While(upcoming[0] < math.prod([*leading, rows, columns]))):
        index = bind(upcoming[0], "tile")
        assign(upcoming, index + stride)
        outer: list[Expr] = []
        if leading:
            rest = quotient(index, rows * columns)
            index -= rest * rows * columns
            for count in reversed(leading[1:]):
                outer.insert(0, rest - (further := quotient(rest, count)) * count)
                rest = further
            outer.insert(0, rest)
        row, column = tile_in_bands(index, rows, columns, band_rows)
        in_cluster = unsigned(cluster_position(0)), unsigned(cluster_position(1))
        indices = (*outer, row * x + in_cluster[0], column * y + in_cluster[1])
        yield tuple(computed_once(position.astype("int32"), "tile_index") for position in indices)


def cluster_turns(team: Expr, teams: int) -> tuple[Any, Expr]:
    """A variable that holds the number of this team's first cluster-sized tile, and the distance to each next one."""
    team = unsigned(as_team(team, as_int(teams, "teams")))
    x = T.get_cluster_dims()[0]
    blocks = current_trace("tiles").launch.grid_extents[0]
    clusters = computed_once(unsigned(blocks if current_target().is_amd else ptx.GRID_BLOCKS()) // x, "clusters")
    return variable("next_tile", unsigned(T.get_block_binding(0) // x) + team * clusters, "uint32"), teams * clusters


def tile_in_bands(index: Expr, rows: Expr, columns: Expr, band_rows: Expr) -> tuple[Expr, Expr]:
    """The (row, column) of the `index`th cluster-sized tile. `band_rows` counts blocks' tiles."""
    if isinstance(band_rows, int):
        as_int(band_rows, "band_rows")
    height = unsigned(T.ceildiv(band_rows, T.get_cluster_dims()[0]))

    def over_height(in_band: Expr, its_height: Expr) -> Expr:
        of_last_band = reciprocal(T.truncmod(rows, T.max(height, unsigned(1))))
        return quotient(in_band, its_height, T.if_then_else(its_height == height, reciprocal(height), of_last_band))

    return banded_tile(index, rows, columns, height, _minimum, quotient, over_height)


def _minimum(first: Expr, second: Expr) -> Expr:
    return computed_once(tvm.tirx.min(first, second), "band_height")
