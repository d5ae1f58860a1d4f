"""The variations of a matmul whose sums are multiplied by the f32 extras "scale_a" and "scale_b".

On Hopper the scales are gathered into shared memory well before they are needed. TMA would need them aligned.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.matmul_parts import Matmul, fill, multiply_in_place
from tl_mma.kernels.signature import Place
from tl_mma.schedules.hopper_quantised import may_end_in_halves
from tl_mma.schedules.matmul_problem import SCALE_BLOCK

_AXES = {"scale_a": "m", "scale_b": "n"}


class _Scaled(Matmul):
    @property
    def _gathers(self) -> bool:
        return self.config.instruction == "wgmma"

    @property
    def _half_width(self) -> int | None:
        """That of the half tiles that may make up the last round."""
        halves = may_end_in_halves(self.config) and "ends" not in self.extras
        return self.tile_shape[1] // 2 if halves else None

    def grid(self, blocks_per_sm: int = 1) -> tuple[Any, int, int]:
        blocks, y, z = super().grid(blocks_per_sm)
        if self._half_width:
            x = self.config.cluster_shape[0]
            halves = T.ceildiv(self.counts[0], x) * T.ceildiv(self.sizes["n"], self._half_width)
            blocks = T.min(T.max(1, halves), tl_mma.current_target().resident_clusters(x) * blocks_per_sm) * x
        return blocks, y, z

    def tiles(self, team: int = 0, teams: int = 1) -> Iterator[Place]:
        if not (width := self._half_width):
            yield from super().tiles(team, teams)
            return
        halves = T.ceildiv(self.sizes["n"], width)
        for row, half, is_half in tl_mma.halved_tiles(self.counts[0], halves, band_rows=self.config.band_rows):
            yield self.with_k({"m": row * self.tile_shape[0], "n": half * width, "is_half": is_half})

    def load(self, stage: Any, tile: Place, step: Any) -> None:
        for name, source in self.sources(tile, step).items():
            stage.load(source, stage[name], self._half_width if name == "b" and tile.get("is_half") else None)

    def _run(self, name: str) -> int:
        """How many adjacent places of a tile are sure to share one value of this scale."""
        return (
            math.gcd(self._half_width or self.extents["n"], SCALE_BLOCK) if "n_block" in self.extras[name].axes else 1
        )

    def _scale(self, name: str, start: Place, entry: Any) -> Any:
        """The `entry`th scale from `start` on. Past an edge, where sums are zero or unused, it is the last one."""
        axis = _AXES[name]
        across = T.min(start[axis] + entry * self._run(name), self.sizes[axis] - 1)
        k = T.min(start["k"], self.sizes["k"] - 1)
        blocks = {"k_block": T.truncdiv(k, SCALE_BLOCK), "n_block": T.truncdiv(across, SCALE_BLOCK)}
        return self.extras[name].at(start | {axis: across} | blocks)

    def _scale_slots(self) -> dict[str, tl_mma.Slot]:
        lengths = {name: self.extents[axis] // self._run(name) for name, axis in _AXES.items()}
        return {name: tl_mma.Slot((1, length), T.float32, holds="gathered") for name, length in lengths.items()}

    def gather(self, stage: Any, start: Place) -> None:
        for name in _AXES:
            stage.gather(partial(self._scale, name, start), name)

    def _factor(self, name: str, stage: Any, start: Place, first_column: int, row: Any, column: Any) -> Any:
        entry = (row if self.out.axes[-2] == _AXES[name] else first_column + column) // self._run(name)
        return stage.gathered(name, entry) if self._gathers else self._scale(name, start, entry)


class RowScaled(_Scaled):
    """The scales are (m) and (n), and multiply a tile's finished sums."""

    @property
    def _gathers(self) -> bool:
        return super()._gathers and not self.config.ping_pong  # there the other team's multiplies hide the loads

    def allocate(self) -> None:
        if self._gathers:
            self._scales = tl_mma.Pipeline(1, **self._scale_slots())

    def start(self, tile: Place) -> None:
        if self._gathers:
            with self._scales.produce() as stage:
                self.gather(stage, tile)

    def rescale(self, tile: Place, sums: dict[int, Any]) -> None:
        stage: Any = self._scales.acquire() if self._gathers else None
        for first_column, fragment in sums.items():
            multiply_in_place(fragment, [partial(self._factor, name, stage, tile, first_column) for name in _AXES])
        if self._gathers:
            stage.release()


class BlockScaled(_Scaled):
    """The scales are (m, k_block) and (k_block, n_block), and multiply each step's sums as they are promoted."""

    def slots(self) -> dict[str, tl_mma.Slot]:
        return super().slots() | (self._scale_slots() if self._gathers else {})

    def step_factors(self, tiles: Any, start: Place, shape: tuple[int, int], first_column: int) -> list[Any]:
        factors = [T.alloc_fragment(shape, T.float32) for _ in _AXES]  # only the few values that differ take registers
        for name, fragment in zip(_AXES, factors, strict=True):
            fill(fragment, partial(self._factor, name, tiles, start, first_column))
        return factors
