"""Shared-memory operands that an instruction reads through descriptors."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tilelang import tvm

from tl_mma.layouts import MmaAtom, SmemDescriptor, SmemTile
from tl_mma.layouts.checks import require_multiple
from tl_mma.layouts.smem import SWIZZLE_BYTES, VECTOR_BYTES
from tl_mma.lowering import ptx
from tl_mma.lowering.buffers import identify_layout, origin, stage_pointer, tile_layout
from tl_mma.lowering.emitter import Expr, bind, unsigned
from tl_mma.lowering.multiply import Operand

_ADDRESS_MASK = 0x3FFFF  # in a cluster, the bits above these hold the block's rank


def with_layout(operand: Operand, buffer: Any, layout: Any) -> Operand:
    """The operand, given the layout that its shared buffer has."""
    try:
        swizzle_bytes, column_major = identify_layout(buffer, layout)
    except ValueError:
        for page_dense, base_bytes in (True, 16), (False, 32), (True, 32):
            rare = replace(operand, swizzle_bytes=128, page_dense=page_dense, swizzle_base_bytes=base_bytes)
            with suppress(ValueError):  # the buffer's shape does not allow this one
                if layout.is_equal(tile_layout(buffer, rare.tile(128))):
                    return rare
        raise
    return replace(operand, swizzle_bytes=swizzle_bytes, column_major=column_major)


def choose_tile(operand: Operand, atom: MmaAtom, block_starts: Iterable[int]) -> SmemTile:
    """The operand's layout, with the widest swizzle in whose atoms every instruction's block can start."""
    name, (mn_alignment, k_alignment) = operand.name, operand.alignment
    if operand.major == "MN" and not atom.allows_mn_major:
        raise ValueError(
            f"{name} is {operand.dtype} and contiguous along {'M' if name == 'A' else 'N'}, but {atom.family} reads "
            f"that type only with K contiguous; store A as (M, K) and B as (N, K) with transpose_B=True"
        )
    require_multiple(k_alignment, atom.k, f"the start of {name}'s slice along K", "the instruction's K")
    require_multiple(mn_alignment, 8, f"the start of {name}'s slice across K", "descriptors address groups of 8")
    tile = operand.tile(operand.swizzle_bytes)
    if operand.major == "K":
        return tile
    step_bytes = math.gcd(mn_alignment, *block_starts) * operand.dtype.bits // 8
    widest = max(width for width in SWIZZLE_BYTES if width <= tile.swizzle_bytes and step_bytes % (width or 1) == 0)
    if widest != tile.swizzle_bytes and operand.swizzle_bytes is not None:
        raise ValueError(
            f"instructions start every {step_bytes} bytes along {name}'s contiguous axis, but each must start on an "
            f"atom of its {tile.swizzle_bytes}-byte swizzle; use swizzle_bytes={widest}, or a wider tile"
        )
    return operand.tile(widest)


@dataclass(frozen=True)
class DescriptorWords:
    """A descriptor whose address is a run-time value."""

    low: Expr
    high: int

    @classmethod
    def emit(cls, descriptor: SmemDescriptor, region: Any, name: str) -> "DescriptorWords":
        high, low = divmod(descriptor.encode(), 1 << 32)
        address = bind(ptx.OPERAND_ADDRESS(stage_pointer(region)), f"{name}_address")
        return cls(((address & unsigned(_ADDRESS_MASK)) >> unsigned(4)) + unsigned(low), high)

    def low_at(self, offset_bytes: Expr) -> Expr:
        return self.low + unsigned(offset_bytes // VECTOR_BYTES)

    def at(self, offset_bytes: Expr) -> Expr:
        return tvm.tirx.const(self.high << 32, "uint64") | self.low_at(offset_bytes).astype("uint64")


@dataclass(frozen=True)
class Descriptors:
    """The descriptors of one operand's blocks."""

    tile: SmemTile
    start: tuple[Expr, Expr]
    words: DescriptorWords

    @classmethod
    def emit(cls, operand: Operand, tile: SmemTile, region: Any, target: str) -> "Descriptors":
        words = DescriptorWords.emit(SmemDescriptor.from_tile(tile, target), region, operand.name.lower())
        return cls(tile, operand.reorder(*origin(region)), words)

    def at(self, mn: Expr, k: Expr) -> Expr:
        """The descriptor of the block at (mn, k) of the operand."""
        return self.words.at(self.offset_bytes(mn, k))

    def offset_bytes(self, mn: Expr, k: Expr) -> Expr:
        return self.tile.offset_bytes(self.start[0] + mn, self.start[1] + k)
