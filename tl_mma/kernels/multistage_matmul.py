"""The matmul for mma.sync and MFMA: every thread copies and multiplies, with shared memory and registers both ahead."""

from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.hopper_matmul import hopper_matmul
from tl_mma.kernels.matmul_parts import Matmul, MatmulSpec
from tl_mma.runtime import jit
from tl_mma.schedules import PdlLevel
from tl_mma.schedules.multistage_matmul import blocks_per_sm, loads_by_tma


def mma_sync_matmul(spec: MatmulSpec, target: Any) -> Any:
    """Hopper's own kernel takes mma.sync too, and its TMA spares the multiplying warps the copies and barriers."""
    return (hopper_matmul if loads_by_tma(vars(spec.config)) else multistage_matmul)(spec, target=target)


# The ring, `store` and the epilogue mind the edges, so nothing needs proving, and Z3 would take most of the lowering.
# TileLang cannot see the ring's writes, and would warn that 4-bit weights are read before any.
@jit(pass_configs={"tl.disable_safe_memory_legalize": True, "arith.z3_rlimit": 1, "tl.disable_buffer_init_check": True})
def multistage_matmul(spec: MatmulSpec) -> Any:
    config = spec.config
    pdl = config.pdl_level if config.chip.has_clusters else PdlLevel.OFF
    # Waves that shared rows of 4-bit weights would each dequantise them.
    policy = T.GemmWarpPolicy.FullRow if config.operands.int4_groups else T.GemmWarpPolicy.Square

    @T.prim_func
    def matmul() -> None:
        problem = spec.matmul()
        with T.Kernel(*problem.grid(blocks_per_sm(config)), threads=128 * config.num_consumer):
            half_step = *problem.tile_shape, config.k_step // 2  # registers hold two K groups in turn
            tiled = tl_mma.TiledMma.for_tile(
                half_step, problem.dtypes, problem.sum_type, instruction=problem.instruction, policy=policy
            )
            ring = tl_mma.CopyRing(config.num_pipeline_stages, problem.k_axes(), **problem.slots())
            registers = [_Registers(problem, tiled) for _ in range(2)]
            sums = problem.sums(tiled)
            groups = config.k_step // tiled.k_group_size
            if pdl != PdlLevel.OFF:
                T.pdl_sync()
            if pdl == PdlLevel.OVERLAP_AT_BEGINNING:
                T.pdl_trigger()

            for tile in problem.tiles():
                steps = T.max(1, T.min(problem.steps(tile), T.ceildiv(problem.sizes["k"] - tile["k"], config.k_step)))
                ring.start(steps, **problem.sources(tile, 0))
                sums.clear()
                registers[0].load(ring, 0)
                for done in T.serial(steps):
                    # Each K group is read while the one before it is multiplied, across the steps' barrier too.
                    for group in list(range(groups)):
                        if group == groups - 1:
                            ring.advance()
                        registers[(group + 1) % 2].load(ring, (group + 1) % groups)
                        if group < groups - 1:
                            ring.refill(group, groups - 1)
                        sums.add_products(registers[group % 2].tiles, clear=config.operands.promotes and group == 0)
                    start = problem.step_start(tile, steps - 1 - done)  # the ring runs backwards
                    sums.promote(sums.factors(None, start))
                sums.finish(tile)

    return matmul


class _Registers:
    """One K group of every operand."""

    def __init__(self, problem: Matmul, tiled: tl_mma.TiledMma) -> None:
        self._problem, self._tiled = problem, tiled
        self.tiles = {name: tiled.alloc_a() if problem.is_left(name) else tiled.alloc_b() for name in problem.operands}

    def load(self, ring: tl_mma.CopyRing, group: int) -> None:
        for name, registers in self.tiles.items():
            self._problem.load_registers(self._tiled, ring, name, registers, group)
