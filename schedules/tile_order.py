"""The order in which a persistent grid visits output tiles."""

from collections.abc import Callable
from operator import floordiv

from tl_mma.layouts.algebra import Index


def banded_tile(
    index: Index,
    rows: Index,
    columns: Index,
    band_rows: Index,
    minimum: Callable[[Index, Index], Index] = min,
    over_band: Callable[[Index, Index], Index] = floordiv,
    over_height: Callable[[Index, Index], Index] = floordiv,
) -> tuple[Index, Index]:
    """The (row, column) of the `index`th tile, walking down each column of a band of `band_rows` rows.

    Tiles that run together then form a near-square, so they share their operands in L2. Every other band runs
    backwards, and so starts on the columns that the last one left in the cache.
    """
    band = over_band(index, band_rows * columns)
    in_band = index - band * band_rows * columns
    height = minimum(band_rows, rows - band * band_rows)
    column = over_height(in_band, height)
    backwards = band % 2
    return band * band_rows + in_band - column * height, (1 - backwards) * column + backwards * (columns - 1 - column)
