"""How long Hopper's matmul kernel takes: the slowest of one block's work, memory, L2 and the power limit."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tl_mma.schedules.hopper_quantised import may_end_in_halves, multiplies_by_warps
from tl_mma.schedules.hopper_rates import Rates, rates_for
from tl_mma.schedules.matmul_problem import MatmulProblem

if TYPE_CHECKING:
    from tl_mma.schedules.matmul_config import MatmulConfig

_ADD_PARTITIONS_US = 1.5
_SM_GROUPS = 8


@dataclass(frozen=True)
class Estimate:
    tiles: int
    blocks: int
    rounds: float
    steps: int
    limits_us: dict[str, float]
    total_us: float


def _soft_maximum(values: list[float], sharpness: float) -> float:
    largest = max(values)
    return largest * sum((value / largest) ** sharpness for value in values) ** (1 / sharpness)


def _distinct(draws: float, choices: float) -> float:
    return -choices * math.expm1(-draws / choices)


def _rows_of_tiles(rows: int, tile_rows: int, groups: int) -> tuple[float, float]:
    """How many to expect, and how many Bs they read. Rows fall into groups at random, and each group ends mid-tile."""
    if not groups:
        return math.ceil(rows / tile_rows), 1
    filled = _distinct(rows, groups)
    return max(filled, rows / tile_rows + filled / 2), filled


def _threads_us(config: "MatmulConfig", blocks_per_sm: int, rates: Rates) -> list[float]:
    """The limits on a step that come from promoting sums, dequantising weights or realigning rows."""
    (tile_m, tile_n), form = config.used_tile, config.operands
    blocks = tile_m / 64 / config.consumers_per_tile  # of 64 rows, in each warpgroup
    multiply_us = config.k_step * config.dtype.bits / 256 * tile_n / 2 / rates.cycles_per_us
    if form.int4_groups:
        factor = rates.by_warps_factor if multiplies_by_warps(config) else 1
        return [
            factor * blocks * (rates.dequantise_us + multiply_us / 2),
            factor * blocks_per_sm * tile_m / 64 * rates.dequantise_issue_us,
        ]
    if form.shifted:
        return [blocks * (config.k_step / 64 * rates.realign_us + multiply_us)]
    if form.promotes and config.dtype.bits == 8:
        return [rates.promotion_us + blocks * (multiply_us + tile_n / 2 * rates.promotion_us_per_register)]
    return []


def _straddling_bytes(problem: MatmulProblem, rates: Rates) -> list[float]:
    """What a step's row of A, and of B, costs beyond its own bytes."""
    return [rates.shifted_row_bytes * problem.misalignment * is_k_major for is_k_major in problem.k_major]


