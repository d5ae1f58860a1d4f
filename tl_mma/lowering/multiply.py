"""A tile multiply as it was asked for, and as a family of instructions will do it."""

from dataclasses import dataclass
from typing import Any

import tvm_ffi

from tl_mma.layouts import DType, SmemTile, Tcgen05Atom, as_dtype
from tl_mma.layouts.atoms.tcgen05 import block_scaled_atoms
from tl_mma.lowering.emitter import Expr, Instruction
from tl_mma.lowering.records import Record
from tl_mma.lowering.tmem_records import TmemUse
from tl_mma.schedules import MmaTiling

_CARRIER = "clear_with"


def clear_with(clear: Expr, *values: Expr) -> Expr:
    """TileLang's op has one run-time value, its clear flag. This stands for it, and carries others to the `Site`."""
    return Instruction(_CARRIER, "", "r" + ",r" * len(values), "bool")(clear, *values)


def carried(flag: Expr) -> list[Expr]:
    """The clear flag itself, and then what `clear_with` was given."""
    instruction = Instruction.of_call(flag)
    return list(flag.args)[3:] if instruction and instruction.name == _CARRIER else [flag]


@tvm_ffi.register_error  # so that it keeps its type on the way out through TileLang
class MultiplyError(ValueError):
    """A multiply that the target cannot do as asked."""


@dataclass(frozen=True)
class Operand(Record):
    """What is known while tracing about A or B: a slice of the last two axes of a buffer. Pairs are (MN, K)."""

    name: str  # "A" or "B"
    dtype_name: str
    space: str  # "shared", "registers" or "tmem"
    extents: tuple[int, int]
    buffer_extents: tuple[int, int]
    alignment: tuple[int, int]  # the slice starts at a multiple of this; 0 if it starts at 0
    k_is_last_axis: bool
    column_major: bool = False  # the buffer's layout makes its second-last axis contiguous
    swizzle_bytes: int | None = None  # None leaves the layout to the multiply
    page_dense: bool = False
    swizzle_base_bytes: int = 16

    @property
    def dtype(self) -> DType:
        return as_dtype(self.dtype_name)

    @property
    def major(self) -> str:
        return "K" if self.k_is_last_axis != self.column_major else "MN"

    def tile(self, swizzle_bytes: int | None) -> SmemTile:
        """The whole buffer, or one stage of it."""
        options: Any = {"page_dense": self.page_dense, "swizzle_base_bytes": self.swizzle_base_bytes}
        return SmemTile(*self.buffer_extents, self.dtype, self.major, swizzle_bytes, **options)

    def reorder(self, first: Any, second: Any) -> tuple[Any, Any]:
        """Buffer axes as (MN, K), or back."""
        return (first, second) if self.k_is_last_axis else (second, first)


@dataclass(frozen=True)
class Multiply(Record):
    """All that is static about one `mma` call."""

    a: Operand
    b: Operand
    c_dtype_name: str
    policy: str  # "Square", "FullRow" or "FullCol"
    family: str | None
    atom_label: str | None
    wave_tiling: tuple[int, int] | None
    wait: bool
    swap_a_b: bool | None = None  # None leaves it to the family
    k_run: int | None = None
    tmem: TmemUse | None = None  # None if C is in registers
    widths: tuple[int, ...] = ()  # what a run-time number of columns is rounded up to
    laps: int = 1  # of a loop over K; each is a group of its own to wgmma's waits

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.a.extents[0], self.b.extents[0], self.a.extents[1]

    @property
    def c_dtype(self) -> DType:
        return as_dtype(self.c_dtype_name)

    def scaled_atoms(self) -> tuple[Tcgen05Atom, ...]:
        """The block-scaled instructions for it, if it has scales. With scales, a u8 holds two e2m1 values."""
        if not (scales := self.tmem and self.tmem.scales):
            return ()
        a, b = (operand.dtype_name.replace("u8", "e2m1") for operand in (self.a, self.b))
        if (a == "e2m1") != (b == "e2m1") or self.c_dtype_name != "f32":
            raise ValueError(
                f"A, B and C are {a}, {b} and {self.c_dtype}, but with scales A and B must both be fp8 or both packed "
                "e2m1, and C f32"
            )
        atoms = block_scaled_atoms(a, b, scales.dtype_name, scales.block)
        return tuple(atom for atom in atoms if self.atom_label in (None, atom.label))


@dataclass(frozen=True)
class Plan:
    """The instruction, tiling and shared-memory layouts that a multiply gets. A register operand has no tile."""

    multiply: Multiply
    tiling: MmaTiling
    a_tile: SmemTile | None
    b_tile: SmemTile | None

    @property
    def instruction(self) -> str:
        return self.tiling.atom.name

    def __str__(self) -> str:
        places = (
            f"{operand.name} {tile.major}-major, swizzle_bytes={tile.swizzle_bytes}"
            if tile
            else f"{operand.name} in {operand.space}"
            for operand, tile in ((self.multiply.a, self.a_tile), (self.multiply.b, self.b_tile))
        )
        return f"{'x'.join(map(str, self.multiply.shape))}: {self.tiling}; {'; '.join(places)}"


@dataclass(frozen=True)
class Site:
    """The run-time side of a multiply: its buffer regions, its clear flag, and the threads that run it."""

    a: Any
    b: Any
    c: Any
    clear: Expr
    thread_index: Expr
    threads: range
    memory: Any = None  # the kernel's MemoryMap, where tensor memory is used
    values: tuple[Expr, ...] = ()  # with `widths`, the columns of C that are wanted; with scales, their stages

    @property
    def first_thread(self) -> int:
        return self.threads.start
