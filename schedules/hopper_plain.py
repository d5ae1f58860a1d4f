"""The kernels worth trying on Hopper for 16 and 32-bit operands. Each won somewhere on an H100."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

from tl_mma.schedules.hopper_quantised import Shape
from tl_mma.schedules.matmul_problem import FEW_ROWS, FORMS, MatmulProblem

_SOME_ROWS = 2048
_SMALL_OUTPUT = 8e6  # elements: a third of L2
_LONG_EPILOGUE = 10  # in the units of epilogue_cost
_SMALL_WEIGHT = 8e6  # elements: up to here, starting and ending take about as long as reading it
# Beyond both of these, blocks drift too far apart for L2 to share their tiles, unless they ask it for little.
_LONG_K, _MANY_SUMS_PER_SM = 4096, 12 * 128 * 256
_ALONE, _PAIR, _PAIR_ACROSS = (1, 1, 1), (2, 1, 1), (1, 2, 1)

# The clusters of each (tile, swap_ab). L2 cannot feed narrow tiles unless clusters share them.
_FOR_ANY_ROUNDS = {
    ((128, 128), False): (_ALONE, _PAIR),
    ((128, 128), True): (_ALONE, _PAIR_ACROSS),
    ((128, 256), False): (_ALONE, _PAIR),
    ((128, 256), True): (_ALONE,),
    ((192, 128), True): (_PAIR_ACROSS,),
    ((192, 192), False): (_ALONE,),
    ((192, 192), True): (_ALONE,),
    ((256, 160), False): (_ALONE,),
    ((256, 160), True): (_ALONE,),
}
_FOR_ONE_ROUND = {
    ((64, 64), False): (_PAIR, (4, 1, 1), (2, 2, 2)),
    ((64, 64), True): ((1, 3, 1),),
    ((64, 128), False): (_ALONE, _PAIR, (3, 1, 1), (2, 4, 1), (4, 2, 1), (2, 1, 2), (2, 2, 2), (4, 1, 2)),
    ((64, 128), True): (_PAIR_ACROSS, (1, 3, 1), (4, 2, 1), (1, 2, 2), (4, 1, 2)),
    ((64, 256), False): ((3, 1, 1), (4, 1, 1), (2, 4, 1)),
    ((64, 256), True): (_PAIR_ACROSS, (4, 1, 1)),
    ((128, 64), False): (_PAIR,),
    ((128, 128), False): ((2, 2, 2), (1, 4, 2)),
    ((128, 128), True): ((1, 4, 1),),
}
_FOR_MISALIGNED_ROWS = {  # each asks L2 for two lines, so even large tiles need sharing
    ((64, 256), True): ((4, 1, 2),),
    ((128, 128), False): ((2, 4, 1), (4, 2, 1)),
    ((128, 256), False): ((4, 1, 1),),
    ((128, 256), True): ((2, 2, 1),),
    ((192, 128), False): ((1, 4, 1),),
    ((192, 128), True): ((2, 4, 1),),
    ((192, 192), False): (_PAIR_ACROSS,),
    ((192, 192), True): (_PAIR, _PAIR_ACROSS),
    ((256, 160), False): (_PAIR, _PAIR_ACROSS),
    ((256, 160), True): (_PAIR_ACROSS,),
}
_IN_PARTITIONS = ((128, 128), False, _ALONE), ((64, 128), True, (4, 2, 1)), ((128, 256), True, _PAIR_ACROSS)


def _narrowed(tile: tuple[int, int], **fields: Any) -> Shape:
    return tile, {"tile_width": tile[1], **fields}, False


def shapes(problem: MatmulProblem) -> Iterator[Shape]:
    """The tallest tile has no registers to spare for an epilogue's matrix."""
    return (each for each in _shapes(problem) if each[0][0] < 256 or not problem.reads_matrix)


def _shapes(problem: MatmulProblem) -> Iterator[Shape]:
    if problem.m <= FEW_ROWS:
        yield from _few_rows(problem)
    elif problem.m <= _SOME_ROWS:
        yield from _some_rows(problem)
    if problem.m > FEW_ROWS:
        yield from _many_tiles(problem)
    if problem.m > FEW_ROWS and problem.misalignment:
        for (tile, swap), clusters in _FOR_MISALIGNED_ROWS.items():
            yield from (_in_clusters(problem, tile, cluster, swap) for cluster in clusters)
    for parts in 8, 32:  # few tiles and a long K
        if parts <= problem.most_k_partitions:
            yield (64, 64), {"num_k_partitions": parts}, True


