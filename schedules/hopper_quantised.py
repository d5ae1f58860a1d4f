"""The configs worth trying on Hopper for 8-bit operands, 4-bit weights and groups. Each won somewhere on an H100."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tl_mma.layouts.int4 import BLOCK_K
from tl_mma.schedules.matmul_problem import FORMS, MatmulProblem

if TYPE_CHECKING:
    from tl_mma.schedules.matmul_config import MatmulConfig

Shape = tuple[tuple[int, ...], dict[str, Any], bool]  # a tile, other fields, and whether it takes half an SM
_STREAMED_WEIGHTS = 200_000_000  # beyond this many, evicting them first cost more than it gained


def may_end_in_halves(config: "MatmulConfig") -> bool:
    """Whether tiles of two passes are cut in two, in a last round that would leave half of the SMs without work."""
    plain = not (config.swap_ab or config.ping_pong) and config.cluster_shape[1] == config.k_splits == 1
    rules: Any = config.rules
    return plain and config.instruction == "wgmma" and rules.column_passes(config) == 2


def multiplies_by_warps(config: "MatmulConfig") -> bool:
    """Whether 4-bit weights meet so few rows that mma.sync takes fewer instructions than wgmma and its descriptors."""
    is_narrowest = config.block_tile_shape[:2] == (64 * config.consumers_per_tile, 8)
    return is_narrowest and bool(config.operands.int4_groups) and config.mma_shape is None


def shapes(problem: MatmulProblem) -> Iterator[Shape]:
    if problem.groups:
        return _grouped(problem)
    return _int4(problem) if FORMS[problem.form].int4_groups else _eight_bit(problem)


def _split(blocks: int, **fields: Any) -> dict[str, Any]:
    return {"cluster_shape": (1, 1, blocks), **fields}


def _few_rows(tile: tuple[int, ...], **fields: Any) -> Iterator[Shape]:
    """M is the instruction's N. Two blocks share an SM, and a cluster splits K until all of them are reading."""
    for blocks in (1, 2, 4):
        yield tile, _split(blocks, swap_ab=True, blocks_per_sm=2, **fields), True


def _grouped(problem: MatmulProblem) -> Iterator[Shape]:
    """Blocks drift apart, so a weight must stay in L2 until every tile of its group has read it."""
    if problem.dtype.bits == 8:  # a thread holds few rows' scales only if they lie along the instruction's M
        yield (128, 256), {"stream_b": False}, False
        yield (128, 128), {"stream_b": False, "cluster_shape": (1, 2, 1), "ping_pong": True}, False
        yield (128, 128), {"stream_b": False}, False
        return
    streams = problem.m <= 96 * problem.groups and problem.groups * problem.n * problem.k <= _STREAMED_WEIGHTS
    yield (128, 128), {"swap_ab": True, "stream_b": streams, "ping_pong": True}, False
    is_deep = 256 < problem.k <= 4096  # with a longer K, blocks would drift further apart in a deeper ring
    yield (128, 192), {"swap_ab": True, "stream_b": False, "ping_pong": True, "hides_store": is_deep}, False
    yield (128, 256), {"swap_ab": True, "stream_b": False}, False


def _int4(problem: MatmulProblem) -> Iterator[Shape]:
    width = next((each for each in (8, 16, 32, 64) if problem.m <= each), 128)
    if width <= 32:
        yield from _few_rows((64, width, BLOCK_K), prefetch_steps=1, most_stages=6)
        if width == 8:  # with more tiles than SMs, this still leaves room for the next kernel to start up
            yield (128, width, BLOCK_K), {"swap_ab": True, "prefetch_steps": 2}, True
        return
    fields = {"swap_ab": True, "prefetch_steps": 1, "stream_b": problem.m <= width}
    for rows, blocks in (128, 1), (128, 2), (128, 3), (64, 1), (64, 2), (64, 4):
        yield (rows, width, BLOCK_K), _split(blocks, **fields), False


def _eight_bit(problem: MatmulProblem) -> Iterator[Shape]:
    if problem.m <= 16:
        yield from _few_rows((64, 16), prefetch_steps=5)
    elif problem.m <= 128:
        yield from _few_rows((64, 64), prefetch_steps=5, pdl_level=1)
    if problem.m > 64:
        fields = {"stream_b": problem.m <= 1024}
        yield from (((128, width), fields, False) for width in (256, 192, 128, 64))
        yield (128, 64), _split(2, **fields), False
        yield (128, 32), _split(2, prefetch_steps=4, blocks_per_sm=2, **fields), True
