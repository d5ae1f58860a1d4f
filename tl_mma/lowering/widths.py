"""A multiply whose N is a run-time value, as one block of assembly that jumps to the wgmmas of that width.

Written as statements, every join of the branches would have the compiler merge all of C's registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tilelang import tvm

from tl_mma.layouts import MmaAtom, SmemTile
from tl_mma.layouts.smem import VECTOR_BYTES
from tl_mma.lowering.descriptor_operands import Descriptors
from tl_mma.lowering.emitter import Expr, Instruction

_STEP = 8  # every N is a multiple
_REGISTERS = ".reg .pred again, adds; .reg .b32 lap, low; .reg .b64 a, b;"


@dataclass
class Block:
    """The operands of a block, which gather as its text is written."""

    kinds: list[str] = field(default_factory=list)
    values: list[Expr] = field(default_factory=list)

    def operand(self, kind: str, value: Expr) -> str:
        if isinstance(value, int | tvm.tirx.IntImm):
            return str(int(value))
        self.kinds.append(kind)
        self.values.append(value)
        return f"%{len(self.values) - 1}"

    def descriptors(self, name: str, source: Descriptors, mn: Expr, ks: range, laps: int) -> list[str]:
        """For each of one lap's `ks`, the text that puts the descriptor of the block at (mn, k) in register `name`."""
        first = self.operand("r", source.words.low_at(source.offset_bytes(mn, 0)))
        start = (
            f"mad.lo.u32 low, lap, {lap_units(source.tile, ks.stop)}, {first};"
            if laps > 1
            else f"mov.b32 low, {first};"
        )
        distances = [(source.offset_bytes(0, k) - source.offset_bytes(0, 0)) // VECTOR_BYTES for k in ks]
        moves = [self.operand("r", tvm.arith.Analyzer().simplify(tvm.runtime.convert(each))) for each in distances]
        return [f"{start} add.u32 low, low, {move}; mov.b64 {name}, {{low, {source.words.high}}};" for move in moves]

    def emit(
        self, atoms: Sequence[MmaAtom], columns: Expr, adds: Expr, laps: int, lap: Callable[[MmaAtom], str]
    ) -> None:
        """Run `lap` of the narrowest of `atoms` that covers `columns`. It gets `adds` as a predicate, at first."""
        lines = [f"setp.ne.u32 adds, {self.operand('r', adds)}, 0; mov.b32 lap, 0;"]
        if len(atoms) > 1:
            covering = [next(atom.n for atom in atoms if atom.n >= n) for n in range(0, atoms[-1].n + 1, _STEP)]
            entry = tvm.tirx.min((tvm.tirx.max(columns, 0) + _STEP - 1) // _STEP, len(covering) - 1)
            lines.append(f"widths: .branchtargets {', '.join(f'n_{n}' for n in covering)};")
            lines.append(f"mov.b32 low, {self.operand('r', entry)}; brx.idx.uni low, widths;")
        for atom in atoms:
            lines += f"n_{atom.n}:", lap(atom)
            if laps > 1:
                lines += "add.u32 lap, lap, 1; setp.eq.u32 adds, 0, 0;", f"setp.lt.u32 again, lap, {laps};"
                lines.append(f"@again bra.uni n_{atom.n};")
            lines.append("bra.uni done;")
        text = " ".join(["{", _REGISTERS, *lines, "done: }"])
        Instruction("wgmma", text, ",".join(self.kinds)).emit(*self.values)


def lap_units(tile: SmemTile, k: int) -> int:
    """What a descriptor's address moves by over the first `k` of K."""
    return int(tile.offset_bytes(0, k)) // VECTOR_BYTES


def repeats(tile: SmemTile, lap_k: int, ks: range) -> bool:
    """Whether each lap of `lap_k` reads the tile as the first does, a fixed distance further on."""
    return all(lap_units(tile, k) == k // lap_k * lap_units(tile, lap_k) + lap_units(tile, k % lap_k) for k in ks)
