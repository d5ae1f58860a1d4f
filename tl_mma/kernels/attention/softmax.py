"""The online softmax, on a tile of scores that stays in the layout its multiply gave it."""

import math
from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma

LOG2_E = math.log2(math.e)
BELOW_EVERY_SCORE = -3e38  # finite, so that a row with no key yet subtracts it from -inf and gets no NaN
_FLOAT_EPSILON = 2.0**-23
_UNDERFLOW_LOG2 = -127  # the hardware's exp2 gives zero below the least normal f32
_HIGHEST_PEAK = {"float16": 2.0**26, "bfloat16": 2.0**29}  # above it, the peak's rounding underflows every weight


class Softmax:
    """For each row: the sum of 2^(score - `peak`) over the keys so far, with scores in units of log2.

    The peak rises only when a score passes it by more than `slack_log2`. Any slack gives the same result, and with
    some the output seldom needs rescaling. A row is summed in `strands` interleaved parts, which are joined only at the
    end; with eight, each part of a register accumulator's row stays in one thread. A `shift` for each strand counts
    as added to its scores, at no cost for each score.
    """

    def __init__(self, rows: int, strands: int = 8, slack_log2: float = 0, shift: Any = None) -> None:
        self.rows, self.strands, self.slack_log2 = rows, strands, slack_log2
        self.peak, self.tile_peak, self.decay, self.total, self.reciprocal = (
            T.alloc_fragment((rows,), T.float32) for _ in range(5)
        )
        self.strand_peak, self.strand_total = (T.alloc_fragment((rows, strands), T.float32) for _ in range(2))
        self.shift = shift

    @tl_mma.method
    def restart(self) -> None:
        T.fill(self.peak, BELOW_EVERY_SCORE)
        T.clear(self.strand_total)

    @tl_mma.method
    def exponentiate(self, scores: Any, to_log2: Any) -> None:
        """Turn scores into weights, in place. The output so far must then go through `rescale`."""
        self.raise_peaks(scores, to_log2)
        self.weigh(scores, to_log2)

    @tl_mma.method
    def raise_peaks(self, scores: Any, to_log2: Any, keeps_nan: bool = False) -> None:
        """`has_weight` needs `keeps_nan`, which needs each strand to be in one thread."""
        if keeps_nan:
            _strand_peaks_with_nan(self._by_strand(scores), self.strand_peak)
        else:
            T.reduce_max(self._by_strand(scores), self.strand_peak, dim=1)
        if self.shift is not None:
            for row, strand in T.Parallel(self.rows, self.strands):
                self.strand_peak[row, strand] = self.strand_peak[row, strand] * to_log2 + self.shift[row, strand]
        T.reduce_max(self.strand_peak, self.tile_peak, dim=1)
        for row in T.Parallel(self.rows):
            if self.shift is None:
                self.tile_peak[row] *= to_log2
            # Rounded up: the exponent below is fused, and with huge scores the rounding alone would overflow a weight.
            highest = T.max(self.tile_peak[row], BELOW_EVERY_SCORE)
            bound = highest + T.abs(highest) * _FLOAT_EPSILON
            peak = T.Select(bound > self.peak[row] + self.slack_log2, bound, self.peak[row])
            self.decay[row] = T.exp2(self.peak[row] - peak)
            self.peak[row] = peak

    @tl_mma.method
    def has_weight(self, to_log2: Any) -> Any:
        """After `raise_peaks`: false if every weight in this warp underflows to zero, so that `weigh` does nothing."""
        nearest = T.alloc_var(T.float32, -T.infinity(T.float32))
        for row, strand in T.Parallel(self.rows, self.strands):
            highest = self.strand_peak[row, strand] * (to_log2 if self.shift is None else 1)
            nearest = tl_mma.maximum(nearest, highest - self.peak[row])
        return T.all_sync(nearest <= _UNDERFLOW_LOG2) == 0  # a NaN counts as weight

    @tl_mma.method
    def weigh(self, scores: Any, to_log2: Any) -> None:
        for row, column in T.Parallel(*scores.shape):
            scores[row, column] = T.exp2(scores[row, column] * to_log2 - self._base(row, column))
        _scale_rows(self.strand_total, self.decay)
        T.reduce_sum(self._by_strand(scores), self.strand_total, dim=1, clear=False)

    def _base(self, row: Any, column: Any) -> Any:
        return self.peak[row] if self.shift is None else self.peak[row] - self.shift[row, column % self.strands]

    def _by_strand(self, scores: Any) -> Any:
        return T.reshape(scores, (self.rows, scores.shape[1] // self.strands, self.strands))

    @tl_mma.method
    def rescale(self, output: Any) -> None:
        """Apply `decay`. With slack, a warp in which no peak has moved skips that."""
        if self.slack_log2:
            least = T.alloc_var(T.float32, 1.0)
            for row in T.Parallel(self.rows):
                least = T.min(least, self.decay[row])
        if not self.slack_log2 or T.any_sync(least < 1) != 0:
            _scale_rows(output, self.decay)

    @tl_mma.method
    def finish(self, weights_dtype: str) -> None:
        """Set `reciprocal`, which normalises the output: to zeros if a row saw no key, and inf or NaN if too high."""
        T.reduce_sum(self.strand_total, self.total, dim=1)
        for row in T.Parallel(self.rows):
            reciprocal = T.Select(self.total[row] == 0, 0.0, 1 / self.total[row])
            overflow = T.Select(self.peak[row] > _HIGHEST_PEAK[weights_dtype], T.infinity(T.float32), 0.0)
            self.reciprocal[row] = reciprocal + overflow

    @tl_mma.method
    def normalise(self, output: Any) -> None:
        _scale_rows(output, self.reciprocal)

    def log_sum_exp(self, row: Any) -> Any:
        """In natural units; -inf for a row with no visible key."""
        return (self.peak[row] + T.log2(self.total[row])) * (1 / LOG2_E)


@T.macro
def _strand_peaks_with_nan(strands: Any, peaks: Any) -> None:
    for row, strand in T.Parallel(*peaks.shape):
        peaks[row, strand] = strands[row, 0, strand]
    for row, place, strand in T.Parallel(*strands.shape):
        if place > 0:
            peaks[row, strand] = tl_mma.maximum(peaks[row, strand], strands[row, place, strand])


@T.macro
def _scale_rows(output: Any, factors: Any) -> None:
    for row, column in T.Parallel(*output.shape):
        output[row, column] *= factors[row]
