"""The limits of Blackwell's matmul kernel, and the configs worth trying on it.

A block computes one `block_tile_shape`. Two blocks along M of `cluster_shape` multiply as a pair, and each loads half
of B. `num_consumer` counts the warpgroups that write tiles out.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tl_mma.layouts.checks import require_multiple, require_one_of
from tl_mma.layouts.tmem.atom import COLUMNS
from tl_mma.schedules.chips import KIB
from tl_mma.schedules.hopper_matmul import SLICE_BYTES
from tl_mma.schedules.matmul_problem import FORMS, Form, MatmulProblem

if TYPE_CHECKING:
    from tl_mma.schedules.matmul_config import MatmulConfig

SUM_STAGES = 2  # accumulators in tensor memory
SLICE_COLUMNS = 64  # what a storing warp holds of a tile at a time
_BARRIER_BYTES = KIB
_MAX_STAGES = 16
_MAX_TOTAL_REGISTERS = 64  # a step's sums take as many again

# This model ranks configs by counting work. It has not been fitted to a chip, so its times are not measurements.
_CYCLES_PER_US = 1800
_LOADED_BYTES_PER_CYCLE = 64
_TILE_CYCLES = 1000
_LAUNCH_US, _WORKSPACE_BYTES_PER_US = 3.0, 5e6


def check(config: "MatmulConfig") -> None:
    (tile_m, tile_n, tile_k), (ctas, across, splits), form = (
        config.block_tile_shape,
        config.cluster_shape,
        config.operands,
    )
    unused = {"ping_pong": "always overlaps tiles"} | dict.fromkeys(
        ("prefetch_steps", "prefetch_kib"), "never prefetches"
    )
    for name, reason in unused.items():
        if getattr(config, name):
            raise ValueError(f"{name} is {getattr(config, name)}, but the tcgen05 kernel {reason}; leave it out")
    require_one_of(config.num_consumer, (1, 2), "num_consumer")
    require_one_of(ctas, (1, 2), "M of cluster_shape")
    require_one_of(across, (1, 2, 3, 4), "N of cluster_shape")
    require_one_of(splits, (1,), "K of cluster_shape on tcgen05, which splits K with num_k_partitions,")
    require_one_of(tile_m, (64, 128) if ctas == 1 else (128,), f"M of block_tile_shape, with {ctas} blocks along M,")
    most_columns = COLUMNS // SUM_STAGES // form.results
    if form.promotes:
        most_columns = min(most_columns, _MAX_TOTAL_REGISTERS * 128 * config.num_consumer // tile_m // form.results)
    require_one_of(tile_n, range(16, most_columns + 1, 16), f"N of block_tile_shape for a {config.form} matmul")
    instruction = (tile_m * ctas, tile_n, 256 // config.dtype.bits)
    require_multiple(tile_k, instruction[2], "K of block_tile_shape", "the instruction's K")
    if config.mma_shape not in (None, instruction):
        raise ValueError(f"mma_shape is {config.mma_shape}, but one instruction covers the tile; use {instruction}")


def _memory(fields: dict[str, Any], form: Form, bits: int) -> tuple[int, int]:
    """The bytes of one stage in one block, and of everything but the stages."""
    (tile_m, tile_n, tile_k), ctas = fields["block_tile_shape"], fields["cluster_shape"][0]
    operands = replace(form, block_scaled=False)  # threads read block scales from global memory
    stage_bytes = operands.stage_bytes((tile_m, tile_n // ctas, tile_k), fields["swap_ab"], bits)
    if form.bytes_per_scale:  # each block of a pair has all of B's
        stage_bytes += (tile_m + tile_n) * tile_k // form.bytes_per_scale
    return stage_bytes, _BARRIER_BYTES + 4 * fields["num_consumer"] * SLICE_BYTES


def shared_bytes(config: "MatmulConfig") -> int:
    stage_bytes, other_bytes = _memory(vars(config), config.operands, config.dtype.bits)
    return config.num_pipeline_stages * stage_bytes + other_bytes


def candidates(problem: MatmulProblem, fixed: dict[str, Any]) -> Iterator[dict[str, Any]]:
    form, bits = FORMS[problem.form], problem.dtype.bits
    tiles = [(ctas, tile_n, False) for ctas in (2, 1) for tile_n in (256, 128, 64)]
    if not problem.batch_invariant:  # few rows go on the instruction's N, whose steps are finer
        tiles += [(1, tile_n, True) for tile_n in (16, 32, 64) if problem.m <= tile_n]
    for ctas, tile_n, swap in tiles:
        fields = {"block_tile_shape": (128, tile_n, 1024 // bits), "cluster_shape": (ctas, 1, 1), "swap_ab": swap}
        fields |= {"num_consumer": 2, "k_group_size": 1} | fixed
        stage_bytes, other_bytes = _memory(fields, form, bits)
        stages = min(_MAX_STAGES, (problem.chip.shared_bytes_per_block - other_bytes) // stage_bytes)
        group: Any = fields["k_group_size"]
        for partitions in (1,) if problem.batch_invariant else (1, 4, 16):
            yield {"num_pipeline_stages": max(1, stages // group) * group, "num_k_partitions": partitions} | fields


def _work(config: "MatmulConfig", problem: MatmulProblem) -> tuple[int, int, float, float]:
    """The clusters' tiles, the most that one cluster gets, and the cycles of a K tile's multiplies and of its loads."""
    (tile_m, tile_n, tile_k), (ctas, across, _), bits = config.block_tile_shape, config.cluster_shape, config.dtype.bits
    m, n = (problem.n, problem.m) if config.swap_ab else (problem.m, problem.n)
    tiles = math.ceil(m / tile_m / ctas) * math.ceil(n / tile_n / across) * problem.batch * config.num_k_partitions
    multiplies = len(config.operands.terms) * (tile_k * bits // 256) * tile_n / 2
    loads = _memory(vars(config), config.operands, bits)[0] / _LOADED_BYTES_PER_CYCLE
    return tiles, math.ceil(tiles / problem.chip.resident_clusters(ctas * across)), multiplies, loads


def predict_us(config: "MatmulConfig", problem: MatmulProblem) -> float:
    _, rounds, *step_cycles = _work(config, problem)
    steps, parts = math.ceil(problem.k / config.k_step / config.num_k_partitions), config.num_k_partitions
    cycles = rounds * (steps * config.k_group_size * max(step_cycles) + _TILE_CYCLES)
    adding_us = _LAUNCH_US + 8 * parts * problem.batch * problem.m * problem.n / _WORKSPACE_BYTES_PER_US
    return _LAUNCH_US + cycles / _CYCLES_PER_US + adding_us * (parts > 1)


def explain(config: "MatmulConfig", problem: MatmulProblem) -> str:
    tiles, rounds, multiplies, loads = _work(config, problem)
    return (
        f"{tiles} tiles for {'pairs of blocks' if config.cluster_shape[0] == 2 else 'blocks'}, at most {rounds} for "
        f"each; {config.num_pipeline_stages} stages in {config.shared_bytes // KIB} KiB; by a count of the work, "
        f"{'multiplies' if multiplies >= loads else 'loads'} take longest"
    )
