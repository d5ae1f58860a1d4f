"""The kernels worth trying on Hopper for 16 and 32-bit operands. Each won somewhere on an H100."""

from collections.abc import Iterator
from typing import Any

from tl_mma.schedules.hopper_quantised import Shape
from tl_mma.schedules.matmul_problem import FEW_ROWS, FORMS, MatmulProblem

_SOME_ROWS = 2048
_LONG_EPILOGUE, _MATRIX_INPUT = 10, 6  # in the units of epilogue_cost
_WORKSPACE_FRACTION = 2  # partial sums may take half of what the operands do

# (tile, cluster, swap_ab, the most stages). Blocks that share tiles keep in step, and gain from every stage. Others
# share only through L2, and lose by a deep ring, in which they drift apart.
_FOR_SOME_ROWS = (
    ((64, 128), (1, 1, 1), False, 6),
    ((64, 128), (2, 1, 1), False, 13),
    ((128, 64), (1, 1, 1), False, 8),
    ((128, 128), (1, 1, 1), False, 6),
    ((128, 128), (2, 1, 1), False, 9),
    ((128, 128), (2, 2, 1), False, 9),
    ((128, 128), (1, 1, 2), False, 7),
    ((128, 128), (1, 1, 3), False, 7),
    ((128, 128), (2, 1, 2), False, 7),
    ((128, 256), (1, 1, 1), False, 6),
    ((192, 192), (1, 1, 1), False, 6),
    ((64, 128), (1, 1, 2), True, 9),
    ((128, 128), (1, 2, 1), True, 7),
    ((128, 256), (1, 1, 1), True, 5),
    ((192, 192), (1, 1, 1), True, 6),
    ((256, 192), (1, 1, 1), True, 5),
)


def _narrowed(tile: tuple[int, int], **fields: Any) -> Shape:
    return tile, {"tile_width": tile[1], **fields}, False


def shapes(problem: MatmulProblem) -> Iterator[Shape]:
    if problem.m <= FEW_ROWS:
        yield from _few_rows(problem)
    elif problem.m <= _SOME_ROWS:
        yield from _some_rows(problem)
    if problem.m > FEW_ROWS:
        yield from _many_tiles(problem)
    for parts in (8, 32) if FORMS[problem.form].results == 1 else ():  # few tiles and a long K
        workspace_bytes = 4 * parts * problem.m * problem.n
        if workspace_bytes <= (problem.m + problem.n) * problem.k * problem.dtype.bits // 8 // _WORKSPACE_FRACTION:
            yield (64, 64), {"num_k_partitions": parts}, True


def _few_rows(problem: MatmulProblem) -> Iterator[Shape]:
    """Memory-bound: M becomes the instruction's N, and blocks split K until all SMs are reading."""
    width, tiles_per_sm = 16 if problem.m <= 16 else 64, problem.batch * problem.n / 64 / problem.chip.num_sms
    # Or each SM takes one strip of B, as wide as that needs.
    in_strips = 0.56 < tiles_per_sm <= 2 and problem.batch == 1 and not FORMS[problem.form].promotes
    whole = (tiles_per_sm > 0.7 or problem.k <= 512 or problem.batch_invariant) and not in_strips
    for blocks, suits in (1, whole), (2, True), (3, width == 64), (4, tiles_per_sm < 0.17):
        # The next kernel starts up beside this one, and fetches its first weights while this one drains.
        fields = {"swap_ab": True, "prefetch_steps": 5, "blocks_per_sm": 2, "cluster_shape": (1, 1, blocks)}
        if suits:
            yield (64, width), fields | {"pdl_level": 2 if (width, blocks) == (16, 4) else 1}, True
    if width == 64 and tiles_per_sm <= 0.5:
        yield (64, 64), {"swap_ab": True, "cluster_shape": (1, 1, 2)}, False
    if in_strips:
        yield _narrowed((64, 64), prefetch_steps=6) if tiles_per_sm <= 1 else _narrowed((64, 128), prefetch_steps=4)


def _some_rows(problem: MatmulProblem) -> Iterator[Shape]:
    """There are only a round or two of tiles, so their number must come close to a multiple of the SMs."""
    for tile, cluster, swap, stages in _FOR_SOME_ROWS:
        fields = {"num_consumer": 3} if tile[0] == 192 else {}
        if swap and cluster == (1, 1, 1):  # neighbours then read the same weights, which leave memory only once
            fields["band_rows"] = 1
        yield _narrowed(tile, cluster_shape=cluster, swap_ab=swap, most_stages=stages, **fields)
    if problem.m <= 256:  # with more rows of tiles, each pair reads too much of A
        yield _narrowed((128, 64), cluster_shape=(2, 1, 1))


def _many_tiles(problem: MatmulProblem) -> Iterator[Shape]:
    results, pair = FORMS[problem.form].results, {"cluster_shape": (2, 1, 1)}
    yield (128, 256 // results), pair | {"stream_b": False}, False  # one width compiles in half the time
    yield _narrowed((128, 256 // results), stream_b=False, **pair)
    # A narrow tile draws more power, and pays only where the epilogue is much of the work.
    widths: tuple[int, ...] = (192 // results,)
    if results == 1 and problem.epilogue_cost >= _LONG_EPILOGUE and problem.k <= 2048:
        widths = (128,)  # a wider tile leaves it so few registers that a short K cannot hide it
    elif results == 1 and problem.epilogue_cost >= _LONG_EPILOGUE + _MATRIX_INPUT:
        widths = ()
    for width in widths:
        yield from (_narrowed((128, width), ping_pong=True, stream_b=False, **each) for each in (pair, {}))
    if problem.m > _SOME_ROWS:  # for a narrow N, or a form whose stages are large
        yield from (_narrowed((128, width), stream_b=False, most_stages=6) for width in (128, 64))
        yield _narrowed((128, 128), stream_b=False, cluster_shape=(1, 1, 2))
