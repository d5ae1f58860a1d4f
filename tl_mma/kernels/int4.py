"""The variation of a matmul whose B is packed 4-bit weights, and the kernel that unpacks them where it cannot run."""

from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.matmul_parts import Matmul, fill, multiply_in_place
from tl_mma.kernels.signature import Place
from tl_mma.kernels.sums import Sums, promote
from tl_mma.layouts import as_dtype, int4
from tl_mma.runtime import jit
from tl_mma.schedules.hopper_quantised import multiplies_by_warps

_PART_K = 64  # weights are dequantised this much of K at a time, while the part before is multiplied


class Int4Weights(Matmul):
    """Under `swap_ab`, B is (k_block, word, n) and the extra "scales" is (k_block, line, line_word): `layouts.int4`."""

    @property
    def groups(self) -> int4.Int4Groups:
        groups: Any = self.config.operands.int4_groups
        return groups

    def slots(self) -> dict[str, tl_mma.Slot]:
        rows, evict = self.tile_shape[0], "first" if self.config.stream_b else "normal"
        lines = rows * self.groups.words // self.groups.line_words
        return {
            "b": tl_mma.Slot((rows, int4.BLOCK_WORDS), self.operands["b"].buffer, shared_along=1, evict=evict),
            "scales": tl_mma.Slot((lines, self.groups.line_words), self.extras["scales"].buffer, evict=evict),
            "a": self.slot("a"),
        }

    def sources(self, tile: Place, step: Any) -> dict[str, Any]:
        start = self.step_start(tile, step)
        line = start["n"] // (self.groups.line_words // self.groups.words)
        block = T.truncdiv(start["k"], int4.BLOCK_K)
        if self.config.instruction != "wgmma":  # only TMA may start past the end, where the activations are zero
            block = T.min(block, self.sizes["k_block"] - 1)
        start |= {"k_block": block, "line": line}
        tensors = {"b": self.operands["b"], "scales": self.extras["scales"], "a": self.operands["a"]}
        return {name: tensor.at(start) for name, tensor in tensors.items()}

    def weight_sources(self, tile: Place, step: Any) -> dict[str, Any]:
        return {name: source for name, source in self.sources(tile, step).items() if name != "a"}

    def k_axes(self) -> dict[str, int | None]:
        return super().k_axes() | {"b": None, "scales": None}

    def load_registers(self, tiled: tl_mma.TiledMma, tiles: Any, name: str, registers: Any, group: int) -> None:
        groups, dtype = self.groups, self.config.dtype.tilelang

        def weight(row: Any, column: Any) -> Any:
            k = group * tiled.k_group_size + column
            index = row * groups.words + groups.scale_position(group * tiled.k_group_size)[0]
            parameters = tiles["scales"][index // groups.line_words, index % groups.line_words]
            return _weight(tiles["b"][row, int4.weight_position(k)[0]], parameters, k, groups, dtype)

        if name == "b":
            fill(registers, weight)
        else:
            super().load_registers(tiled, tiles, name, registers, group)

    def sums(self, tiled: tl_mma.TiledMma | None = None, passes: int = 1) -> Sums:
        if tiled:
            return super().sums(tiled)
        self.reader = tl_mma.Int4Reader(self.tile_shape[0], self.config.dtype, self.groups)
        return (_WarpSums if multiplies_by_warps(self.config) else _Int4Sums)(self)

    def rescale(self, tile: Place, sums: dict[int, Any]) -> None:
        if self.config.instruction == "wgmma":
            multiply_in_place(sums[0], [lambda row, column: self.reader.factor])


class _Int4Sums(Sums):
    def __init__(self, matmul: Int4Weights) -> None:
        super().__init__(matmul)
        rows, dtype = matmul.tile_shape[0], matmul.config.dtype.tilelang
        self._reader = matmul.reader
        self._parts = [T.alloc_fragment((rows, _PART_K), dtype) for _ in range(2)]

    def add(self, tiles: Any, first: Any, start: Place) -> None:
        self._reader.read_scales(tiles["scales"])
        self._reader.read_weights(tiles["b"], 0)
        for index, k in enumerate(range(0, int4.BLOCK_K, _PART_K)):
            weights = self._parts[index % 2]
            tl_mma.wait(weights, pending=1)
            self._reader.dequantise(weights, k)
            if k == 0:
                tl_mma.wait()  # the step before has finished by now, and this frees its stage
            if k + _PART_K == int4.BLOCK_K // 2:
                self._reader.read_weights(tiles["b"], k + _PART_K)
            self.multiply(weights, tiles["a"][k : k + _PART_K, :], 0, clear=k == 0 and first)


class _WarpSums(_Int4Sums):
    """By mma.sync, with an accumulator for each part of a step, so that no multiply waits for the one before."""

    def __init__(self, matmul: Int4Weights) -> None:
        super().__init__(matmul)
        self._others = [tl_mma.alloc_accumulator(self._shape) for _ in range(int4.BLOCK_K // _PART_K - 1)]

    def add(self, tiles: Any, first: Any, start: Place) -> None:
        self._reader.read_scales(tiles["scales"])
        for index, sums in enumerate([*self._sums, *self._others]):
            weights, k = self._parts[index % 2], index * _PART_K
            if k % (int4.BLOCK_K // 2) == 0:
                self._reader.read_weights(tiles["b"], k)
            self._reader.dequantise(weights, k)
            tl_mma.mma(weights, tiles["a"][k : k + _PART_K, :], sums, policy="FullRow", instruction="mma.sync")

    def finish(self, tile: Place) -> None:
        for each in self._others:
            promote(self._sums[0].read(), each.read(), [])
            each.clear()
        super().finish(tile)
        self.clear()


def _weight(word: Any, parameters: Any, k: Any, groups: int4.Int4Groups, dtype: str) -> Any:
    """The `k`th weight of a block in f32, from the two words that hold it and its scale."""

    def counted(bits: Any) -> Any:  # in the last places of 2^23, since converting an integer is slower
        return T.reinterpret(bits | 0x4B000000, "float32")

    zero = counted((parameters >> 16) & 31) if groups.zero_points else T.float32(2**23 + int4.DEFAULT_ZERO)
    scale = T.reinterpret((parameters >> groups.scale_position(k)[1]).astype("uint16"), dtype)
    return (counted((word >> int4.weight_position(k)[1]) & 15) - zero) * scale.astype("float32")


@jit
def unpack_int4(dtype_name: str, groups: int4.Int4Groups) -> Any:
    """Write packed weights out as (n, k_block, k) floats."""
    dtype, rows = as_dtype(dtype_name).tilelang, 16
    blocks, n = T.dynamic("blocks"), T.dynamic("n")

    @T.prim_func
    def unpack(
        words: T.Tensor((blocks, n, int4.BLOCK_WORDS), T.int32),
        scales: T.Tensor((blocks, n, groups.words), T.int32),
        out: T.Tensor((n, blocks, int4.BLOCK_K), dtype),
    ) -> None:
        with T.Kernel(n // rows * blocks, threads=256) as index:
            block, first_row = T.truncmod(index, blocks), T.truncdiv(index, blocks) * rows
            for i, k in T.Parallel(rows, int4.BLOCK_K):
                word = words[block, first_row + i, int4.weight_position(k)[0]]
                parameters = scales[block, first_row + i, groups.scale_position(k)[0]]
                out[first_row + i, block, k] = _weight(word, parameters, k, groups, dtype)

    return unpack
