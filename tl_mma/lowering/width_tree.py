"""A multiply whose N is a run-time value, as one block of assembly: a tree of branches with a wgmma in each leaf.

Written as statements, every join of the tree would have the compiler merge all of C's registers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tilelang import tvm

from tl_mma.layouts import MmaAtom, SmemTile
from tl_mma.layouts.smem import VECTOR_BYTES
from tl_mma.lowering.descriptor_operands import Descriptors
from tl_mma.lowering.emitter import Expr, Instruction

_REGISTERS = ".reg .pred wider, again, adds; .reg .b32 lap, low; .reg .b64 a, b;"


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
        wanted = self.operand("r", columns)

        def tree(atoms: Sequence[MmaAtom]) -> Iterator[str]:
            if half := len(atoms) // 2:
                yield f"setp.gt.s32 wider, {wanted}, {atoms[half - 1].n}; @wider bra.uni from_{atoms[half].n};"
                yield from (*tree(atoms[:half]), f"from_{atoms[half].n}:", *tree(atoms[half:]))
            elif laps == 1:
                yield f"{lap(atoms[0])} bra.uni done;"
            else:
                yield f"lap_{atoms[0].n}: {lap(atoms[0])} add.u32 lap, lap, 1; setp.eq.u32 adds, 0, 0;"
                yield f"setp.lt.u32 again, lap, {laps}; @again bra.uni lap_{atoms[0].n}; bra.uni done;"

        start = f"setp.ne.u32 adds, {self.operand('r', adds)}, 0; mov.b32 lap, 0;"
        text = " ".join(["{", _REGISTERS, start, *tree(atoms), "done: }"])
        Instruction("wgmma", text, ",".join(self.kinds)).emit(*self.values)


def lap_units(tile: SmemTile, k: int) -> int:
    """What a descriptor's address moves by over the first `k` of K."""
    return int(tile.offset_bytes(0, k)) // VECTOR_BYTES


def repeats(tile: SmemTile, lap_k: int, ks: range) -> bool:
    """Whether each lap of `lap_k` reads the tile as the first does, a fixed distance further on."""
    return all(lap_units(tile, k) == k // lap_k * lap_units(tile, lap_k) + lap_units(tile, k % lap_k) for k in ks)
