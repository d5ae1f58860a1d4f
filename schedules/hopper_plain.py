"""The kernels worth trying on Hopper for 16 and 32-bit operands. Each won somewhere on an H100."""

import math
from collections.abc import Iterator
from typing import Any

from tl_mma.schedules.hopper_quantised import Shape
from tl_mma.schedules.matmul_problem import FEW_ROWS, FORMS, MatmulProblem

_SOME_ROWS = 2048
_LONG_EPILOGUE, _MATRIX_INPUT = 10, 6  # in the units of epilogue_cost
_NARROW_TILE = 128 * 88  # elements of the output, for each SM
_SMALL_WEIGHT = 8e6  # elements: up to here, starting and ending take about as long as reading it

# (tile, cluster, swap_ab, the most stages). L2 cannot feed narrow tiles unless clusters share them. Those blocks keep
# in step, and gain from every stage. Others share only through L2, and lose by a deep ring, in which they drift apart.
_FOR_ANY_ROUNDS = (
    ((128, 128), (1, 1, 1), False, 6),
    ((128, 128), (2, 1, 1), False, 9),
    ((128, 128), (1, 4, 1), False, 9),
    ((128, 256), (1, 1, 1), False, 6),
    ((192, 192), (1, 1, 1), False, 6),
    ((128, 128), (1, 1, 1), True, 6),
    ((128, 128), (1, 2, 1), True, 9),
    ((128, 256), (1, 1, 1), True, 6),
    ((192, 128), (1, 2, 1), True, 6),
    ((192, 192), (1, 1, 1), True, 6),
    ((256, 160), (1, 1, 1), True, 5),
    ((256, 160), (1, 2, 1), True, 5),
)
_FOR_ONE_ROUND = (
    ((64, 64), (2, 1, 1), False, 13),
    ((64, 128), (1, 1, 1), False, 6),
    ((64, 128), (2, 1, 1), False, 13),
    ((64, 128), (2, 4, 1), False, 13),
    ((64, 128), (4, 2, 1), False, 13),
    ((64, 128), (2, 1, 2), False, 13),
    ((64, 128), (4, 1, 2), False, 13),
    ((128, 64), (2, 1, 1), False, 13),
    ((128, 64), (1, 1, 4), False, 6),
    ((128, 128), (2, 4, 1), False, 13),
    ((128, 128), (2, 2, 2), False, 13),
    ((64, 128), (1, 4, 1), True, 13),
    ((64, 128), (1, 2, 2), True, 13),
    ((128, 128), (1, 4, 1), True, 13),
)
_IN_PARTITIONS = ((128, 128), (1, 1, 1), False, 6), ((64, 128), (4, 2, 1), True, 13)


def _narrowed(tile: tuple[int, int], **fields: Any) -> Shape:
    return tile, {"tile_width": tile[1], **fields}, False


def shapes(problem: MatmulProblem) -> Iterator[Shape]:
    if problem.m <= FEW_ROWS:
        yield from _few_rows(problem)
    elif problem.m <= _SOME_ROWS:
        yield from _some_rows(problem)
    if problem.m > FEW_ROWS:
        yield from _many_tiles(problem)
    for parts in 8, 32:  # few tiles and a long K
        if parts <= problem.most_k_partitions:
            yield (64, 64), {"num_k_partitions": parts}, True


def _prefetch(problem: MatmulProblem) -> dict[str, int]:
    """With many rows, more would hold up the first loads of A. With few, it would slow a model's decoding step."""
    many_rows_kib = 16 if problem.n * problem.k > _SMALL_WEIGHT / 2 else 8
    kib = 24 if problem.m <= FEW_ROWS else 32 if problem.m <= 128 else many_rows_kib
    return {"prefetch_kib": kib} if problem.batch == 1 else {}


def _few_rows(problem: MatmulProblem) -> Iterator[Shape]:
    """Memory-bound: M becomes the instruction's N, and blocks split K until all SMs are reading."""
    width, tiles_per_sm = 16 if problem.m <= 16 else 64, problem.batch * problem.n / 64 / problem.chip.num_sms
    # The next kernel starts up beside this one, and fetches its first weights while this one drains.
    ahead: dict[str, Any] = {"pdl_level": 1, **(_prefetch(problem) or {"prefetch_steps": 5})}
    # With more than half as many tiles as SMs, a split K would leave the next kernel no room.
    is_between = 0.5 < tiles_per_sm <= 2 and problem.batch == 1 and not FORMS[problem.form].promotes
    in_strips = is_between and (tiles_per_sm > 0.7 or problem.n * problem.k > _SMALL_WEIGHT)
    if in_strips:  # each SM takes one strip of B, as wide as that needs
        yield _narrowed((64, 64 if tiles_per_sm <= 1 else 128), **ahead)
    whole = (tiles_per_sm > 0.7 or is_between or problem.k <= 512 or problem.batch_invariant) and not in_strips
    splits = not (is_between and problem.k_major[1])
    for blocks, suits in (1, whole), (2, splits), (3, splits and width == 64), (4, tiles_per_sm <= 0.25):
        fields = {"prefetch_steps": 1} | ahead | {"swap_ab": True, "blocks_per_sm": 2, "cluster_shape": (1, 1, blocks)}
        if suits:
            yield (64, width), fields, True
    if width == 64 and tiles_per_sm <= 0.5:
        yield (64, 64), ahead | {"swap_ab": True, "cluster_shape": (1, 1, 2)}, False


