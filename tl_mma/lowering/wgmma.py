"""Hopper: a tile multiply as warpgroup instructions."""

from collections.abc import Callable
from functools import cache
from typing import Any

from tilelang import tvm
from tvm.script.ir_builder import tirx as build

from tl_mma.layouts import MmaAtom, SmemTile, find_atoms
from tl_mma.lowering import ptx
from tl_mma.lowering.buffers import a_fragment, accumulator_fragment, origin, pointer, stage_pointer
from tl_mma.lowering.descriptor_operands import Descriptors, choose_tile
from tl_mma.lowering.emitter import Expr, Instruction, bind
from tl_mma.lowering.multiply import Multiply, Plan, Site
from tl_mma.lowering.waves import check_registers, choose_tiling, usable_atoms
from tl_mma.schedules import Chip

_FENCE = Instruction("wgmma_fence", "wgmma.fence.sync.aligned;")
_COMMIT = Instruction("wgmma_commit", "wgmma.commit_group.sync.aligned;")
_WARPS = 4


@cache
def wait(pending: int) -> Instruction:
    """Wait until all but the last `pending` multiplies of this warp have finished."""
    return Instruction("wgmma_wait", f"wgmma.wait_group.sync.aligned {pending};")


@cache
def instruction(atom: MmaAtom, a_major: str | None, b_major: str) -> Instruction:
    """Operands: C's registers, A's descriptor (or registers, if it has no major), B's descriptor, accumulate."""
    modifiers = [] if atom.a_dtype.is_integer else [1, 1]  # the signs of A and B
    if atom.allows_mn_major:
        modifiers += [int(major == "MN") for major in (a_major, b_major) if major]
    a_text, a_kind = ("%1", "l") if a_major else ("{%1}", "r*4")
    text = f"{atom.name} {{%0}}, {a_text}, %2, %3{''.join(f', {modifier}' for modifier in modifiers)};"
    c_kind = ptx.registers("+", atom.c_dtype, atom.m * atom.n // atom.threads)
    return Instruction("wgmma", text, f"{c_kind},{a_kind},l,p")


def plan(multiply: Multiply, chip: Chip, threads: range) -> Plan:
    a, b = multiply.a, multiply.b
    if b.space != "shared":
        raise ValueError(f"B is in {b.space}, but wgmma reads B from shared memory; copy it to a T.alloc_shared buffer")
    atoms = usable_atoms(multiply, chip, "wgmma")
    # Warpgroups along M keep the instruction wide, and it reads A again for every block along N.
    tiling = choose_tiling(multiply, atoms, len(threads), lambda tiling: (tiling.waves[1], -tiling.atom.n))
    atom, (m, n) = tiling.atom, tiling.shape
    check_registers(multiply, tiling, threads)
    a_tile = choose_tile(a, atom, range(0, m, atom.m)) if a.space == "shared" else None
    return Plan(multiply, tiling, a_tile, choose_tile(b, atom, range(0, n, atom.n)))


def keep_count(multiply: Multiply, chip: Chip, threads: range) -> None:
    """After a multiply of another family: waits count every multiply as a group, so give it an empty one."""
    if "wgmma" in chip.families and threads.start % 128 == threads.stop % 128 == 0:
        (wait(0) if multiply.wait else _COMMIT).emit()


def fragments(plan: Plan, site: Site) -> dict[Any, Any]:
    """The layouts of the multiply's register tiles."""
    layouts = {site.c.buffer: accumulator_fragment(plan.tiling)}
    if plan.a_tile is None:
        layouts[site.a.buffer] = a_fragment(plan.tiling, plan.multiply.a)
    return layouts


def _widths(plan: Plan) -> list[MmaAtom]:
    """The instructions that a run-time number of columns chooses among. A narrower one uses C's first registers."""
    atom, wanted = plan.tiling.atom, plan.multiply.widths
    if atom.n < plan.tiling.shape[1] or not wanted:
        return [atom]
    alike = find_atoms("sm_90a", atom.a_dtype, atom.b_dtype, atom.c_dtype, "wgmma")
    return [each for each in alike if each.n in wanted and each.n < atom.n] + [atom]


def _issue_narrowest(atoms: list[MmaAtom], columns: Expr, issue: Callable[[MmaAtom], None]) -> None:
    """N is a constant of the instruction, so a tree of branches picks one. It runs behind the multiplies before."""
    half = len(atoms) // 2
    if not half:
        return issue(atoms[0])
    with build.If(columns <= atoms[half - 1].n):
        with build.Then():
            _issue_narrowest(atoms[:half], columns, issue)
        with build.Else():
            _issue_narrowest(atoms[half:], columns, issue)


def emit(plan: Plan, site: Site) -> None:
    multiply, tiling, atom = plan.multiply, plan.tiling, plan.tiling.atom
    (wave_m, wave_n), c = tiling.wave_shape, site.c.buffer
    b_tile: SmemTile = plan.b_tile  # type: ignore[assignment]

    wave = 0
    if tiling.threads > atom.threads:
        wave = bind(ptx.WARP_INDEX(site.thread_index // 32), "warp") // _WARPS - site.first_thread // atom.threads
    first_row, first_column = tiling.wave_origin(wave)
    a = plan.a_tile and Descriptors.emit(multiply.a, plan.a_tile, site.a, "sm_90a")
    b = Descriptors.emit(multiply.b, b_tile, site.b, "sm_90a")

    def a_block(row: int, k: int) -> Any:
        if a:
            return a.at(first_row + row, k)
        start = multiply.a.reorder(*origin(site.a))[1]
        return pointer(site.a.buffer, multiply.a.reorder(row, start + k), atom.m * atom.k // atom.threads)

    def pin_registers() -> None:
        for buffer, dtype, elements in (
            (c, atom.c_dtype, wave_m * wave_n),
            *([] if a else [(site.a.buffer, atom.a_dtype, wave_m * multiply.a.buffer_extents[1])]),
        ):
            ptx.pin(dtype, elements // atom.threads).emit(pointer(buffer, (0, 0), elements // atom.threads, "rw"))

    accumulates = tvm.tirx.Not(site.clear).astype("int32")

    def issue(chosen: MmaAtom) -> None:
        _FENCE.emit()
        each = instruction(chosen, multiply.a.major if a else None, multiply.b.major)
        for k in range(0, multiply.shape[2], atom.k):
            accumulate = 1 if k else accumulates
            for row in range(0, wave_m, atom.m):
                for column in range(0, wave_n, atom.n):
                    c_block = pointer(c, (row, column), atom.m * chosen.n // atom.threads, "rw")
                    each.emit(c_block, a_block(row, k), b.at(first_column + column, k), accumulate)
        _COMMIT.emit()

    # The fence orders register writes before the tensor cores' reads; the pins hold the compiler to that order.
    pin_registers()
    _issue_narrowest(_widths(plan), site.columns, issue)
    if multiply.wait:
        wait(0).emit()
        pin_registers()
        for region in (site.a, site.b) if a else (site.b,):
            ptx.OPERAND_DONE.emit(stage_pointer(region))
