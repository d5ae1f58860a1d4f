"""The kernels worth trying on Hopper when an operand with unaligned rows is read in place."""

from collections.abc import Iterator
from typing import Any

from tl_mma.schedules.chips import KIB
from tl_mma.schedules.hopper_quantised import Shape
from tl_mma.schedules.matmul_problem import FEW_ROWS, FORMS, MatmulProblem

_NARROWEST = 16  # such a tile has one width, and two blocks share an SM
_SOME, _ANY = 1024, 2**31
_ALONE, _PAIR = (1, 1, 1), (1, 2, 1)
# (tile, the columns that it suits, clusters). A step takes 16 loads however short it is, so narrow tiles have long
# ones. Each shifted row asks L2 for two lines, so those rows are the ones that a pair mostly shares.
_TILES = (
    ((64, _NARROWEST, 128), range(1, 17), ((1, 1, 2), (1, 1, 4), (1, 1, 8))),
    ((64, 64, 128), range(17, 257), (_ALONE, (1, 1, 2), (1, 1, 3), (1, 1, 4))),
    ((128, 64, 128), range(17, 65), (_ALONE, (1, 1, 4))),
    ((64, 128, 128), range(65, _SOME), (_ALONE, (1, 1, 2))),
    ((128, 128, 128), range(65, 129), (_ALONE,)),
    ((128, 128, 64), range(65, _SOME), ((1, 1, 2), (1, 1, 3), (1, 1, 4), (1, 1, 8))),
    ((128, 128, 64), range(129, _ANY), (_PAIR, (1, 2, 2))),
    ((128, 256, 64), range(129, _ANY), (_ALONE, (2, 1, 1), (1, 1, 2))),
    ((128, 256, 64), range(257, _ANY), (_PAIR, (1, 2, 2))),
    ((192, 192, 64), range(193, _ANY), (_ALONE, _PAIR)),
)
_PARTITIONED = (  # for few tiles and a long K
    ((128, 128, 64), range(65, 129), _ALONE),
    ((128, 256, 64), range(129, _ANY), _ALONE),
    ((192, 192, 64), range(257, _ANY), _PAIR),
)


def shapes(problem: MatmulProblem) -> Iterator[Shape]:
    _, columns = _extents(problem)
    for tile, suited, clusters in _TILES:
        if columns in suited:
            yield from (_shape(problem, tile, cluster) for cluster in clusters)
    for tile, suited, cluster in _PARTITIONED:
        if columns in suited:
            counts = (parts for parts in (2, 3, 4, 5, 6, 7, 8, 10, 12, 16) if parts <= problem.most_k_partitions)
            yield from (_shape(problem, tile, cluster, num_k_partitions=parts) for parts in counts)


def _extents(problem: MatmulProblem) -> tuple[int, int]:
    """The rows that are read in place, and the columns that they multiply."""
    return (problem.n, problem.m) if FORMS[problem.form].shifted == "b" else (problem.m, problem.n)


def _shape(problem: MatmulProblem, tile: tuple[int, int, int], cluster: tuple[int, int, int], **fields: Any) -> Shape:
    (rows, columns), half_sm = _extents(problem), tile[1] == _NARROWEST
    fields |= {
        "cluster_shape": cluster,
        "num_consumer": tile[0] // 64,
        "swap_ab": FORMS[problem.form].shifted == "b",
        "tile_width": 0 if half_sm else tile[1],
        "blocks_per_sm": 1 + half_sm,
        "stream_b": columns <= tile[1] * cluster[1] or tile[1] <= FEW_ROWS,
        "prefetch_kib": 16,
    }
    if columns <= FEW_ROWS:  # memory is the limit, and would idle during the copy
        kib_per_sm = 2 * rows * problem.k // KIB // problem.chip.num_sms
        fields["prefetch_kib"] = min(max(32, kib_per_sm // 32 * 8), 56 if half_sm else 160)
    return tile, fields, half_sm
