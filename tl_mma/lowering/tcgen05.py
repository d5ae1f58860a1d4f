"""Blackwell: a tile multiply as instructions that one thread issues, into tensor memory."""

import math
from typing import Any

from tilelang import tvm

from tl_mma.layouts import InstructionDescriptor, SmemTile, Tcgen05Atom, TmemAtom, make_tmem_frg_c
from tl_mma.layouts.checks import listed, require_multiple
from tl_mma.layouts.descriptors import INSTRUCTION_K_BITS
from tl_mma.lowering import block_scales, ptx, tcgen05_ptx
from tl_mma.lowering.buffers import stage_pointer
from tl_mma.lowering.crews import CrewThreads
from tl_mma.lowering.descriptor_operands import Descriptors, choose_tile
from tl_mma.lowering.emitter import Expr, unsigned
from tl_mma.lowering.multiply import Multiply, Plan, Site
from tl_mma.lowering.tmem_moves import Addresses
from tl_mma.lowering.tmem_records import TmemUse
from tl_mma.lowering.waves import usable_atoms
from tl_mma.schedules import Chip, MmaTiling


def plan(multiply: Multiply, chip: Chip, threads: range, layout: TmemAtom | None = None) -> Plan:
    """The largest instruction that fits. `layout` is the one that an earlier multiply gave the accumulator."""
    family, tmem = multiply.family or "tcgen05", multiply.tmem
    if tmem is None:
        usable_atoms(multiply, chip, family)
        raise ValueError(f"C is in registers, but {family} accumulates in tensor memory; use tl_mma.alloc_accumulator")
    if multiply.b.space != "shared":
        raise ValueError(
            f"B is in {multiply.b.space}, but {family} reads B from shared memory; copy it to a T.alloc_shared buffer"
        )
    if tmem.crew.threads > 1:
        require_multiple(tmem.crew.threads, 32, f"the number of threads that call {family}", "whole warps, or 1")
    atoms: Any = _scaled_atoms(multiply, family) if tmem.scales else usable_atoms(multiply, chip, family)
    atoms = [atom for atom in atoms if atom.cta_group == tmem.ctas]
    if not atoms:
        raise ValueError(f"{multiply.atom_label or family} has no form for ctas={tmem.ctas}; change either")
    refusals = []
    for atom in sorted(_fitting(atoms, tmem, layout), key=lambda atom: (-atom.m, -atom.n)):
        try:
            return _plan_with(atom, multiply, tmem)
        except ValueError as error:
            refusals.append(error)
    raise refusals[0]


def _scaled_atoms(multiply: Multiply, family: str) -> list[Tcgen05Atom]:
    """Those whose scales have the layout of `ScaleFactors`: 128 rows in a block, and B's from the first column."""
    atoms = [atom for atom in multiply.scaled_atoms() if atom.family == family and atom.m == 128 * atom.cta_group]
    if atoms and multiply.shape[1] > 256:
        raise ValueError(f"C has {multiply.shape[1]} columns, but with scales at most 256; use slices of C")
    return atoms


