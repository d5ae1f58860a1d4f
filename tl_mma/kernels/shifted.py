"""The variation of a matmul whose left operand is read where it lies, although its rows do not start on 16 bytes."""

from dataclasses import replace
from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.matmul_parts import Matmul
from tl_mma.kernels.signature import Place
from tl_mma.kernels.sums import Sums
from tl_mma.layouts.shifted import BLOCK_K


class ShiftedRows(Matmul):
    """The left operand has "stored_k" for "k". The right one is padded, and in the order of `layouts.shifted`."""

    def slot(self, name: str) -> tl_mma.Slot:
        if not self.is_left(name):
            return replace(super().slot(name), evict="normal")
        config, tensor = self.config, self.operands[name].buffer
        shape, evict = (self.tile_shape[0], config.k_step), "first" if config.stream_b else "normal"
        return tl_mma.Slot(
            shape, tensor, 1, config.partitioned_multicast, evict=evict, zero_fill=False, holds="shifted"
        )

    def step_start(self, tile: Place, step: Any) -> Place:
        start = super().step_start(tile, step)
        return start | {"stored_k": start["k"]}

    def weight_sources(self, tile: Place, step: Any) -> dict[str, Any]:
        return {name: source for name, source in self.sources(tile, step).items() if self.is_left(name)}

    def prefetch_weights(self) -> None:
        in_place = self.operands[self.terms[0][0]].transposed().at({})
        tl_mma.prefetch_rows(
            in_place, self._prefetch_kib, parts=self._splits, part_rows=self.k_steps * self.config.k_step
        )

    def sums(self, tiled: tl_mma.TiledMma | None = None, passes: int = 1) -> Sums:
        return _ShiftedSums(self)


class _ShiftedSums(Sums):
    def __init__(self, matmul: ShiftedRows) -> None:
        super().__init__(matmul)
        self._left, self._right, _ = matmul.terms[0]
        slot = matmul.slot(self._left)
        self._reader = tl_mma.ShiftedReader(slot)
        self._realigned = T.alloc_fragment((slot.shape[0], BLOCK_K), slot.dtype)

    def add(self, tiles: Any, first: Any, start: Place) -> None:
        """While one warpgroup realigns, the other multiplies."""
        for k in range(0, self._matmul.config.k_step, BLOCK_K):
            self._reader.read(tiles[self._left], k)
            tl_mma.wait(self._realigned)
            self._reader.realign(self._realigned, self._matmul.sizes["stored_k"] - start["k"] - k)
            self.multiply(self._realigned, tiles[self._right][k : k + BLOCK_K, :], 0, clear=k == 0 and first)
