"""mma.sync and MFMA: each wave loads its operands into registers, and multiplies them there."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import tilelang.language as T
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as build

from tl_mma.layouts import MmaAtom
from tl_mma.layouts.checks import require_multiple
from tl_mma.layouts.smem import VECTOR_BYTES
from tl_mma.lowering import ptx
from tl_mma.lowering.buffers import a_fragment, accumulator_fragment, origin, pointer, shared_pointer
from tl_mma.lowering.emitter import Expr, Instruction, unrolled, when
from tl_mma.lowering.multiply import Multiply, Operand, Plan, Site
from tl_mma.lowering.shared_reads import SharedRead, choose_read
from tl_mma.lowering.waves import check_registers, choose_tiling, holds_whole_groups, usable_atoms
from tl_mma.schedules import Chip, MmaTiling
from tl_mma.schedules.wave_operand import WaveOperand, k_sharing

_F8F6F4_FORMATS = {"e4m3": 0, "e5m2": 1}
_MFMA_ACCUMULATOR_RUN = 4  # the adjacent elements of a 32-bit C that one lane holds


@cache
def instruction(atom: MmaAtom) -> Instruction:
    """Operands: the registers of C, of A and of B."""
    signature = ",".join(
        ptx.registers(mode, dtype, elements // atom.threads)
        for mode, dtype, elements in (
            ("+", atom.c_dtype, atom.m * atom.n),
            ("", atom.a_dtype, atom.m * atom.k),
            ("", atom.b_dtype, atom.n * atom.k),
        )
    )
    text = f"{atom.name} {{%0}}, {{%1}}, {{%2}}, {{%0}}"
    if atom.family == "mma.sync":
        return Instruction("mma_sync", f"{text};", signature)
    if atom.name.endswith("f8f6f4"):
        text += f" cbsz:{_F8F6F4_FORMATS[atom.a_dtype.name]} blgp:{_F8F6F4_FORMATS[atom.b_dtype.name]}"
    return Instruction("mfma", text, signature)


@dataclass(frozen=True)
class WarpPlan(Plan):
    """A plan, with the instruction that reads each operand that is in shared memory."""

    a_read: SharedRead | None
    b_read: SharedRead | None
    group_size: int  # the K that is read at a time


def plan(multiply: Multiply, chip: Chip, threads: range) -> Plan:
    operands = multiply.a, multiply.b
    family = multiply.family or chip.families[-1]
    for operand in operands:
        if operand.space == "tmem":
            raise ValueError(f"{operand.name} is in TMEM, which {family} cannot read; use a fragment or shared memory")
    tiling = choose_tiling(multiply, usable_atoms(multiply, chip, family), len(threads), _cost)
    tiling = replace(tiling, k_run=multiply.k_run if multiply.wave_tiling else _choose_k_run(multiply, tiling))
    require_multiple(multiply.shape[2], tiling.k_group_size, "the tile's K", f"whole runs of k_run={tiling.k_run}")
    check_registers(multiply, tiling, threads)
    a_tile, b_tile = (each.tile(each.swizzle_bytes) if each.space == "shared" else None for each in operands)
    # One instruction's B of 8 columns is only half of what ldmatrix can move.
    is_thin = family == "mma.sync" and tiling.wave_shape[1] == 8 and a_tile is None and b_tile is not None
    size = tiling.k_group_size * (2 if is_thin and multiply.shape[2] % (2 * tiling.k_group_size) == 0 else 1)
    a_read, b_read = (read_for(tiling, each, chip, size) if each.space == "shared" else None for each in operands)
    return WarpPlan(multiply, tiling, a_tile, b_tile, a_read, b_read, size)


def _cost(tiling: MmaTiling) -> tuple[int, ...]:
    """Blocks of 16 rows, the squarest share, since a wave reads its rows and its columns, and the longest K."""
    return abs(tiling.atom.m - 16), sum(tiling.wave_shape), tiling.waves[1], -tiling.atom.k


def _choose_k_run(multiply: Multiply, tiling: MmaTiling) -> int | None:
    """ldmatrix delivers mma.sync's own order. MFMA gets runs like the accumulator's, or else runs of 16 bytes."""
    if tiling.atom.family != "mfma":
        return None
    (own_run, lanes), bits = k_sharing(tiling.atom), tiling.atom.a_dtype.bits
    operands = multiply.a, multiply.b
    fragments = [operand for operand in operands if operand.space == "registers"]
    # Reads across K gain nothing from long runs, and short ones spread them over more banks.
    if bits in (16, 32) and (fragments or all(operand.major == "MN" for operand in operands)):
        runs = [_MFMA_ACCUMULATOR_RUN]
    else:
        runs = [run for run in (16, 8, 4, 2) if own_run < run <= VECTOR_BYTES * 8 // bits]
    for run in runs:
        if multiply.shape[2] % (run * lanes) == 0 and all(holds_whole_groups(each, run * lanes) for each in fragments):
            return run
    return None


def read_for(tiling: MmaTiling, operand: Operand, chip: Chip, k_extent: int | None = None) -> SharedRead:
    """The read that brings one K group of an operand from shared memory, or `k_extent` of it."""
    tile = tiling.operand(operand.name, k_extent or tiling.k_group_size)
    return choose_read(tile, operand.dtype.bits, operand.major, operand.alignment[operand.major == "K"], chip)


def fragments(plan: Plan, site: Site) -> dict[Any, Any]:
    """The layouts of the multiply's register tiles."""
    layouts = {site.c.buffer: accumulator_fragment(plan.tiling)}
    for operand, region in (plan.multiply.a, site.a), (plan.multiply.b, site.b):
        if operand.space == "registers":
            layout = a_fragment(plan.tiling, operand)
            if not layouts.setdefault(region.buffer, layout).is_equal(layout):
                raise ValueError(
                    f"the fragment `{region.buffer.name}` is two operands of one multiply, which need it in different "
                    "registers; pass one of them in shared memory"
                )
    return layouts


