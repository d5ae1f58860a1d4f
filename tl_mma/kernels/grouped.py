"""The variation of a matmul in which runs of A's rows each meet their own B."""

from collections.abc import Iterator
from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.matmul_parts import Matmul
from tl_mma.kernels.signature import Place
from tl_mma.kernels.sums import Sums


class Grouped(Matmul):
    """B, its scales and the bias may have a "group" axis, and the extra "ends" holds each group's last row plus one.

    A tile reads on into the next group's rows, and stores only its own. Rows after the last group are set to zero.
    Under `swap_ab` a tile multiplies only its share of the group. All the group's tiles take that same width, or blocks
    would drift apart, and no longer share their operands in L2.
    """

    def grid(self, blocks_per_sm: int = 1) -> tuple[Any, int, int]:
        """Every block that can run at once, since only the GPU knows how many tiles there are."""
        x, y, z = self.config.cluster_shape
        return tl_mma.current_target().resident_clusters(x * y * z) * blocks_per_sm * x, y, z

    def tiles(self, team: int = 0, teams: int = 1) -> Iterator[Place]:
        rows, ends, swap = self.sizes["m"], self.extras["ends"].buffer, self.config.swap_ab
        tile_m, tile_n = self.extents["m"], self.extents["n"]
        options: Any = {"band_rows": self.config.band_rows, "team": team, "teams": teams, "transposed": swap}
        if tl_mma.current_target().has_clusters:
            T.evaluate(T.pdl_sync())  # the kernel before may be writing the ends
        for tile in tl_mma.grouped_tiles(ends, rows, tile_m, self.counts[not swap], **options):
            place = {"m": tile.first_row, "n": tile.column * tile_n, "end": tile.end_row}
            if swap:
                self.columns, place["end"] = tile.rows, T.min(tile.end_row, tile.first_row + tile.rows)
            last = self.sizes["group"] - 1
            yield self.with_k(place | {"group": T.min(tile.group, last), "is_padding": tile.group > last})

    def sums(self, tiled: tl_mma.TiledMma | None = None, passes: int = 1) -> Sums:
        """Narrow tiles wait for memory, so they need fewer widths to choose from."""
        return Sums(self, tiled, passes, sorted({*range(16, self.tile_shape[1], 16), *self.config.tile_widths}))

    def load(self, stage: Any, tile: Place, step: Any) -> None:
        for name, source in self.sources(tile, step).items():
            stage.load(source, stage[name], self.columns if name == "a" else None)

    def steps(self, tile: Place) -> Any:
        return T.Select(tile["is_padding"], 1, self.k_steps)

    @property
    def finish_needs_registers(self) -> bool:
        return True  # lanes write a group's last rows

    def write(self, tile: Place, fragment: Any) -> None:
        _clear_if(tile["is_padding"], fragment)
        limit = {"columns": tile["end"] - tile["m"]} if self.config.swap_ab else {"end_row": tile["end"]}
        self.store(tile, fragment, **limit)


@T.macro
def _clear_if(condition: Any, fragment: Any) -> None:
    if condition:
        T.clear(fragment)
