"""Stages whose size is a run-time value, packed one after another into one piece of shared memory."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import tilelang.language as T
from tvm.script.ir_builder import IRBuilder

from tl_mma.language.tensors import matrix_extents
from tl_mma.language.trace import computed_once
from tl_mma.layouts import SmemTile
from tl_mma.lowering.buffers import kept_address
from tl_mma.lowering.emitter import Expr, unsigned
from tl_mma.lowering.host_values import on_host

UNIT_BYTES = 1024  # the longest swizzle period: every tile starts on one


@dataclass(frozen=True)
class PackedTile:
    """A tile of a packed stage, or a slice of one. TileLang does not know its layout, so only `mma` can read it."""

    region: Any
    layout: SmemTile

    def __getitem__(self, key: Any) -> "PackedTile":
        is_whole = matrix_extents(self.region, "a tile") == (self.layout.mn, self.layout.k)
        if not is_whole or not isinstance(key, tuple) or [type(axis) for axis in key] != [slice, slice]:
            self._refuse()
        return replace(self, region=self.region.buffer[(self.region.region[0].min, *key)])

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            f"`{self.region.buffer.name}` is in a Pipeline with size_bytes, so it can only be loaded, sliced once and "
            "multiplied; drop size_bytes to use its elements"
        )

    __setitem__ = __tvm_ffi_object__ = _refuse


def unpacked(value: Any) -> Any:
    return value.region if isinstance(value, PackedTile) else value


class StagePool:
    """Add the tiles of a stage, and then `close` it."""

    def __init__(self, size_bytes: int) -> None:
        self._units = size_bytes // UNIT_BYTES
        self._memory = IRBuilder.name("stages", T.alloc_shared((self._units * UNIT_BYTES,), "uint8"))
        self._start = kept_address(self._memory)
        self._stage_units: Expr = 0
        self._most_stage_units = 0

    def add(self, name: str, layout: SmemTile, used_bytes: Expr) -> tuple[Any, Expr]:
        """A buffer whose first axis has the tile start at every unit in turn, and the tile's unit within a stage."""
        shape, strides = (layout.mn, layout.k), (UNIT_BYTES * 8 // layout.dtype.bits, layout.k, 1)
        options = {"data": self._memory.data, "scope": self._memory.scope()}
        view = T.StridedTensor((self._units, *shape), strides, layout.dtype.tilelang, **options)
        first, self._stage_units = self._stage_units, self._stage_units + T.ceildiv(used_bytes, UNIT_BYTES)
        self._most_stage_units += -(-layout.size_bytes // UNIT_BYTES)
        return IRBuilder.name(name, view), first

    def close(self, most_stages: int, least_stage_bytes: int) -> Expr:
        """How many stages fit."""
        least_units = -(-least_stage_bytes // UNIT_BYTES)
        if (needed := min(2, most_stages) * max(self._most_stage_units, least_units)) > self._units:
            raise ValueError(
                f"size_bytes is {self._units * UNIT_BYTES}, but must hold two stages of whole tiles; use at least "
                f"{needed * UNIT_BYTES}, or smaller tiles"
            )
        self._stage_units = T.max(self._stage_units, least_units)
        return computed_once(on_host(T.min(most_stages, T.truncdiv(self._units, self._stage_units))), "stage_count")

    def unit(self, stage: Expr, first: Expr = 0) -> Expr:
        return stage * self._stage_units + first

    def address(self, stage: Expr, first: Expr = 0) -> Expr:
        return self._start + unsigned(self.unit(stage, first) * UNIT_BYTES)