@dataclass(frozen=True)
class Registers:
    """One K group of an operand: a flat local buffer, or the part of a fragment that starts at `first_k`."""

    tile: WaveOperand
    operand: Operand
    buffer: Any
    first_k: Expr = 0

    def at(self, value: Expr, count: int, access: str) -> Expr:
        if len(self.buffer.shape) == 1:
            return pointer(self.buffer, (value,), count, access)
        row, k = self.tile.element(0, value)
        return pointer(self.buffer, self.operand.reorder(row, self.first_k + k), count, access)


def load(tiling: MmaTiling, read: SharedRead, region: Any, first_k: Expr, thread: Expr, into: Registers) -> None:
    """Read the K group that starts at `first_k` of a region. `thread` counts from the multiply's first."""
    tile, operand = into.tile, into.operand
    wave = thread // tiling.atom.threads if tiling.threads > tiling.atom.threads else 0
    first_row = tiling.wave_origin(wave)[operand.name == "B"]
    start, stage = operand.reorder(*origin(region)), [axis.min for axis in list(region.region)[:-2]]
    with unrolled(tile.values // read.values, "read") as number:
        row, k = read.start(tile, thread % tiling.atom.threads, number)
        indices = [*stage, *operand.reorder(start[0] + first_row + row, start[1] + first_k + k)]
        if read.instruction:
            source = shared_pointer(region.buffer, indices, read.run)
            read.instruction.emit(into.at(number * read.values, read.values, "w"), source)
        else:
            build.buffer_store(into.buffer, region.buffer[tuple(indices)], [number])


def _multiply_group(tiling: MmaTiling, a: Registers, b: Registers, c: Any) -> None:
    atom, (blocks_m, blocks_n), (rows, columns, _) = tiling.atom, tiling.wave_tiling, tiling.mma_block_size
    with (
        unrolled(a.tile.k_extent // atom.k, "step") as step,
        unrolled(blocks_m, "block_m") as block_m,
        unrolled(blocks_n, "block_n") as block_n,
    ):
        blocks = [
            each.at(each.tile.first_value(block, step), each.tile.block_values, "r")
            for each, block in ((a, block_m), (b, block_n))
        ]
        c_block = pointer(c, (block_m * rows, block_n * columns), atom.m * atom.n // atom.threads, "rw")
        instruction(atom).emit(c_block, *(reversed(blocks) if tiling.swap_a_b else blocks))


def emit(plan: Any, site: Site) -> None:
    multiply, tiling = plan.multiply, plan.tiling
    sources = (multiply.a, site.a, plan.a_read), (multiply.b, site.b, plan.b_read)
    tiles = {name: tiling.operand(name, plan.group_size) for name in "AB"}
    with build.sblock("mma"):
        buffers = {
            operand.name: IRBuilder.name(
                f"{operand.name.lower()}_registers", T.alloc_local((tiles[operand.name].values,), region.buffer.dtype)
            )
            for operand, region, read in sources
            if read
        }
        with when(site.clear):
            build.evaluate(T.clear(site.c.buffer))
        with unrolled(multiply.shape[2] // plan.group_size, "k_group") as group:
            first_k, registers = group * plan.group_size, []
            for operand, region, read in sources:
                if read:
                    registers.append(Registers(tiles[operand.name], operand, buffers[operand.name]))
                    load(tiling, read, region, first_k, site.thread_index - site.first_thread, registers[-1])
                else:
                    start = operand.reorder(*origin(region))[1] + first_k
                    registers.append(Registers(tiles[operand.name], operand, region.buffer, start))
            _multiply_group(tiling, registers[0], registers[1], site.c.buffer)
