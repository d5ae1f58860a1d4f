"""Blackwell's matmul: persistent, with one thread that loads, one that multiplies for a pair of blocks, and warps that
write a tile out of one half of tensor memory while the next is summed in the other."""

from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.matmul_parts import Matmul, MatmulSpec
from tl_mma.kernels.sums import products, promote
from tl_mma.runtime import jit
from tl_mma.schedules import PdlLevel
from tl_mma.schedules.blackwell_matmul import SLICE_COLUMNS, SUM_STAGES


@jit(pass_configs={"tl.disable_safe_memory_legalize": True})  # TMA, `store` and the epilogue mind the edges
def blackwell_matmul(spec: MatmulSpec) -> Any:
    config, pdl, ctas = spec.config, spec.config.pdl_level, spec.config.cluster_shape[0]
    promotes, store_threads = config.operands.promotes, 128 * config.num_consumer
    names = [f"sum_{result}" for result in range(config.operands.results)]

    @T.prim_func
    def matmul() -> None:
        problem = spec.matmul(ctas)
        with T.Kernel(*problem.grid(), threads=128 + store_threads, cluster_dims=config.cluster_shape):
            ring = tl_mma.Pipeline(config.num_pipeline_stages // config.k_group_size, ctas=ctas, **problem.slots())
            accumulator = tl_mma.Slot(problem.tile_shape, problem.sum_type, holds="accumulator")
            results = tl_mma.Pipeline(SUM_STAGES, ctas=ctas, **dict.fromkeys(names, accumulator))
            # A form that promotes hands over every K step's sums, for the storing threads to add up.
            handovers, steps = (problem.k_steps, 1) if promotes else (1, problem.k_steps)
            if pdl in (PdlLevel.OVERLAP_AT_END, PdlLevel.OVERLAP_AT_BEGINNING):
                T.pdl_sync()
            if pdl == PdlLevel.OVERLAP_AT_BEGINNING:
                T.pdl_trigger()

            with tl_mma.role("load", threads=1):
                for tile in problem.tiles():
                    for step in T.serial(problem.k_steps):
                        with ring.produce() as stage:
                            problem.load(stage, tile, step)
                if pdl == PdlLevel.NO_WAIT_OVERLAP_AT_END:
                    T.pdl_sync()  # so that whoever waits for this kernel also waits for the one before

            with tl_mma.role("multiply", threads=1, ctas=ctas):
                for _tile in problem.tiles():
                    for _handover in T.serial(handovers):
                        with results.produce() as sums:
                            for step in T.serial(steps):
                                with ring.consume() as stage:
                                    _add_step(problem, stage, [sums[name] for name in names], first=step == 0)

            with tl_mma.role("store", threads=store_threads):
                totals = [T.alloc_fragment(problem.tile_shape, T.float32) for _ in names if promotes]
                for tile in problem.tiles():
                    for total in totals:
                        T.clear(total)
                    for handover in T.serial(handovers):
                        with results.consume() as sums:
                            if promotes:
                                _add_totals(problem, tile, handover, [sums[name] for name in names], totals)
                            else:
                                _write_out(problem, tile, [sums[name] for name in names])
                    if promotes:
                        problem.rescale(tile, {0: totals[0]})
                        problem.finish(tile, *totals)
                if pdl in (PdlLevel.OVERLAP_AT_END, PdlLevel.NO_WAIT_OVERLAP_AT_END):
                    T.pdl_trigger()

    return matmul


def _add_step(problem: Matmul, tiles: Any, sums: list[Any], first: Any) -> None:
    for a, b, result, clear in products(problem, tiles, first):
        tl_mma.mma(a, b, sums[result], clear_accum=clear, wait=False, **problem.mma_options(tiles))


def _add_totals(problem: Matmul, tile: Any, step: Any, sums: list[Any], totals: list[Any]) -> None:
    factors = problem.step_factors(None, problem.step_start(tile, step), problem.tile_shape, 0)
    for total, each in zip(totals, sums, strict=True):
        fragment = each.read(blocks=True)
        tl_mma.lay_out_like(total, fragment)
        promote(total, fragment, factors)


def _write_out(problem: Matmul, tile: Any, sums: list[Any]) -> None:
    for parts in zip(*(each.slices(SLICE_COLUMNS * problem.config.num_consumer) for each in sums), strict=True):
        first, fragments = parts[0][0], [tl_mma.as_f32(fragment) for _, fragment in parts]
        problem.rescale(tile, {first: fragments[0]})
        problem.finish(problem.moved(tile, first), *fragments)
