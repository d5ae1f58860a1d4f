"""The variation of an f32 matmul that splits its left operands in registers, which saves a pass over them."""

from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.elementwise import below_tf32
from tl_mma.kernels.matmul_parts import Matmul, fill
from tl_mma.kernels.signature import Place
from tl_mma.kernels.sums import Sums


class SplitInRegisters(Matmul):
    """The tensors given as the left operands' low parts are never read."""

    def _is_loaded(self, name: str) -> bool:
        return not (self.is_left(name) and name.endswith("_low"))

    def slots(self) -> dict[str, tl_mma.Slot]:
        return {name: slot for name, slot in super().slots().items() if self._is_loaded(name)}

    def sources(self, tile: Place, step: Any) -> dict[str, Any]:
        return {name: source for name, source in super().sources(tile, step).items() if self._is_loaded(name)}

    def sums(self, tiled: tl_mma.TiledMma | None = None, passes: int = 1) -> Sums:
        return _SplitSums(self)


class _SplitSums(Sums):
    def __init__(self, matmul: SplitInRegisters) -> None:
        super().__init__(matmul)
        lefts = filter(matmul.is_left, matmul.operands)
        self._parts = {name: T.alloc_fragment(matmul.operand_shape(name), T.float32) for name in lefts}

    def add_products(self, tiles: Any, clear: Any, first_column: int = 0) -> None:
        for name in self._parts:
            if not name.endswith("_low"):
                self._split(tiles[name], self._parts[name], self._parts[f"{name}_low"])
        rights = {name: tiles[name] for name in self._matmul.operands if name not in self._parts}
        super().add_products(rights | self._parts, clear)

    @staticmethod
    def _split(tile: Any, whole: Any, low: Any) -> None:
        T.evaluate(T.copy(tile, whole))
        fill(low, lambda i, j: below_tf32(whole[i, j]))