def _some_rows(problem: MatmulProblem) -> Iterator[Shape]:
    """There are only a round or two of tiles, so their number must come close to a multiple of the SMs."""
    for entry in (*_FOR_ANY_ROUNDS, *_FOR_ONE_ROUND):
        tile, cluster, swap, stages = entry
        if entry in _FOR_ONE_ROUND and not _at_once(problem, tile, cluster, swap):
            continue
        if _starves(problem, tile, cluster):
            continue
        fields = _prefetch(problem) | ({"num_consumer": 3} if tile[0] == 192 else {})
        if swap and cluster[:2] == (1, 1):  # neighbours then read the same weights, which leave memory only once
            fields["band_rows"] = 1
        yield _narrowed(tile, cluster_shape=cluster, swap_ab=swap, most_stages=stages, **fields)
    if FORMS[problem.form].promotes:  # its sums take twice the registers
        yield _narrowed((128, 64), **_prefetch(problem))
    for tile, cluster, swap, stages in _IN_PARTITIONS:
        most = min(8, problem.most_k_partitions, _at_once(problem, tile, cluster, swap))
        fields = _prefetch(problem) | {"swap_ab": swap, "most_stages": stages, "partitioned_multicast": not swap}
        for parts in range(max(2, most - 2), most + 1):
            yield _narrowed(tile, cluster_shape=cluster, num_k_partitions=parts, **fields)


def _starves(problem: MatmulProblem, tile: tuple[int, int], cluster: tuple[int, int, int]) -> bool:
    """Whether narrow tiles in several rows would ask too much of L2. That costs more than the model says."""
    if cluster == (2, 1, 1) and math.prod(tile) < 128 * 128:
        return problem.m > 2 * tile[0]
    is_narrow = problem.batch * problem.m * problem.n <= problem.chip.num_sms * _NARROW_TILE
    return math.prod(cluster) <= 2 and is_narrow and problem.m > 256 * cluster[0] and problem.k > 2048


def _at_once(problem: MatmulProblem, tile: tuple[int, int], cluster: tuple[int, int, int], swap: bool) -> int:
    """How many times over the problem's tiles fit on the GPU."""
    rows, columns = (problem.m, problem.n)[:: -1 if swap else 1]
    clusters = problem.batch * -(-rows // (tile[0] * cluster[0])) * -(-columns // (tile[1] * cluster[1]))
    return problem.chip.resident_clusters(math.prod(cluster)) // clusters


def _many_tiles(problem: MatmulProblem) -> Iterator[Shape]:
    results, pair = FORMS[problem.form].results, {"cluster_shape": (2, 1, 1)}
    fields, is_mid = {"stream_b": False, **_prefetch(problem)}, problem.m <= _SOME_ROWS
    yield (128, 256 // results), pair | fields, False  # one width compiles in half the time
    yield _narrowed((128, 256 // results), partitioned_multicast=False, **pair, **fields | {"stream_b": is_mid})
    # A narrow tile draws more power, and pays only where the epilogue is much of the work.
    widths: tuple[int, ...] = (192 // results,)
    if results == 1 and problem.epilogue_cost >= _LONG_EPILOGUE and problem.k <= 2048:
        widths = (128,)  # a wider tile leaves it so few registers that a short K cannot hide it
    elif results == 1 and problem.epilogue_cost >= _LONG_EPILOGUE + _MATRIX_INPUT:
        widths = ()
    for width in widths:
        if not _at_once(problem, (128, width), (1, 1, 1), False):  # with one tile, a consumer would have no partner
            yield from (_narrowed((128, width), ping_pong=True, **each, **fields) for each in (pair, {}))
    if not is_mid:  # for a narrow N, or a form whose stages are large
        yield from (_narrowed((128, width), most_stages=6, **fields) for width in (128, 64)[results - 1 :])
        yield _narrowed((128, 128), cluster_shape=(1, 1, 2), **fields)
