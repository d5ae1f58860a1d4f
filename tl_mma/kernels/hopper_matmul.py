"""Hopper's matmul: persistent and warp-specialised, with sizes and strides as run-time values."""

import math
from contextlib import nullcontext
from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.matmul_parts import Matmul, MatmulSpec
from tl_mma.kernels.signature import Place
from tl_mma.runtime import jit
from tl_mma.schedules import PdlLevel
from tl_mma.schedules.chips import REGISTER_BUDGETS
from tl_mma.schedules.hopper_matmul import column_passes, fits_twice, head_start_steps, packed_ring

# A launch takes this many steps, so that the next kernel prefetches just as memory would fall idle.
_LEAD_STEPS = 6


def _lead_step(problem: Matmul, tile: Place) -> Any:
    """When to let the next kernel launch. Beside more blocks than SMs, its own would be placed unevenly."""
    blocks = math.prod(problem.counts, start=problem.config.cluster_shape[2])
    return T.Select(blocks <= tl_mma.current_target().num_sms, T.max(0, problem.steps(tile) - _LEAD_STEPS), -1)


@T.macro
def _wait_once_placed(tile: Place) -> None:
    """The condition always holds. Without it, ptxas would leave working out the tile's place until the epilogue."""
    if (tile["m"] | tile["n"]) >= 0:
        T.pdl_sync()


# TMA, `store` and the epilogue mind the edges, so nothing needs proving, and Z3 would take most of the lowering.
@jit(pass_configs={"tl.disable_safe_memory_legalize": True, "arith.z3_rlimit": 1}, lean=True)
def hopper_matmul(spec: MatmulSpec) -> Any:
    config, pdl = spec.config, spec.config.pdl_level
    teams = 2 if config.ping_pong else 1
    team_threads, alike = 128 * config.num_consumer // teams, teams if config.cluster_shape[2] == 1 else 1
    # Several consumers of a large tile need the registers that a loading warpgroup gives up.
    trades_registers = config.num_consumer > 1 and not fits_twice(config)
    load_registers, multiply_registers = REGISTER_BUDGETS[config.num_consumer] if trades_registers else (None, None)
    # Threads that gather scales. The loading warp has no time, and one alone would slow the consumers' warps beside it.
    gathers = (64 if trades_registers else 32) * (config.operands.block_scaled and config.instruction == "wgmma")
    threads = 128 * config.num_consumer + (128 if trades_registers else 32 + gathers)
    packing: Any = packed_ring(config)
    lends, form = bool(packing), config.operands
    only_wgmma_reads = config.instruction == "wgmma" and not (form.promotes or form.int4_groups or form.shifted)
    waits = pdl in (PdlLevel.OVERLAP_AT_END, PdlLevel.OVERLAP_AT_BEGINNING)
    leads = pdl == PdlLevel.OVERLAP_AT_END and config.prefetch_steps + config.prefetch_kib > 0

    @T.prim_func
    def matmul() -> None:
        problem = spec.matmul()
        with T.Kernel(*problem.grid(config.blocks_per_sm), threads=threads, cluster_dims=config.cluster_shape):
            if fits_twice(config):
                T.annotate_min_blocks_per_sm(2)
            stages = config.num_pipeline_stages // config.k_group_size
            ring = tl_mma.Pipeline(stages, teams=teams, only_wgmma_reads=only_wgmma_reads, **packing, **problem.slots())
            problem.allocate()
            if config.prefetch_kib:  # noqa: SIM102
                if T.get_thread_binding() < 128 * config.num_consumer:
                    problem.prefetch_weights()

            for first_team in list(range(0, teams, alike)):
                with tl_mma.role("multiply", team_threads, multiply_registers, teams=alike) as in_role:
                    team = first_team + in_role
                    sums = problem.sums(passes=column_passes(config))
                    head_start = tl_mma.HeadStart(ring, head_start_steps(config, problem.pitches[problem.out.axes[-1]]))
                    for tile in problem.tiles(team, teams):
                        if waits:
                            _wait_once_placed(tile)
                        if pdl == PdlLevel.OVERLAP_AT_BEGINNING:
                            T.pdl_trigger()
                        problem.start(tile)
                        with ring.turn(team):
                            for first, end in head_start.runs(problem.steps(tile)):
                                for _ in sums.copies():
                                    for step in sums.loop(first, end):
                                        with ring.consume() as stage:
                                            sums.add(stage, step == 0, problem.step_start(tile, step))
                        with ring.lend() if lends else nullcontext():
                            sums.finish(tile)

            with tl_mma.role("load", 32 + gathers if gathers else 1, load_registers):
                with tl_mma.role("tma", 1):
                    if config.prefetch_steps:
                        for tile in problem.tiles():
                            for step in T.serial(config.prefetch_steps):
                                if step < problem.k_steps:
                                    ring.prefetch(**problem.weight_sources(tile, step))
                            break
                    for tile in problem.tiles():
                        for step in T.unroll(problem.steps(tile), unroll_factor=1):  # copies would delay the first load
                            with ring.produce() as stage:
                                if waits:  # noqa: SIM102
                                    if step == 0:  # outside the loop, ptxas would put the set-up after the wait
                                        T.pdl_sync()
                                problem.load(stage, tile, step)
                                if leads:  # noqa: SIM102
                                    if step == _lead_step(problem, tile):
                                        T.pdl_trigger()
                        if lends:
                            with ring.produce():
                                pass
                    if pdl in (PdlLevel.OVERLAP_AT_END, PdlLevel.NO_WAIT_OVERLAP_AT_END):
                        T.pdl_trigger()
                    if pdl == PdlLevel.NO_WAIT_OVERLAP_AT_END:
                        T.pdl_sync()  # so that whoever waits for this kernel also waits for the one before
                    ring.drain()
                if gathers:
                    with tl_mma.role("gather", gathers):
                        for tile in problem.tiles():
                            if waits:
                                T.pdl_sync()
                            for step in T.serial(problem.steps(tile)):
                                with ring.produce() as stage:
                                    problem.gather(stage, problem.step_start(tile, step))

    return matmul
