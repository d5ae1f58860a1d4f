"""Our layouts as TileLang's, and pointers into the buffers that have them."""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T
from tilelang import layout as stock
from tilelang import tvm

from tl_mma.layouts import SmemTile, Swizzle, as_dtype
from tl_mma.layouts.smem import SWIZZLE_BYTES
from tl_mma.lowering import ptx
from tl_mma.lowering.emitter import Expr, bind
from tl_mma.lowering.multiply import Operand
from tl_mma.schedules import MmaTiling

_ACCESS_MASKS = {"": 0, "r": 1, "w": 2, "rw": 3}
# TileLang reconciles two wishes for one buffer only when both are spelled as its own swizzles.
_STOCK_SWIZZLES = {
    32: stock.make_quarter_bank_swizzled_layout,
    64: stock.make_half_bank_swizzled_layout,
    128: stock.make_full_bank_swizzled_layout,
}


def matrix_tile(buffer: Any, swizzle_bytes: int | None, column_major: bool) -> SmemTile:
    """The tile, indexed (row, column), that stores the last two axes of a shared buffer."""
    rows, columns = (int(extent) for extent in list(buffer.shape)[-2:])
    return SmemTile(rows, columns, as_dtype(buffer.dtype), "MN" if column_major else "K", swizzle_bytes)


def shared_layout(buffer: Any, swizzle_bytes: int | None = None, *, column_major: bool = False) -> Any:
    """A layout for `T.annotate_layout` that tensor cores can read. By default it has the widest swizzle that fits."""
    tile = matrix_tile(buffer, swizzle_bytes, column_major)
    return tile_layout(buffer, tile, column_major)


def tile_layout(buffer: Any, tile: SmemTile, column_major: bool = False) -> Any:
    """The layout of a buffer whose every stage is stored as `tile`, along its last axis unless `column_major`."""
    if tile.swizzle_bytes and not (column_major or tile.page_dense or tile.swizzle_base_bytes != 16):
        return _STOCK_SWIZZLES[tile.swizzle_bytes](buffer)

    def position(*indices: Expr) -> list[Expr]:
        *stage, row, column = indices
        outer, inner = (column, row) if column_major else (row, column)
        width, vector = tile.chunk_elements, 8 * tile.swizzle_base_bytes // tile.dtype.bits
        in_row, rows = inner % width // vector, 128 // tile.swizzle_base_bytes
        if tile.swizzle_bytes:
            in_row = _xor(in_row, outer % rows // (128 // tile.swizzle_bytes), width // vector)
        chunk = [outer // rows, inner // width, outer % rows] if tile.page_dense else [inner // width, outer]
        return [*stage, *chunk, in_row * vector + inner % vector]

    return T.Layout(list(buffer.shape), position)


def swizzled_layout(buffer: Any, swizzle: Swizzle) -> Any:
    """A row-major layout under any swizzle of byte offsets."""
    tile = matrix_tile(buffer, 0, column_major=False)
    element_bytes = tile.dtype.bits // 8
    if 1 << swizzle.base < element_bytes or tile.size_bytes % (1 << swizzle.base + swizzle.bits):
        raise ValueError(
            f"{swizzle} moves units of {1 << swizzle.base} bytes in groups of {1 << swizzle.bits}, but must keep "
            f"elements of {element_bytes} bytes whole and inside the {tile.size_bytes} of `{buffer.name}`"
        )
    unit, group = (1 << swizzle.base) // element_bytes, 1 << swizzle.bits

    def position(*indices: Expr) -> list[Expr]:
        *stage, row, column = indices
        offset = row * tile.k + column
        moved = _xor(offset // unit, offset // (unit << swizzle.shift), group)
        return [*stage, offset // (unit * group), moved * unit + offset % unit]

    return T.Layout(list(buffer.shape), position)


def _xor(value: Expr, key: Expr, modulus: int) -> Expr:
    """(value XOR key) % modulus, bit by bit, since TileLang inverts sums but not XOR."""
    return sum((value // (1 << bit) + key // (1 << bit)) % 2 * (1 << bit) for bit in range(modulus.bit_length() - 1))


def identify_layout(buffer: Any, layout: Any) -> tuple[int, bool]:
    """The (swizzle_bytes, column_major) for which `shared_layout` gives this layout."""
    for column_major in (False, True):
        for swizzle_bytes in reversed(SWIZZLE_BYTES):
            try:
                if layout.is_equal(shared_layout(buffer, swizzle_bytes, column_major=column_major)):
                    return swizzle_bytes, column_major
            except ValueError:  # the buffer's shape does not allow this one
                continue
    raise ValueError(
        f"the layout of `{buffer.name}` is not one that tensor cores read (8-row atoms with no swizzle, or one of 32, "
        f"64 or 128 bytes); drop its annotation, or use tl_mma.shared_layout({buffer.name}, swizzle_bytes)"
    )


def accumulator_fragment(tiling: MmaTiling) -> Any:
    return T.Fragment(tiling.shape, forward_fn=tiling.c)


def a_fragment(tiling: MmaTiling, operand: Operand) -> Any:
    """The layout of A, or of B, in registers. Every wave that needs an element has a copy."""

    def owner(row: Expr, column: Expr, copy: Any = None) -> tuple[Expr, Expr]:
        (mn, k), rest = operand.reorder(row, column), (operand.buffer_extents[1], 0 if copy is None else copy.var)
        return tiling.a(mn, k, *rest) if operand.name == "A" else tiling.b(k, mn, *rest)

    copies = tiling.waves[operand.name == "A"]
    return T.Fragment(operand.reorder(*operand.buffer_extents), forward_fn=owner, replicate=copies)


def pointer(buffer: Any, indices: Sequence[Expr], elements: int, access: str = "r") -> Expr:
    """A pointer to one element. TileLang applies the buffer's layout: for a fragment, this finds the register."""
    offset: Expr = 0
    for index, extent in zip(indices, buffer.shape, strict=True):
        offset = offset * extent + index
    mask = _ACCESS_MASKS[access]
    return tvm.tirx.tvm_access_ptr(tvm.tirx.type_annotation(buffer.dtype), buffer.data, offset, elements, mask)


def shared_pointer(buffer: Any, indices: Sequence[Expr], elements: int, access: str = "r") -> Expr:
    """As `pointer`, with no division to recover run-time indices. TileLang adds no barrier for an empty `access`."""
    operation = tvm.ir.Op.get("tl.access_ptr")  # T.access_ptr has no empty access
    return tvm.tirx.call_intrin("handle", operation, buffer[tuple(indices)], elements, _ACCESS_MASKS[access])


def stage_pointer(region: Any) -> Expr:
    """A pointer to the whole matrix that a region of a shared buffer lies in."""
    rows, columns = list(region.buffer.shape)[-2:]
    first = region.buffer[(*(axis.min for axis in list(region.region)[:-2]), 0, 0)]
    return T.access_ptr(first, "r", extent=int(rows * columns))


def shared_address(buffer: Any) -> Expr:
    """The 32-bit address of a shared buffer whose accesses we order ourselves. TileLang adds no barriers for them."""
    return ptx.SHARED_ADDRESS(buffer.access_ptr("rw"))


def kept_address(buffer: Any) -> Expr:
    """`shared_address`, in a register. ptxas would work it out at each use, from a special register that is slow."""
    return bind(ptx.BROADCAST(shared_address(buffer)), "address")


def origin(region: Any) -> tuple[Expr, Expr]:
    """Where a region starts on its buffer's last two axes."""
    row, column = (axis.min for axis in list(region.region)[-2:])
    return row, column
