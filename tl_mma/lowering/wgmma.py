"""Hopper: a tile multiply as warpgroup instructions."""

import math
from functools import cache
from itertools import product
from typing import Any

from tilelang import tvm

from tl_mma.layouts import MmaAtom, SmemTile, find_atoms
from tl_mma.lowering import ptx
from tl_mma.lowering.buffers import a_fragment, accumulator_fragment, origin, pointer, stage_pointer
from tl_mma.lowering.descriptor_operands import Descriptors, choose_tile
from tl_mma.lowering.emitter import Expr, Instruction, bind
from tl_mma.lowering.multiply import Multiply, Plan, Site
from tl_mma.lowering.waves import check_registers, choose_tiling, usable_atoms
from tl_mma.lowering.widths import Block, repeats
from tl_mma.schedules import Chip

_FENCE = Instruction("wgmma_fence", "wgmma.fence.sync.aligned;")
_COMMIT = Instruction("wgmma_commit", "wgmma.commit_group.sync.aligned;")
_WARPS = 4
_HIDES_A_LAP = 64 * 128  # sums: fewer are multiplied sooner than a loop goes round
_ASSEMBLER_WORK = 420_000  # pairs of registers: a quarter of a second


@cache
def wait(pending: int) -> Instruction:
    """Wait until all but the last `pending` multiplies of this warp have finished."""
    return Instruction("wgmma_wait", f"wgmma.wait_group.sync.aligned {pending};")


def _text(atom: MmaAtom, majors: tuple[str | None, str], c: str, a: str, b: str, accumulate: str) -> str:
    """A has no major if it is in registers."""
    modifiers = [] if atom.a_dtype.is_integer else [1, 1]  # the signs of A and B
    if atom.allows_mn_major:
        modifiers += [int(major == "MN") for major in majors if major]
    return f"{atom.name} {{{c}}}, {', '.join(map(str, [a if majors[0] else f'{{{a}}}', b, accumulate, *modifiers]))};"


def _c_kind(atom: MmaAtom) -> str:
    return ptx.registers("+", atom.c_dtype, atom.m * atom.n // atom.threads)


@cache
def instruction(atom: MmaAtom, a_major: str | None, b_major: str) -> Instruction:
    """Operands: C's registers, A's descriptor (or registers, if it has no major), B's descriptor, accumulate."""
    text = _text(atom, (a_major, b_major), "%0", "%1", "%2", "%3")
    return Instruction("wgmma", text, f"{_c_kind(atom)},{'l' if a_major else 'r*4'},l,p")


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


def fewest_laps(plan: Plan) -> int:
    """How many laps of a loop over K each width's wgmmas make, so that ptxas has few enough of them.

    Its time for one grows with its registers times all of C's. Laps cost up to 4% beside another team's epilogue.
    """
    multiply, tiling, atoms = plan.multiply, plan.tiling, _widths(plan)
    ks, operands = range(0, multiply.shape[2], tiling.atom.k), (multiply.a, multiply.b)
    if len(atoms) == 1 or any(operand.swizzle_bytes is None or operand.alignment[1] for operand in operands):
        return 1
    if tiling.wave_shape[0] * atoms[0].n < _HIDES_A_LAP:
        return 1
    sums, tiles = math.prod(tiling.wave_shape) // tiling.atom.threads, (plan.a_tile, plan.b_tile)
    work = len(ks) * sums * sum(sums * atom.n // tiling.atom.n for atom in atoms)
    counts = [laps for laps in (1, 2, 4) if len(ks) % laps == 0]
    counts = [
        laps for laps in counts if laps == 1 or all(tile and repeats(tile, ks.stop // laps, ks) for tile in tiles)
    ]
    return next((laps for laps in counts if work // laps <= _ASSEMBLER_WORK), counts[-1])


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

    rows, ks = range(0, wave_m, atom.m), range(0, multiply.shape[2] // multiply.laps, atom.k)
    majors = multiply.a.major if a else None, multiply.b.major

    def c_block(row: int, column: int) -> Expr:
        return pointer(c, (row, column), atom.m * atom.n // atom.threads, "rw")

    def issue() -> None:
        _FENCE.emit()
        for k, row, column in product(ks, rows, range(0, wave_n, atom.n)):
            operands = c_block(row, column), a_block(row, k), b.at(first_column + column, k), 1 if k else accumulates
            instruction(atom, *majors).emit(*operands)
        _COMMIT.emit()

    def issue_narrowest(atoms: list[MmaAtom]) -> None:
        """N is a constant of the instruction, so a jump picks one. It runs behind the multiplies before."""
        block = Block()
        sums = [block.operand(_c_kind(atom), c_block(row, 0)) for row in rows]
        b_lines = block.descriptors("b", b, first_column, ks, multiply.laps)
        if a:
            lefts = [
                [(line, "a") for line in block.descriptors("a", a, first_row + row, ks, multiply.laps)] for row in rows
            ]
        else:
            lefts = [[("", block.operand("r*4", a_block(row, k))) for k in ks] for row in rows]

        def lap(chosen: MmaAtom) -> str:
            lines, registers = [_FENCE.text], chosen.m * chosen.n // chosen.threads * chosen.c_dtype.bits // 32
            for step, b_line in enumerate(b_lines):
                lines.append(b_line)
                for each, left in zip(sums, lefts, strict=True):
                    a_line, a_name = left[step]
                    lines += (
                        a_line,
                        _text(chosen, majors, f"{each}[:{registers}]", a_name, "b", "1" if step else "adds"),
                    )
            return " ".join(filter(None, [*lines, _COMMIT.text]))

        block.emit(atoms, site.values[0], accumulates, multiply.laps, lap)

    # The fence orders register writes before the tensor cores' reads; the pins hold the compiler to that order.
    if len(atoms := _widths(plan)) > 1:  # one statement, which needs none
        is_known = isinstance(columns := site.values[0], tvm.tirx.IntImm)
        issue_narrowest([next((each for each in atoms if each.n >= columns.value), atom)] if is_known else atoms)
    else:
        pin_registers()
        issue()
    if multiply.wait:
        wait(0).emit()
        pin_registers()
        for region in (site.a, site.b) if a else (site.b,):
            ptx.OPERAND_DONE.emit(stage_pointer(region))
