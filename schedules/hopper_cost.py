"""How long Hopper's matmul kernel takes: the slowest of one block's work, memory, L2 and the power limit."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tl_mma.schedules.chips import KIB
from tl_mma.schedules.hopper_quantised import may_end_in_halves, multiplies_by_warps
from tl_mma.schedules.hopper_rates import Rates, rates_for
from tl_mma.schedules.hopper_split import in_registers
from tl_mma.schedules.matmul_problem import MatmulProblem

if TYPE_CHECKING:
    from tl_mma.schedules.matmul_config import MatmulConfig


@dataclass(frozen=True)
class Estimate:
    tiles: int
    blocks: int
    rounds: float
    steps: int
    limits_us: dict[str, float]
    total_us: float


def estimate(
    config: "MatmulConfig", problem: MatmulProblem, fits_twice: bool, stages: int, rates: Rates | None = None
) -> Estimate:
    rates = rates or rates_for(problem)
    work = _Work(config, problem, stages, rates)
    limits_us = {
        "one block's work": work.block_us(),
        "memory": work.memory_us(),
        "L2": work.l2_us(),
        "power": work.power_us(),
    }
    fixed_us = (
        rates.launch_us
        + rates.cold_start_us * (work.blocks_per_sm > fits_twice)
        + rates.cluster_start_us * (work.cluster_blocks > 1)
        + rates.large_cluster_start_us * (work.cluster_blocks > 2)
        + rates.exposed_finish_share * work.finish_us
        + (rates.add_partitions_us + work.out_bytes / rates.partition_bytes_per_us) * (config.num_k_partitions > 1)
    )
    total_us = fixed_us + _soft_maximum(list(limits_us.values()), rates.total_sharpness)
    tiles, blocks = work.clusters * work.cluster_blocks // config.cluster_shape[2], work.running * work.cluster_blocks
    return Estimate(tiles, blocks, work.rounds, work.steps, limits_us, total_us)


class _Work:
    """How a config cuts up a problem, as its tiles see it: under `swap_ab`, the left operand is B."""

    def __init__(self, config: "MatmulConfig", problem: MatmulProblem, stages: int, rates: Rates) -> None:
        self.config, self.problem, self.stages, self.rates = config, problem, stages, rates
        self.form, self.order = config.operands, -1 if config.swap_ab else 1
        self.rows, self.columns = (problem.m, problem.n)[:: self.order]
        self.tile_m, self.tile_n = config.used_tile
        self.steps = math.ceil(problem.k / config.k_step / config.k_splits)
        self._count_tiles()
        self._count_bytes()
        self.finish_us = self._finish_us()

    def _count_tiles(self) -> None:
        config, groups, (cluster_m, cluster_n, cluster_k) = self.config, self.problem.groups, self.config.cluster_shape
        self.cluster_blocks, self.copies = (
            cluster_m * cluster_n * cluster_k,
            self.problem.batch * config.num_k_partitions,
        )
        down, self.right_copies = _rows_of_tiles(self.rows, self.tile_m * cluster_m, groups * (not config.swap_ab))
        across, self.left_copies = _rows_of_tiles(self.columns, self.tile_n * cluster_n, groups * config.swap_ab)
        if groups and config.swap_ab:  # a group's tiles share its rows evenly
            self.tile_n = min(self.tile_n, math.ceil(self.columns / across / cluster_n) + 4)
        unit = 0.5 if not groups and may_end_in_halves(config) else 1  # the least of a tile that a block gets
        self.cluster_rows = math.ceil(down)
        self.cluster_columns = math.ceil(self.columns / self.tile_n / unit) * unit if unit < 1 else math.ceil(across)
        self.clusters = math.ceil(self.copies * self.cluster_rows * self.cluster_columns)
        self.resident = self.problem.chip.resident_clusters(self.cluster_blocks)
        self.rounds = math.ceil(self.clusters / self.resident / config.blocks_per_sm / unit) * unit
        self.running = min(math.ceil(self.clusters / self.rounds), self.resident * config.blocks_per_sm)
        self.blocks_per_sm = math.ceil(self.running / self.resident)
        self.all_steps = self.clusters * self.cluster_blocks * self.steps

    def _count_bytes(self) -> None:
        config, problem, form, rates = self.config, self.problem, self.form, self.rates
        lefts, rights = (len(form.left), len(form.right))[:: self.order]
        lefts -= len(in_registers(vars(config), form))
        left_row, right_row = form.row_bytes(config.k_step, config.dtype.bits)[:: self.order]
        extra_bytes = rates.shifted_row_bytes * problem.misalignment
        straddling = [extra_bytes * is_k_major for is_k_major in problem.k_major]
        left_extra, right_extra = (rates.shifted_row_bytes, 0) if form.shifted else straddling[:: self.order]
        # What a block receives in a step, and what all the blocks ask L2 for.
        self.left_bytes = lefts * min(self.tile_m, self.rows) * (left_row + left_extra)
        self.right_bytes = rights * min(self.tile_n, self.columns) * (right_row + right_extra)
        self.left_l2_bytes = self.all_steps * self.left_bytes / config.cluster_shape[1]
        self.right_l2_bytes = self.all_steps * self.right_bytes / config.cluster_shape[0]
        left_step, right_step = lefts * self.rows * left_row, rights * self.columns * right_row
        self.read_bytes = (self.left_copies * left_step + self.right_copies * right_step) * problem.k / config.k_step
        out_element_bytes = max(2, config.dtype.bits / 8) if config.num_k_partitions == 1 else 4
        self.out_bytes = self.copies * self.rows * self.columns * out_element_bytes
        self.splits_sectors = self.tile_n % 16 > 0 and not config.swap_ab
        if self.splits_sectors:
            self.out_bytes *= rates.half_sector_factor
        self.instructions = len(form.terms) * self.tile_m / 64 * config.k_step * config.dtype.bits / 256  # in a step
        self.operand_bytes = (64 * (not form.int4_groups) + self.tile_n) * 32  # that each reads from shared memory

    def block_us(self) -> float:
        multiply_us, finish_us = self.steps * self._step_us(), self.finish_us
        exposed_us = self.rates.exposed_finish_share * finish_us
        if not self.config.ping_pong:
            return self.rounds * (multiply_us + finish_us) - exposed_us
        last_us = min(multiply_us, finish_us) + finish_us / 2  # one consumer stores it alone
        return self.rounds * max(multiply_us, finish_us) + last_us - exposed_us

    def _step_us(self) -> float:
        config, rates = self.config, self.rates
        consumers = min(self.rounds, 2) if config.ping_pong else config.num_consumer
        is_alone = consumers * self.blocks_per_sm == 1 and self.tile_n > 64
        # One takes N / 2 cycles, or as long as its operands take to leave shared memory at 128 bytes a cycle.
        cycles = max(self.tile_n / 2, self.operand_bytes / 128) + rates.lone_consumer_cycles * is_alone
        step_cycles = self.instructions * cycles + rates.dispatch_cycles * (bool(config.tile_width) and consumers == 1)
        limits = [
            self.blocks_per_sm * step_cycles / rates.cycles_per_us,
            self.blocks_per_sm * (self.left_bytes + self.right_bytes) / rates.sm_bytes_per_us,
            rates.load_latency_us / max(1, self.stages - 1),
            *_threads_us(config, self.blocks_per_sm, rates),
        ]
        return _soft_maximum(limits, rates.step_sharpness)

    def _finish_us(self) -> float:
        config, rates, elements = self.config, self.rates, self.tile_m * self.tile_n
        store_us = elements * rates.store_us_per_element * (rates.transposed_store_factor if config.swap_ab else 1)
        store_us *= rates.half_sector_store_factor if self.splits_sectors else 1
        epilogue_us = self.tile_m * config.block_tile_shape[1] * self.problem.epilogue_cost / 128 / rates.cycles_per_us
        sum_us = rates.cluster_sum_us + rates.cluster_sum_us_per_byte * 4 * elements * self.form.results
        blocks = config.cluster_shape[2]
        return rates.tile_us + store_us + epilogue_us + (sum_us + rates.cluster_part_us * (blocks - 2)) * (blocks > 1)

    def memory_us(self) -> float:
        rates, read_bytes = self.rates, self.problem.batch * self.read_bytes
        early_bytes = min(read_bytes, self.running * self.cluster_blocks * self.config.prefetch_kib * KIB)
        readers = max(1, self.cluster_columns if self.config.swap_ab else self.cluster_rows)
        read_bytes *= 1 + rates.reread_share * (1 - 1 / readers)
        moved_bytes = read_bytes + self.out_bytes - early_bytes * rates.prefetch_share
        # The busiest SM's work, over the mean.
        imbalance = self.rounds * self.blocks_per_sm * min(self.running, self.resident) / self.clusters
        imbalance **= rates.imbalance_exponent
        imbalance *= max(1, self.resident / self.running) ** rates.idle_sms_exponent
        return moved_bytes * imbalance / rates.memory_bytes_per_us

    def l2_us(self) -> float:
        rates, running = self.rates, self.running
        band_rows = self.config.band_rows / self.config.cluster_shape[0]
        band = min(self.cluster_rows, max(band_rows, running / self.cluster_columns), running)
        neighbours = max(1, running / rates.sm_groups / self.cluster_blocks**rates.cluster_exponent)
        together = math.exp(-min(self.steps, 256) * (self.stages / 6) ** 3 / rates.drift_steps)
        left_share, right_share = (
            1 - together * (1 - _distinct(neighbours, count) / neighbours) for count in (band, running / band)
        )
        left_share *= rates.multicast_factor if self.config.cluster_shape[1] > 1 else 1
        right_share *= rates.multicast_factor if self.config.cluster_shape[0] > 1 else 1
        slice_bytes = self.left_l2_bytes * left_share + self.right_l2_bytes * right_share
        return (
            self.left_l2_bytes + self.right_l2_bytes
        ) / rates.l2_bytes_per_us + slice_bytes / rates.l2_slice_bytes_per_us

    def power_us(self) -> float:
        rates = self.rates
        each_us = (
            64 * self.tile_n * 32 * rates.energy_us_per_flop + self.operand_bytes * rates.energy_us_per_shared_byte
        )
        l2_us = (self.left_l2_bytes + self.right_l2_bytes) * rates.energy_us_per_l2_byte
        return self.all_steps * self.instructions * each_us + l2_us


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
    if parts := len(in_registers(vars(config), form)):
        return [parts * rates.split_us + len(form.terms) * multiply_us]
    if form.promotes and config.dtype.bits == 8:
        return [rates.promotion_us + blocks * (multiply_us + tile_n / 2 * rates.promotion_us_per_register)]
    return []