def _prefetch(problem: MatmulProblem) -> dict[str, int]:
    """It pays as far as memory is the limit, and beyond a small part of B it would hold up the first loads of A."""
    if problem.batch > 1:
        return {}
    if problem.m <= FEW_ROWS:  # more would slow a model's decoding step
        return {"prefetch_kib": 24}
    kib = min(72, max(12, 8000 // problem.m), problem.n // 80, problem.n * problem.k // 450_000)
    return {"prefetch_kib": max(2, kib), "pdl_level": 1}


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
    for table in _FOR_ANY_ROUNDS, _FOR_ONE_ROUND:
        for (tile, swap), clusters in table.items():
            suited = (each for each in clusters if table is _FOR_ANY_ROUNDS or _at_once(problem, tile, each, swap))
            yield from (_in_clusters(problem, tile, cluster, swap) for cluster in suited)
    if FORMS[problem.form].promotes:  # its sums take twice the registers
        yield _narrowed((128, 64), **_prefetch(problem))
    for tile, swap, cluster in _IN_PARTITIONS:
        most = min(8, problem.most_k_partitions, _at_once(problem, tile, cluster, swap))
        for parts in range(max(2, most - 2), most + 1):
            yield _in_clusters(problem, tile, cluster, swap, num_k_partitions=parts)


def _in_clusters(
    problem: MatmulProblem, tile: tuple[int, int], cluster: tuple[int, int, int], swap: bool, **fields: Any
) -> Shape:
    """Blocks that share tiles keep in step, and gain from every stage. Others would drift apart in a deep ring."""
    sharers = cluster[0] * cluster[1]
    fields["most_stages"] = 6 if sharers == 1 else 9 if math.prod(cluster) == 2 else 13
    if problem.m <= _SOME_ROWS:
        # L2 merges the requests of neighbours: for the operand that a cluster does not share, or else for the weights.
        is_lopsided = cluster[0] != cluster[1] and _at_once(problem, tile, cluster, swap)
        fields["band_rows"] = cluster[0] if (cluster[0] > cluster[1] if is_lopsided else swap) else 64
    fields |= {"partitioned_multicast": cluster[0] == 1, "stream_b": _streams_b(problem)}
    fields |= {"num_consumer": 3} if tile[0] == 192 else {}
    return _narrowed(tile, cluster_shape=cluster, swap_ab=swap, **fields | _prefetch(problem))


def _streams_b(problem: MatmulProblem) -> bool:
    """A large output would push a streamed B out of L2 before all the tiles that need it had read it."""
    is_small = problem.batch == 1 and problem.m * problem.n <= _SMALL_OUTPUT
    return problem.m <= _SOME_ROWS and (is_small or 2 * problem.m <= problem.k)


def _at_once(problem: MatmulProblem, tile: tuple[int, int], cluster: tuple[int, int, int], swap: bool) -> int:
    """How many times over the problem's tiles fit on the GPU."""
    rows, columns = (problem.m, problem.n)[:: -1 if swap else 1]
    clusters = problem.batch * -(-rows // (tile[0] * cluster[0])) * -(-columns // (tile[1] * cluster[1]))
    return problem.chip.resident_clusters(math.prod(cluster)) // clusters


def _many_tiles(problem: MatmulProblem) -> Iterator[Shape]:
    """A tile and its transpose, alone or in pairs, each fit a shape differently."""
    results, is_mid = FORMS[problem.form].results, problem.m <= _SOME_ROWS
    widest = 128, 256 // results
    yield widest, {"cluster_shape": _PAIR, "stream_b": False, **_prefetch(problem)}, False  # it compiles sooner
    swaps = (False,) if problem.n % 8 else (False, True)  # threads write rows that TMA cannot, and slowly if transposed
    is_long = problem.k > _LONG_K and problem.m * problem.n * results > _MANY_SUMS_PER_SM * problem.chip.num_sms
    yield from (_in_clusters(problem, widest, _PAIR, swap) for swap in swaps)
    if not (is_mid or is_long):
        yield _in_clusters(problem, widest, _ALONE, swaps[-1])
    # A narrow tile draws more power, and pays only where the epilogue is much of the work.
    widths: tuple[int, ...] = (192 // results,)
    if problem.reads_matrix:  # beside a wider tile's sums it would spill, and take up to twice as long
        widths, swaps = (128 // results,) * (problem.k <= 1024), (False,)
    elif results == 1 and problem.epilogue_cost >= _LONG_EPILOGUE and problem.k <= 1024:
        widths = (128,)  # a wider tile leaves it so few registers that a short K cannot hide it
    for width, cluster, swap in product(widths, (_PAIR, _ALONE), swaps):
        drifts = cluster == _ALONE and (is_long or (swap and not is_mid and problem.k > _LONG_K / 2))
        if not drifts and not _at_once(problem, (128, width), _ALONE, swap):  # a lone tile leaves a consumer idle
            yield _in_clusters(problem, (128, width), cluster, swap, ping_pong=True, hides_store=problem.k > 256)
    if not is_mid:  # for a narrow N, or a form whose stages are large
        yield from (_in_clusters(problem, (128, width), _ALONE, False) for width in (128, 64)[results - 1 :])
        yield _in_clusters(problem, (128, 128), (1, 1, 2), False)
