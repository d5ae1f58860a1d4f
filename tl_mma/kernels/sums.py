"""The accumulators of a matmul's tile, and the f32 totals that they may be promoted to."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.signature import Place
from tl_mma.schedules.hopper_matmul import instruction_widths, loops_for_each_width

if TYPE_CHECKING:
    from tl_mma.kernels.matmul_parts import Matmul


class Sums:
    """The accumulators of one tile. Make them before the tile loop.

    A form that promotes may cover the tile's columns in several `passes`, which take turns with one accumulator.
    """

    def __init__(
        self, matmul: "Matmul", tiled: tl_mma.TiledMma | None = None, passes: int = 1, widths: Sequence[int] = ()
    ) -> None:
        # Those of the instructions that `matmul.columns` chooses among.
        self._widths = widths or instruction_widths(matmul.config.tile_widths, matmul.config.ping_pong)
        self._has_loop_for_each_width, self._width = loops_for_each_width(matmul.config), 0
        self._matmul, self._tiling, form = matmul, tiled.tiling if tiled else None, matmul.config.operands
        self._shape = shape = matmul.tile_shape[0], matmul.tile_shape[1] // passes
        results = range(form.results)
        self._sums = [tiled.alloc_c() if tiled else tl_mma.alloc_accumulator(shape, matmul.sum_type) for _ in results]
        self._totals = {  # by first column
            index * shape[1]: [T.alloc_fragment(shape, T.float32) for _ in results if form.promotes]
            for index in range(passes)
        }
        factors = range(2 * form.block_scaled * (passes > 1))  # these outlive their step
        self._factors = {column: [T.alloc_fragment(shape, T.float32) for _ in factors] for column in self._totals}
        self._across_cluster = tl_mma.ClusterSum()
        self._clear_totals()
        for factor in self._factors[max(self._totals)]:
            T.evaluate(T.clear(factor))

    def copies(self) -> Iterator[None]:
        """Around the K loop, which is then traced once, or once for each width."""
        if self._has_loop_for_each_width:
            for width in tl_mma.narrowest(self._matmul.columns, self._widths):
                self._width = width
                yield
        else:
            yield

    def loop(self, first: Any, end: Any) -> Any:
        """Unrolled, the copies would be slow to compile and no faster."""
        return T.unroll(first, end, unroll_factor=1) if self._has_loop_for_each_width else T.serial(first, end)

    def clear(self) -> None:
        """In place of a `first` step."""
        for each in self._sums:
            each.clear()

    def add(self, tiles: Any, first: Any, start: Place) -> None:
        """Add the products of the K step at `start`, from its shared `tiles` by name. The `first` step overwrites."""
        if len(self._passes(start)) > 1:
            self._add_in_passes(tiles, first, start)
            return
        factors = self.factors(tiles, start)  # after the multiplies, they would queue for shared memory behind them
        self.add_products(tiles, bool(self._totals[0]) or first)
        self.promote(factors)

    def _add_in_passes(self, tiles: Any, first: Any, start: Place) -> None:
        """The last pass is left running, and hides the wait for the next stage and the reads of its factors.

        Another warpgroup's pass keeps the tensor cores busy for no longer than one promotion takes.
        """
        columns = self._passes(start)
        for index, first_column in enumerate(columns):
            for kept, factor in zip(self._factors[first_column], self.factors(tiles, start, first_column), strict=True):
                _assign(kept, factor)
            self.promote(self._factors[columns[index - 1]], columns[index - 1], unless=index == 0 and first)
            self.add_products(tiles, True, first_column)

    def add_products(self, tiles: Any, clear: Any, first_column: int = 0) -> None:
        columns = slice(first_column, first_column + self._shape[1])
        for a, b, result, overwrites in products(self._matmul, tiles, clear):
            self.multiply(a, b[:, columns] if len(self._totals) > 1 else b, result, overwrites)

    def multiply(self, a: Any, b: Any, result: int, clear: Any) -> None:
        instruction = None if self._tiling else self._matmul.instruction
        options: Any = {"instruction": instruction, "tiling": self._tiling, "wait": False}
        if self._matmul.columns is not None:
            options |= {"columns": self._width or self._matmul.columns, "widths": self._widths}
        tl_mma.mma(a, b, self._sums[result], clear_accum=clear, **options)

    def factors(self, tiles: Any, start: Place, first_column: int = 0) -> list[Any]:
        return self._matmul.step_factors(tiles, start, self._shape, first_column)

    def promote(self, factors: list[Any], first_column: int = 0, unless: Any = False) -> None:
        """Add the step's sums to the totals, if the form has any."""
        for total, step in zip(self._totals[first_column], self._sums, strict=False):
            fragment = step.read()
            tl_mma.lay_out_like(total, fragment)
            promote(total, fragment, factors, unless)

    def finish(self, tile: Place) -> None:
        passes = self._passes(tile)
        # ptxas frees the accumulator's registers only if its last use is in a branch, and it is cleared afterwards.
        frees_sums = len(passes) > 1 and self._matmul.finish_needs_registers
        if len(passes) > 1:
            self.promote(self._factors[passes[-1]], passes[-1], unless=frees_sums and self._matmul.steps(tile) == 0)
        parts = {
            first_column: self._totals[first_column] or [tl_mma.as_f32(each.read()) for each in self._sums]
            for first_column in passes
        }
        self._matmul.rescale(tile, {first_column: fragments[0] for first_column, fragments in parts.items()})
        for first_column, fragments in parts.items():
            with self._across_cluster.owned(*fragments, columns=self._matmul.columns):
                self._matmul.finish(self._matmul.moved(tile, first_column), *fragments)
        self._clear_totals()
        if frees_sums:
            self.clear()

    def _passes(self, tile: Place) -> list[int]:
        """The first column of each."""
        return [0] if tile.get("is_half") else list(self._totals)

    def _clear_totals(self) -> None:
        for totals in self._totals.values():
            for total in totals:
                T.evaluate(T.clear(total))


def products(matmul: "Matmul", tiles: Any, clear: Any) -> Iterator[tuple[Any, Any, int, Any]]:
    """The (A, B, result, whether to overwrite it) of a step's multiplies. Only the first into a result may `clear`."""
    started = set()
    for left, right, result in matmul.terms:
        yield tiles[left], tiles[right], result, result not in started and clear
        started.add(result)


@T.macro
def promote(total: Any, step: Any, factors: list[Any], unless: Any = False) -> None:
    """Add a step's sums to the total, each times its factors."""
    if not unless:
        for i, j in T.Parallel(*total.shape):
            total[i, j] += step[i, j] * math.prod([each[i, j] for each in factors])


@T.macro
def _assign(fragment: Any, source: Any) -> None:
    for i, j in T.Parallel(*fragment.shape, coalesced_width=1):
        fragment[i, j] = source[i, j]
