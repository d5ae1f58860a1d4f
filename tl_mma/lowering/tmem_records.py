"""What is known while tracing about one use of tensor memory."""

import math
from dataclasses import dataclass

from tl_mma.layouts import DType, ScaleFactors, as_dtype
from tl_mma.lowering.records import Record

WARPGROUP = 128  # four warps, since each reaches only its own quarter of the datapaths


@dataclass(frozen=True)
class TmemTile(Record):
    """An accumulator or an operand. Its layout follows from the multiplies that use it, which may be traced later."""

    name: str
    shape: tuple[int, int, int]  # stages, rows, columns
    dtype_name: str
    is_operand: bool
    letter: str | None  # the layout, if the author chose it

    @property
    def dtype(self) -> DType:
        return as_dtype(self.dtype_name)

    def __str__(self) -> str:
        stages, rows, columns = self.shape
        count = f"{stages} of " * (stages > 1)
        return f"{count}{rows}x{columns} {self.dtype} {'operand' if self.is_operand else 'accumulator'}"


@dataclass(frozen=True)
class Window(Record):
    """The part of one stage of a tile that is used. Pairs are (rows, columns)."""

    tile: TmemTile
    extents: tuple[int, int]
    alignment: tuple[int, int]  # it starts at a multiple of this; 0 if it starts at 0
    first_column: int | None  # None if that is a run-time value
    needs_tmem: bool  # registers cannot stand in: it is a slice, or it passes between threads

    def span(self, atom_columns: int) -> int:
        """The width of the equal pieces that the window's columns come in, none of which crosses between atoms."""
        first, columns = self.first_column, self.extents[1]
        in_one_atom = first is not None and first % atom_columns + columns <= atom_columns
        if in_one_atom or atom_columns == self.tile.shape[2]:
            return columns
        return math.gcd(columns, atom_columns, self.alignment[1])


@dataclass(frozen=True)
class Crew(Record):
    """Threads that use tensor memory together, numbered as they were traced."""

    first: int
    threads: int
    leads_pair: bool  # it runs only in the first block of a pair
    role_start: int | None  # the first thread of the role that it is in

    def includes(self, other: "Crew") -> bool:
        """Whether `other` is these threads, or a branch of them. Roles order their work with pipelines instead."""
        is_inside = self.first <= other.first and other.first + other.threads <= self.first + self.threads
        return is_inside and self.role_start == other.role_start


@dataclass(frozen=True)
class Issuer(Record):
    """The thread that issues, counted from its crew's first; or if `elected`, the first of the warp that elects one."""

    offset: int
    elected: bool


@dataclass(frozen=True)
class BlockScales(Record):
    """The scale factors of a multiply, and the tile that they pass through."""

    tile: TmemTile
    dtype_name: str  # "ue8m0" or "ue4m3"
    block: int  # the elements along K that one scales
    rows: tuple[int, int]  # for A and for B
    count: int  # in a row
    stages: tuple[int, int]  # the tile has a place for each

    @property
    def factors(self) -> tuple[ScaleFactors, ...]:
        return tuple(ScaleFactors(rows, self.count) for rows in self.rows)


@dataclass(frozen=True)
class TmemUse(Record):
    """What a multiply into tensor memory has that others do not."""

    c: Window
    a: Window | None
    crew: Crew
    ctas: int
    issuer: int | None  # which of the crew's threads issues; None elects one of its first warp
    scales: BlockScales | None = None

    def issuer_in(self, crew: Crew) -> Issuer:
        """Its issuer, in a crew that includes its own."""
        return Issuer(self.crew.first - crew.first + (self.issuer or 0), self.issuer is None and self.crew.threads > 1)


@dataclass(frozen=True)
class Move(Record):
    """A "load" into a fragment, a "store" from one, a "clear", or only the "wait" that comes before each of these.

    "scales" and "scales done" stand before and after a block-scaled multiply.
    """

    kind: str
    window: Window
    crew: Crew
    blocks: bool = False  # the fragment is laid out as register accumulators are, and not as a row for each thread
    scales: BlockScales | None = None

    @property
    def needs_place(self) -> bool:
        return self.window.needs_tmem and self.kind != "wait"
