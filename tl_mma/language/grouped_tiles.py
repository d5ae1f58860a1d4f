"""A persistent tile loop over groups of rows whose sizes only the GPU knows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tvm.script.ir_builder import tirx as build

from tl_mma.language.cluster import cluster_position
from tl_mma.language.grid import cluster_turns, tile_in_bands
from tl_mma.language.trace import assign, computed_once, scope, variable
from tl_mma.lowering.emitter import Expr, bind, unsigned, when

_ROW_STEP = 8  # of the instruction's N


@dataclass(frozen=True)
class GroupTile:
    group: Expr
    first_row: Expr
    end_row: Expr  # of the group
    column: Expr  # counted in tiles
    rows: Expr  # from `first_row` to the next tile's


def grouped_tiles(
    ends: Any,
    rows: Expr,
    tile_rows: int,
    columns: Expr,
    *,
    band_rows: Expr = 16,
    team: int = 0,
    teams: int = 1,
    transposed: bool = False,
) -> Iterator[GroupTile]:
    """As `tiles`, where the int32 tensor `ends` gives the row at which each group ends, and each starts a new tile.

    An end is raised to the one before and lowered to `rows`, so every row is in exactly one group whatever `ends`
    holds. The rows after the last end are a further group, numbered `len(ends)`. A cluster stays in one group.

    `transposed` is for a kernel that multiplies rows as the instruction's N. They lie along the cluster's second axis,
    and a group's tiles share them evenly, in multiples of 8.
    """
    axes = (1, 0) if transposed else (0, 1)
    (x, y), (down, across) = (T.get_cluster_dims()[axis] for axis in axes), map(cluster_position, axes)
    groups, columns = ends.shape[0], unsigned(T.ceildiv(columns, y))
    group, start, end = variable("group", -1), variable("group_start", 0), variable("group_end", 0)
    height = variable("group_height", 0, "uint32")  # in clusters' tiles
    index, stride = cluster_turns(team, teams)  # from here on, counted from the group's first tile
    with scope(build.While(T.Or(end[0] < rows, index[0] < height[0] * columns))):
        with when(index[0] >= height[0] * columns):
            assign(index, index[0] - height[0] * columns)
            assign(group, group[0] + 1)
            assign(start, end[0])
            given = T.Select(group[0] < groups, ends[T.min(group[0], groups - 1)], rows)
            assign(end, T.max(start[0], T.min(given, rows)))
            assign(height, (unsigned(end[0] - start[0]) + (tile_rows * x - 1)) // (tile_rows * x))
        with scope(build.If(index[0] < height[0] * columns)), scope(build.Then()):
            row, column = tile_in_bands(bind(index[0], "tile"), bind(height[0], "height"), columns, band_rows)
            assign(index, index[0] + stride)
            pitch = T.int32(tile_rows)
            if transposed:
                unit = height[0] * unsigned(x * _ROW_STEP)
                pitch = bind(((unsigned(end[0] - start[0]) + unit - 1) // unit).astype("int32") * _ROW_STEP, "pitch")
            first_row = start[0] + (row.astype("int32") * x + down) * pitch
            place = group[0], first_row, end[0], column.astype("int32") * y + across, pitch
            yield GroupTile(*(computed_once(value, "in_group") for value in place))
