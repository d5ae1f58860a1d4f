"""Which kernels one weight gets, so that a server whose M keeps changing compiles only a handful."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from statistics import fmean, median

from tl_mma.schedules.matmul_problem import FEW_ROWS, MatmulProblem

Predict = Callable[[MatmulProblem], Mapping[Hashable, float]]  # the least time of each kernel that suits a problem

_MOST_KERNELS = 6  # for more than a few rows; up to 16 rows and up to 64 get one more each
# An M gets a further kernel if it would lose the larger of these shares, or the smaller and this long as well.
_LOSSES, _LOSS_US = (0.015, 0.05), 1.0
_WORTH_A_KERNEL = 0.002  # of the mean time
_SAMPLE_ROWS = (104, 184, 304, 472, 680, 920, 1700, 6000)
_UNSUITED_US = 1e30  # where a kernel is no candidate


def default_index(problem: MatmulProblem, ranked: Sequence[tuple[float, Hashable]], predict: Predict) -> int:
    """Which (time, kernel), fastest first, to use. It does not depend on what the process has compiled before."""
    few = (16 if problem.m <= 16 else FEW_ROWS,), 1
    rows, most = (_SAMPLE_ROWS, _MOST_KERNELS) if problem.m > FEW_ROWS else few
    best_us = ranked[0][0]
    limit_us = best_us + median((_LOSS_US, *(share * best_us for share in _LOSSES)))
    close = [kernel for us, kernel in ranked if us <= limit_us]
    shared = _cover(replace(problem, m=1), rows, most, predict) if len(set(close)) > 1 else ()
    return next((index for index, kernel in enumerate(close) if kernel in shared), 0)


@lru_cache(maxsize=1024)
def _cover(weight: MatmulProblem, rows: tuple[int, ...], most: int, predict: Predict) -> frozenset[Hashable]:
    """From the best kernel of every sample, keep dropping the one that is missed least."""
    tables = [predict(replace(weight, m=m)) for m in rows]
    leaders = dict.fromkeys(kernel for table in tables for kernel in sorted(table, key=table.__getitem__)[:2])
    chosen = [(kernel, [math.log(table.get(kernel, _UNSUITED_US)) for table in tables]) for kernel in leaders]

    def loss(kernels: list[tuple[Hashable, list[float]]]) -> float:
        return fmean(map(min, zip(*(logs for _, logs in kernels), strict=True)))

    while len(chosen) > 1:
        fewer = min(([each for each in chosen if each is not dropped] for dropped in chosen), key=loss)
        if len(chosen) <= most and loss(fewer) > loss(chosen) + _WORTH_A_KERNEL:
            break
        chosen = fewer
    return frozenset(kernel for kernel, _ in chosen)
