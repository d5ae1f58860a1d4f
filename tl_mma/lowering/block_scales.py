"""The scale factors of a block-scaled multiply, on their way from shared to tensor memory."""

from typing import Any

import tilelang.language as T

from tl_mma.layouts import ScaleFactors
from tl_mma.layouts.tmem.scales import ATOM_ROWS, ATOM_SCALES
from tl_mma.lowering import ptx, tcgen05_ptx, tmem_kernel
from tl_mma.lowering.buffers import stage_pointer
from tl_mma.lowering.crews import CrewThreads
from tl_mma.lowering.descriptor_operands import DescriptorWords
from tl_mma.lowering.emitter import Expr, unsigned
from tl_mma.lowering.multiply import Site
from tl_mma.lowering.tmem_records import BlockScales, Issuer, Move


def scale_layout(buffer: Any) -> Any:
    """The layout of a shared buffer whose every stage is (rows, scales)."""
    factors = ScaleFactors(*list(buffer.shape)[-2:])
    return T.Layout(list(buffer.shape), lambda *at: [*at[:-2], factors.smem(*at[-2:])])


def locate(site: Site, scales: BlockScales, operand: int, row: int, scale: int) -> tuple[Expr, int]:
    """The TMEM address of a scale of A (0) or of B (1), and its byte in that column. B's columns follow A's."""
    memory, factors, stage = site.memory, scales.factors[operand], site.values[operand]
    _, column, byte = factors(row, scale)
    column += memory.place(scales.tile).column + operand * scales.stages[0] * scales.factors[0].columns
    return tmem_kernel.BASE(memory.columns, memory.ctas) + unsigned(column + stage * factors.columns), byte


def emit(move: Move, site: Site) -> None:
    """Copy the scales before their multiply, or mark the end of their use after it.

    A copy may overtake the multiply before it. So each shared stage has its own columns, which are free when it is.
    """
    regions = site.a, site.b
    if move.kind == "scales done":
        for region in regions:
            ptx.OPERAND_DONE.emit(stage_pointer(region))
        return
    scales: BlockScales = move.scales  # type: ignore[assignment]
    crew, issuer = CrewThreads.at(site, move.crew), Issuer(0, elected=True)
    words = [
        DescriptorWords.emit(factors.descriptor, region, f"scale_{name}")
        for name, factors, region in zip("ab", scales.factors, regions, strict=True)
    ]
    in_pairs = crew.ctas == 2 and not move.crew.leads_pair
    if in_pairs:
        crew.meet(in_pairs)
    with crew.issuing(issuer, in_pairs):
        tcgen05_ptx.FENCE_AFTER_SYNC.emit()
        for operand, factors in enumerate(scales.factors):
            for row in range(0, factors.rows, ATOM_ROWS):
                for scale in range(0, factors.count, ATOM_SCALES):
                    address, _ = locate(site, scales, operand, row, scale)
                    tcgen05_ptx.copy_scales(crew.ctas).emit(address, words[operand].at(factors.smem(row, scale)))
