"""Turning packed 4-bit weights into wgmma's A, in registers."""

from typing import Any

import tilelang.language as T
from tvm.script.ir_builder import IRBuilder

from tl_mma.language.tensors import as_region, matrix_extents
from tl_mma.language.trace import active_threads, current_trace, lane_index, warp_index
from tl_mma.layouts import as_dtype, int4
from tl_mma.layouts.checks import require_multiple, unknown
from tl_mma.lowering import ptx
from tl_mma.lowering.buffers import matrix_tile, pointer, shared_address
from tl_mma.lowering.emitter import Expr, Instruction, bind, unrolled, unsigned

_AND_OR = Instruction("and_or", "lop3.b32 %out, %0, %1, %2, 234;", "r,r,r", "uint32")
_TWICE = Instruction("twice", "mov.b32 %out, {%0, %0};", "h", "uint32")
_BF16_PRODUCT = Instruction("product", "mul.rn.bf16x2 %out, %0, %1;", "r,r", "uint32")
_BF16_FMA = Instruction("fma", "fma.rn.bf16x2 %0, %1, %2, %3;", "=r*1,r,r,r")
_BOTH = 0x00010001  # halves of a word
_PAIR_MASK = 15 * _BOTH
_LOG2_FACTOR = 32  # keeps 2^133 times a scale of up to `int4.MAX_SCALE` finite


class Int4Reader:
    """A thread's share of `rows` x 256 packed weights (see `layouts.int4`), for warpgroups that lie along the rows."""

    def __init__(self, rows: int, dtype: Any, groups: int4.Int4Groups) -> None:
        threads, self._groups, dtype = active_threads(current_trace("Int4Reader")), groups, as_dtype(dtype)
        if dtype.name not in int4.BASE_BITS:
            raise unknown("type for dequantised weights", dtype.name, int4.BASE_BITS)
        require_multiple(rows, len(threads) // 2, "the rows of weights", "64 for each warpgroup")
        self._base = int4.BASE_BITS[dtype.name] * _BOTH
        self.factor = 2.0**_LOG2_FACTOR if dtype.name == "bf16" and not groups.zero_points else 1.0  # for the sums
        self._subtract = Instruction("subtract", f"sub.rn.{dtype}x2 %out, %0, %1;", "r,r", "uint32")
        self._multiply = Instruction("multiply", f"mul.rn.{dtype}x2 %0, %1, %2;", "=r*1,r,r")
        warp, wave_rows = warp_index() - threads.start // 32, rows * 128 // len(threads)
        self._first_row = bind(warp // 4 * wave_rows + warp % 4 * 16 + lane_index() // 4, "weight_row")
        self._rows = [block + half for block in range(0, wave_rows, 64) for half in (0, 8)]
        self._weights = [IRBuilder.name("weights", T.alloc_local((4,), "uint32")) for _ in self._rows]
        self._scales = [IRBuilder.name("scales", T.alloc_local((groups.words,), "uint32")) for _ in self._rows]

    def read_scales(self, scales: Any) -> None:
        """Take one block's scales from a tile of a `Pipeline`'s stage."""
        words, line_words = self._groups.words, self._groups.line_words
        for row, own_scales in zip(self._rows, self._scales, strict=True):
            for first in range(0, words, 4):
                word, count = (self._first_row + row) * words + first, min(4, words)
                address = _address(scales, word // line_words, word % line_words)
                ptx.load_words(count).emit(pointer(own_scales, (first,), count, "w"), address)

    def read_weights(self, weights: Any, first_k: int) -> None:
        """Take the half of a block's weights that starts at `first_k`, from a tile of the same stage."""
        word, _ = int4.weight_position(first_k + lane_index() % 4 * 2)
        for row, own_weights in zip(self._rows, self._weights, strict=True):
            ptx.load_words(4).emit(pointer(own_weights, (0,), 4, "w"), _address(weights, self._first_row + row, word))

    def dequantise(self, fragment: Any, first_k: int) -> None:
        """Fill a fragment that `mma` takes as A with (weight - zero) * scale / `factor`, from `first_k` on."""
        columns = matrix_extents(as_region(fragment, "the fragment"), "the fragment")[1]
        for row, weights, scales in zip(self._rows, self._weights, self._scales, strict=True):
            for column in range(0, columns, int4.WORD_K):
                position, shift = self._groups.scale_position(first_k + column)
                word, parameters = weights[(first_k + column) // int4.WORD_K % 4], scales[position]
                convert = self._from_subnormals if self.factor != 1 else self._from_base
                with unrolled(4, "pair") as pair:
                    convert(pointer(fragment, (row, column + 8 * pair), 2, "w"), word, pair, parameters, shift)

    def _from_base(self, register: Expr, word: Expr, pair: Expr, parameters: Expr, shift: int) -> None:
        """Weights in the last places of a float that holds `base` are added to it, and the zero comes off exactly."""
        zero = unsigned(self._base + int4.DEFAULT_ZERO * _BOTH)
        if self._groups.zero_points:
            zero = _both_halves(parameters, 16)
        biased = _AND_OR(word >> unsigned(4 * pair), unsigned(_PAIR_MASK), unsigned(self._base))
        self._multiply.emit(register, self._subtract(biased, zero), _both_halves(parameters, shift))

    def _from_subnormals(self, register: Expr, word: Expr, pair: Expr, parameters: Expr, shift: int) -> None:
        """A byte is a bf16 that counts in 2^-133, and 8 times a scale is exact. So a mask and one fma give a pair."""

        def scale_times(exponent: Expr, sign: int = 0) -> Expr:
            power = unsigned((exponent - _LOG2_FACTOR + 127) * 128 + sign) * unsigned(_BOTH)
            return _BF16_PRODUCT(_both_halves(parameters, shift), power)

        bits = (word >> unsigned(pair // 2 * 8)) & (unsigned(_PAIR_MASK) << unsigned(pair % 2 * 4))
        _BF16_FMA.emit(register, bits, scale_times(133 - pair % 2 * 4), scale_times(3, sign=0x8000))


def _both_halves(word: Expr, shift: int) -> Expr:
    return _TWICE((word >> unsigned(shift)).astype("uint16"))


def _address(stage_tile: Any, row: Expr, column: Expr) -> Expr:
    region = as_region(stage_tile, "a tile of packed weights")
    tile = matrix_tile(region.buffer, None, column_major=False)
    stage_start = shared_address(region.buffer) + unsigned(region.region[0].min * tile.size_bytes)
    return stage_start + unsigned(tile.address_bytes(row, column))