def estimate(
    config: "MatmulConfig", problem: MatmulProblem, fits_twice: bool, stages: int, rates: Rates | None = None
) -> Estimate:
    rates = rates or rates_for(problem)
    form, order, element_bytes = config.operands, -1 if config.swap_ab else 1, config.dtype.bits / 8
    (rows, columns), (lefts, rights) = (problem.m, problem.n)[::order], (len(form.left), len(form.right))[::order]
    (tile_m, tile_n), (cluster_m, cluster_n, cluster_k) = config.used_tile, config.cluster_shape
    cluster_blocks, copies = math.prod(config.cluster_shape), problem.batch * config.num_k_partitions
    cluster_rows, right_copies = _rows_of_tiles(rows, tile_m * cluster_m, problem.groups * (not config.swap_ab))
    cluster_columns, left_copies = _rows_of_tiles(columns, tile_n * cluster_n, problem.groups * config.swap_ab)
    if problem.groups and config.swap_ab:  # a group's tiles share its rows evenly
        tile_n = min(tile_n, math.ceil(columns / cluster_columns / cluster_n) + 4)
    unit = 0.5 if may_end_in_halves(config) and not problem.groups else 1  # the least of a tile that a block gets
    cluster_columns = math.ceil(columns / tile_n / unit) * unit if unit < 1 else math.ceil(cluster_columns)
    clusters = math.ceil(copies * math.ceil(cluster_rows) * cluster_columns)
    resident = problem.chip.resident_clusters(cluster_blocks)
    rounds = math.ceil(clusters / resident / config.blocks_per_sm / unit) * unit
    running = min(math.ceil(clusters / rounds), resident * config.blocks_per_sm)
    blocks_per_sm = math.ceil(running / resident)
    steps = math.ceil(problem.k / config.k_step / config.k_splits)
    row_bytes, all_steps = config.k_step * element_bytes, clusters * cluster_blocks * steps

    # One instruction takes N / 2 cycles, or as long as its operands take to leave shared memory at 128 bytes a cycle.
    instructions = len(form.terms) * tile_m / 64 * row_bytes / 32
    operand_bytes = (64 * (not form.int4_groups) + tile_n) * 32
    consumers = min(rounds, 2) if config.ping_pong else config.num_consumer
    is_alone = consumers * blocks_per_sm == 1 and tile_n > 64
    cycles = max(tile_n / 2, operand_bytes / 128) + rates.lone_consumer_cycles * is_alone
    is_dispatched = bool(config.tile_width) and consumers == 1
    left_row, right_row = form.row_bytes(config.k_step, config.dtype.bits)[::order]
    left_extra, right_extra = (
        (rates.shifted_row_bytes, 0) if form.shifted else _straddling_bytes(problem, rates)[::order]
    )
    left_bytes = lefts * min(tile_m, rows) * (left_row + left_extra)
    right_bytes = rights * min(tile_n, columns) * (right_row + right_extra)
    step_limits = [
        blocks_per_sm * (instructions * cycles + rates.dispatch_cycles * is_dispatched) / rates.cycles_per_us,
        blocks_per_sm * (left_bytes + right_bytes) / rates.sm_bytes_per_us,
        rates.load_latency_us / max(1, stages - 1),
        *_threads_us(config, blocks_per_sm, rates),
    ]
    multiply_us = steps * _soft_maximum(step_limits, rates.step_sharpness)
    elements = tile_m * tile_n
    store_us = elements * rates.store_us_per_element * (rates.transposed_store_factor if config.swap_ab else 1)
    epilogue_us = tile_m * config.block_tile_shape[1] * problem.epilogue_cost / 128 / rates.cycles_per_us
    finish_us = rates.tile_us + store_us + epilogue_us
    if cluster_k > 1:
        finish_us += rates.cluster_sum_us + rates.cluster_sum_us_per_byte * 4 * elements * form.results
    tile_us = max(multiply_us, finish_us) if config.ping_pong else multiply_us + finish_us
    last_us = (min(multiply_us, finish_us) + finish_us / 2) * config.ping_pong  # one consumer stores it alone

    l2_bytes = all_steps * (left_bytes / cluster_n + right_bytes / cluster_m)
    band = min(math.ceil(cluster_rows), max(config.band_rows / cluster_m, running / cluster_columns), running)
    neighbours = max(1, running / _SM_GROUPS)
    together = math.exp(-min(steps, 256) * (stages / 6) ** 3 / rates.drift_steps)
    left_share, right_share = (
        1 - together * (1 - _distinct(neighbours, count) / neighbours) for count in (band, running / band)
    )
    slice_bytes = all_steps * (left_bytes / cluster_n * left_share + right_bytes / cluster_m * right_share)
    out_bytes = copies * rows * columns * (max(2, element_bytes) if config.num_k_partitions == 1 else 4)
    if tile_n % 16 and not config.swap_ab:
        out_bytes *= rates.half_sector_factor
    read_bytes = left_copies * lefts * rows * left_row + right_copies * rights * columns * right_row
    read_bytes *= problem.k / config.k_step
    imbalance = rounds * blocks_per_sm * min(running, resident) / clusters  # the busiest SM's work, over the mean
    limits_us = {
        "one block's work": rounds * tile_us + last_us,
        "memory": (problem.batch * read_bytes + out_bytes)
        * imbalance**rates.imbalance_exponent
        / rates.memory_bytes_per_us,
        "L2": l2_bytes / rates.l2_bytes_per_us + slice_bytes / rates.l2_slice_bytes_per_us,
        "power": l2_bytes * rates.energy_us_per_l2_byte
        + all_steps * instructions * 64 * tile_n * 32 * rates.energy_us_per_flop
        + all_steps * instructions * operand_bytes * rates.energy_us_per_shared_byte,
    }
    fixed_us = (
        rates.launch_us
        + rates.cold_start_us * (blocks_per_sm > fits_twice)
        + rates.cluster_start_us * (cluster_blocks > 1)
    )
    if config.num_k_partitions > 1:
        fixed_us += _ADD_PARTITIONS_US + out_bytes / rates.memory_bytes_per_us
    total_us = fixed_us + _soft_maximum(list(limits_us.values()), rates.total_sharpness)
    return Estimate(clusters * cluster_m * cluster_n, running * cluster_blocks, rounds, steps, limits_us, total_us)
