"""The kernels worth trying on Hopper when an operand with unaligned rows is read in place."""

from collections.abc import Iterator
from typing import Any

from tl_mma.schedules.hopper_quantised import Shape
from tl_mma.schedules.matmul_problem import FEW_ROWS, FORMS, MatmulProblem

_NARROWEST = 16
# Clusters by tile. A step takes 8 loads however short it is, so narrow tiles have long ones. Shifted rows take L2
# three times as long as others do, so they are the ones that a cluster shares.
_CLUSTERS = {
    (64, 16, 128): ((1, 1, 2), (1, 1, 4), (1, 1, 8)),
    (128, 16, 128): ((1, 1, 1), (1, 1, 2)),
    (64, 64, 128): ((1, 1, 1), (1, 1, 2), (1, 1, 4)),
    (128, 64, 128): ((1, 1, 1), (1, 1, 4)),
    (64, 128, 128): ((1, 1, 1),),
    (128, 128, 128): ((1, 1, 1),),
    (128, 128, 64): ((1, 1, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8), (1, 2, 1), (1, 2, 2)),
    (128, 256, 64): ((1, 1, 1), (1, 2, 1), (1, 2, 2)),
}


def shapes(problem: MatmulProblem) -> Iterator[Shape]:
    swap_ab = FORMS[problem.form].shifted == "b"
    columns = problem.m if swap_ab else problem.n
    widths = next(((each,) for each in (_NARROWEST, FEW_ROWS, 128) if columns <= each), (128, 256))
    for tile, clusters in _CLUSTERS.items():
        half_sm = tile[:2] == (64, _NARROWEST)
        fields: dict[str, Any] = {"swap_ab": swap_ab, "stream_b": columns <= FEW_ROWS, "prefetch_steps": 3}
        fields |= {"tile_width": tile[1] if tile[1] > _NARROWEST else 0, "blocks_per_sm": 1 + half_sm}
        for cluster in clusters:
            if tile[1] in widths and (cluster[1] == 1 or len(widths) > 1):
                yield tile, fields | {"cluster_shape": cluster}, half_sm
