"""Copies between global and shared memory by the tensor memory accelerator."""

from typing import Any

import tilelang.language as T
from tilelang import tvm

from tl_mma.language.tensors import Corner, is_column_major, strides
from tl_mma.layouts import SmemTile
from tl_mma.layouts.checks import unknown
from tl_mma.layouts.smem import SWIZZLE_BYTES, VECTOR_BYTES
from tl_mma.lowering.emitter import Expr

tirx = tvm.tirx

MAX_BOX_ROWS = 256
MAX_RANK = 5
_DATA_TYPES = {8: 0, 16: 1, 32: 2, 64: 4}  # CUtensorMapDataType's unsigned types: a copy needs only the width
_TF32 = 11  # rounded as it is loaded
_SECTOR_BYTES = 32
_L2_PROMOTION_BYTES = (0, 64, 128, 256)  # what a miss fetches from memory
# What `createpolicy.fractional` gives for the whole of an access.
_L2_POLICIES = {"normal": 0x1000000000000000, "first": 0x12F0000000000000, "last": 0x14F0000000000000}


def l2_policy(evict: str) -> Expr:
    if evict not in _L2_POLICIES:
        raise unknown("eviction order", evict, _L2_POLICIES)
    return tirx.const(_L2_POLICIES[evict], "uint64")


def _axes(tensor: Any) -> list[int]:
    """The tensor's axes from the contiguous one outwards."""
    axes = list(reversed(range(len(tensor.shape))))
    return [axes[1], axes[0], *axes[2:]] if is_column_major(tensor) else axes


def obstacle(tensor: Any) -> str | None:
    """Why TMA cannot address this tensor, if that is known while tracing. The launch checks run-time strides."""
    inner, *outer = (strides(tensor)[axis] for axis in _axes(tensor))
    if len(outer) >= MAX_RANK:
        return f"it has {len(outer) + 1} axes, and TMA takes {MAX_RANK}; merge some"
    if not isinstance(inner, tirx.IntImm) or inner.value != 1:
        return f"its strides are {strides(tensor)}, and one of the last two must be the constant 1"
    for stride in outer:
        if isinstance(stride, tirx.IntImm) and stride.value * tensor.dtype.bits % (8 * VECTOR_BYTES):
            step = 8 * VECTOR_BYTES // tensor.dtype.bits
            return (
                f"a stride is {stride.value} elements, and must be a multiple of 16 bytes; pad to a multiple of {step}"
            )
    return None


def box_operands(corner: Corner, tile: SmemTile, box_rows: Expr, promotion_bytes: int | None = None) -> list[Expr]:
    """The tensor map and coordinates that move `box_rows` rows of one chunk of `tile`, starting at `corner`."""
    tensor, axes = corner.tensor, _axes(corner.tensor)
    if reason := obstacle(tensor):
        raise ValueError(f"TMA cannot address `{tensor.name}`: {reason}")
    element_bytes = tensor.dtype.bits // 8
    promotion: Expr = _L2_PROMOTION_BYTES.index(promotion_bytes or 256)
    if promotion_bytes is None:  # rows that start inside a sector are read a seventh faster with less
        row_bytes = strides(tensor)[axes[1]].astype("int64") * element_bytes
        promotion -= T.min(1, T.truncmod(row_bytes, _SECTOR_BYTES))
    tensor_map = T.create_tma_descriptor(
        _TF32 if "tfloat32" in str(tensor.dtype) else _DATA_TYPES[tensor.dtype.bits],
        len(axes),
        tensor.data,
        *(tensor.shape[axis] for axis in axes),
        *(strides(tensor)[axis].astype("int64") * element_bytes for axis in axes),
        *(tile.chunk_elements, box_rows, *[1] * (len(axes) - 2)),
        *[1] * len(axes),
        0,  # not interleaved
        SWIZZLE_BYTES.index(tile.swizzle_bytes),
        promotion,
        0,  # elements outside the tensor read as zero
    )
    return [tensor_map, *(tirx.const(0, "int32") + corner.indices[axis] for axis in axes)]