def _fitting(atoms: list[Tcgen05Atom], tmem: TmemUse, layout: TmemAtom | None) -> list[Tcgen05Atom]:
    """The atoms that cover C's window exactly, and lay it out as the rest of its tile is."""
    c, form = tmem.c, atoms[0].name.partition(".kind")[0]
    (rows, columns), (_, tile_rows, tile_columns) = c.extents, c.tile.shape
    row_step = math.gcd(
        *(size for window in (c, tmem.a) if window for size in (rows, window.alignment[0], window.tile.shape[1]))
    )
    column_step = c.span(layout.n) if layout else math.gcd(columns, tile_columns, c.alignment[1])
    require_multiple(row_step, min(atom.m for atom in atoms) // tmem.ctas, "the tile's M", f"the M of {form}")
    require_multiple(column_step, min(atom.n for atom in atoms), "the tile's N", f"the N of {form}")
    require_multiple(c.alignment[1], 8, "the first column of C's slice", f"the N of {form}")
    atoms = [atom for atom in atoms if row_step % (atom.m // tmem.ctas) == 0 and column_step % atom.n == 0]
    # Each block of a pair supplies half of one instruction's B, so several would interleave the halves.
    if tmem.ctas == 2 or tmem.scales:
        atoms = [atom for atom in atoms if atom.n == columns]
        if not atoms:
            raise ValueError(
                f"one instruction must cover these {columns} columns of C, and it multiplies at most 256 at once, at a "
                "multiple of its own width; use such slices of C"
            )
    letter = layout.letter if layout else c.tile.letter
    if letter is None:
        return atoms
    layouts = {atom: make_tmem_frg_c(((atom.m // tmem.ctas, atom.n), atom.c_dtype), atom).atom for atom in atoms}
    suitable = [
        atom
        for atom, own in layouts.items()
        if own.letter == letter and (layout is None or own == layout or own.columns == own.n)
    ]
    if not suitable:
        raise ValueError(
            f"the {tile_rows}x{tile_columns} accumulator has {layout or f'Layout {letter}'}, but {form} would write "
            f"this part of it in Layout {listed(sorted({own.letter for own in layouts.values()}))} with N = "
            f"{max(atom.n for atom in atoms)}; give all multiplies into it the same instruction and shape"
        )
    return suitable


def _plan_with(atom: Tcgen05Atom, multiply: Multiply, tmem: TmemUse) -> Plan:
    a, b, (rows, columns) = multiply.a, multiply.b, tmem.c.extents
    atom_rows = atom.m // tmem.ctas
    if tmem.a:
        if not a.k_is_last_axis:
            raise ValueError("A in tensor memory must be (M, K); use transpose_A=False, or keep A in shared memory")
        for size in a.alignment[1], a.buffer_extents[1]:
            require_multiple(
                size, INSTRUCTION_K_BITS // a.dtype.bits, "A's extent and start along K", "the instruction's K"
            )
    a_tile = None if tmem.a else choose_tile(a, atom, range(0, rows, atom_rows))
    b_tile = choose_tile(b, atom, range(0, columns, atom.n))
    InstructionDescriptor.from_tiles(atom, a_tile, b_tile)
    blocks = rows // atom_rows, columns // atom.n
    return Plan(multiply, MmaTiling(atom, blocks, blocks), a_tile, b_tile)


def fragments(plan: Plan, site: Site) -> dict[Any, Any]:
    """Nothing is in registers."""
    return {}


def _description(plan: Plan, site: Site, row: int, step: int) -> list[Expr]:
    """The descriptor of the instructions at this row and step along K, then the addresses of any scales."""
    multiply, atom, addresses, options = plan.multiply, plan.tiling.atom, [], {}
    if scales := multiply.tmem and multiply.tmem.scales:
        first = step * atom.k // scales.block
        a_address, byte = block_scales.locate(site, scales, 0, row, first)
        addresses = [a_address, block_scales.locate(site, scales, 1, 0, first)[0]]
        options = {"scale_dtype": scales.dtype_name, "a_scale_id": byte, "b_scale_id": byte}
    descriptor = InstructionDescriptor.from_atom(atom, multiply.a.major, multiply.b.major, **options)
    return [unsigned(descriptor.encode()), *addresses]


def emit(plan: Plan, site: Site) -> None:
    multiply, atom = plan.multiply, plan.tiling.atom
    tmem: TmemUse = multiply.tmem  # type: ignore[assignment]
    b_tile: SmemTile = plan.b_tile  # type: ignore[assignment]
    issuer, (rows, columns) = tmem.issuer_in(tmem.crew), tmem.c.extents
    crew = CrewThreads.at(site, tmem.crew, (issuer,))

    # Every thread takes the operands' addresses, since that is where TileLang puts its barriers.
    a: Descriptors | Addresses
    if plan.a_tile:
        a = Descriptors.emit(multiply.a, plan.a_tile, site.a, "sm_100a")
    else:
        a = Addresses.emit(site.memory, tmem.a, site.a)  # type: ignore[arg-type]
    b = Descriptors.emit(multiply.b, b_tile, site.b, "sm_100a")
    c = Addresses.emit(site.memory, tmem.c, site.c)

    if site.memory.place(tmem.c.tile).is_mixed and site.memory.duties_of(tmem.crew).running:
        CrewThreads.at(site, tmem.crew).finish()
    in_pairs = tmem.ctas == 2 and not tmem.crew.leads_pair
    if in_pairs:  # the first block's thread reads both blocks' operands
        crew.meet(in_pairs)
    with crew.issuing(issuer, in_pairs):
        tcgen05_ptx.FENCE_AFTER_SYNC.emit()
        issue = tcgen05_ptx.multiply(atom, a_in_tmem=plan.a_tile is None)
        for step, k in enumerate(range(0, multiply.shape[2], INSTRUCTION_K_BITS // multiply.a.dtype.bits)):
            accumulate = 1 if k else tvm.tirx.Not(site.clear).astype("int32")
            for row in range(0, rows, atom.m // tmem.ctas):
                descriptor, *scales = _description(plan, site, row, step)
                for column in range(0, columns, atom.n):
                    issue.emit(c.at(row, column), a.at(row, k), b.at(column, k), descriptor, accumulate, *scales)
        if not multiply.wait:
            crew.leave_running(issuer)
    if multiply.wait:
        crew.finish(in_pairs)
        for region in (site.a, site.b) if plan.a_tile else (site.b,):
            ptx.OPERAND_DONE.emit(stage_pointer(region))
