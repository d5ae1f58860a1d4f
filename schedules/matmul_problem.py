"""What a matmul config is chosen for."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tl_mma.layouts import as_dtype, shifted
from tl_mma.layouts.checks import as_int, require_multiple, require_one_of, unknown
from tl_mma.layouts.int4 import BLOCK_K, GROUP_SIZES, ROW_MULTIPLE, Int4Groups
from tl_mma.layouts.smem import VECTOR_BYTES
from tl_mma.layouts.tmem.scales import ATOM_ROWS, ATOM_SCALES
from tl_mma.schedules.chips import Chip, as_chip

if TYPE_CHECKING:
    from tl_mma.schedules.matmul_config import MatmulConfig

FEW_ROWS = 64  # up to here, a product is bound by reading B
_LINE_BYTES = 128
SCALE_BLOCK = 128  # the K, and the N, that one block scale covers


@dataclass(frozen=True)
class Form:
    """Which tiles a K step loads, and which products it adds to which result."""

    terms: tuple[tuple[str, str, int], ...]  # (an M x K operand, a K x N operand, the result)
    promotes: bool = False  # tensor cores truncate as they add, so each step's sum is added to the total by threads
    block_scaled: bool = False  # and is multiplied by its scales on the way
    row_scaled: bool = False  # the finished sums are multiplied by a scale for each row and column
    bytes_per_scale: int = 0  # tensor cores apply a one-byte scale to each run of this many bytes along K
    int4_groups: Int4Groups | None = None  # B is packed 4-bit weights
    shifted: str | None = None  # this operand is read in place, although its rows do not start on 16 bytes

    @cached_property
    def left(self) -> tuple[str, ...]:
        return tuple(sorted({term[0] for term in self.terms}))

    @cached_property
    def right(self) -> tuple[str, ...]:
        return tuple(sorted({term[1] for term in self.terms}))

    @cached_property
    def results(self) -> int:
        return len({term[2] for term in self.terms})

    def check(self, config: "MatmulConfig") -> None:
        """Refuse a config that no kernel could honour in this form."""
        if self.int4_groups and config.instruction == "tcgen05":
            raise ValueError(f"{config.form} is dequantised in registers, which tcgen05 does not read; use mma.sync")
        if self.int4_groups and (config.k_step, config.swap_ab) != (BLOCK_K, True):
            raise ValueError(
                f"the K step is {config.k_step} and swap_ab is {config.swap_ab}, but 4-bit weights are the left "
                f"operand, {BLOCK_K} of K at a time; use swap_ab=True, and {BLOCK_K} for the K of block_tile_shape"
            )
        if self.int4_groups:
            require_multiple(config.block_tile_shape[0], ROW_MULTIPLE, "M of block_tile_shape", "whole lines of scales")
        if self.bytes_per_scale:
            require_multiple(config.k_step, ATOM_SCALES * self.bytes_per_scale, "the K step", "whole atoms of scales")
            if config.instruction != "tcgen05" or config.swap_ab or set(config.block_tile_shape[:2]) != {ATOM_ROWS}:
                raise ValueError(
                    f"the config is {config}, but {config.form} needs tcgen05 with no swap_ab, and tiles of one atom "
                    f"of scales: {ATOM_ROWS}x{ATOM_ROWS}"
                )
        if self.shifted:
            _check_shifted(config, swap_ab=self.shifted == "b")
        if self.block_scaled:
            require_multiple(SCALE_BLOCK, config.k_step, "the K of a block scale", "whole K steps")

    def row_bytes(self, k: int, bits: int) -> tuple[int, int]:
        """What `k` of one row of A takes, and of one column of B, with their scales. B's block scales are too few."""
        a_bytes = k * bits // 8 + 4 * self.block_scaled * -(-k // SCALE_BLOCK)
        return a_bytes, k // 2 + 4 * self.int4_groups.words * k // BLOCK_K if self.int4_groups else k * bits // 8

    def stage_bytes(self, tile: tuple[int, int, int], swap_ab: bool, bits: int) -> int:
        """What one K tile of every operand takes in shared memory."""
        (tile_m, tile_n), (a_row_bytes, b_row_bytes) = tile[:2][:: -1 if swap_ab else 1], self.row_bytes(tile[2], bits)
        overlap_bytes = tile[0] * 2 * shifted.PHASES * bool(self.shifted)
        return len(self.left) * tile_m * a_row_bytes + len(self.right) * tile_n * b_row_bytes + overlap_bytes


def _check_shifted(config: "MatmulConfig", swap_ab: bool) -> None:
    require_one_of(config.k_step, shifted.K_STEPS, f"the K step of {config.form}")
    if (config.instruction, config.dtype.bits, config.swap_ab) != ("wgmma", 16, swap_ab):
        raise ValueError(
            f"the config is {config}, but {config.form} realigns wgmma's 16-bit left operand; use wgmma, f16 or bf16, "
            f"and swap_ab={swap_ab}"
        )


def int4_form(groups: Int4Groups) -> str:
    return f"int4_by_{groups.size}{'_with_zeros' * groups.zero_points}"


def _split(right: str, result: int) -> tuple[tuple[str, str, int], ...]:
    """f32 by tf32: tensor cores read a value's top 11 bits, and `_low` holds the rest. Small terms go first."""
    return tuple((a, right + suffix, result) for a in ("a_low", "a") for suffix in ("_low", ""))


_PRODUCT = (("a", "b", 0),)
_INT4_GROUPS = [Int4Groups(size, zero_points) for size in GROUP_SIZES for zero_points in (False, True)]
FORMS = {
    "plain": Form(_PRODUCT),
    "gated": Form((("a", "b", 0), ("a", "up", 1))),
    "split": Form(_split("b", 0), promotes=True),
    "gated_split": Form(_split("b", 0) + _split("up", 1), promotes=True),
    "shifted_a": Form(_PRODUCT, shifted="a"),
    "shifted_b": Form(_PRODUCT, shifted="b"),
    "scaled": Form(_PRODUCT, row_scaled=True),
    "scaled_promoted": Form(_PRODUCT, promotes=True, row_scaled=True),
    "block_scaled": Form(_PRODUCT, promotes=True, block_scaled=True),
    "mxfp8": Form(_PRODUCT, bytes_per_scale=32),
    "mxfp4": Form(_PRODUCT, bytes_per_scale=16),
    "nvfp4": Form(_PRODUCT, bytes_per_scale=8),
    **{int4_form(groups): Form(_PRODUCT, int4_groups=groups) for groups in _INT4_GROUPS},
}


@dataclass(frozen=True)
class MatmulProblem:
    m: int
    n: int
    k: int
    dtype: Any = "bf16"
    target: Any = "sm_90a"
    form: str = "plain"
    batch: int = 1
    k_major: tuple[bool, bool] = (True, True)  # whether K is the contiguous axis of A, and of B
    epilogue_cost: int = 0  # roughly, instructions for each element of the output
    batch_invariant: bool = False  # a row's result may not depend on M
    groups: int = 0  # M is cut into this many runs of unknown lengths, each with its own B
    reads_matrix: bool = False  # the epilogue does, such as a residual

    def __post_init__(self) -> None:
        given = vars(self)
        given.update({name: as_int(given[name], name.upper()) for name in ("m", "n", "k", "batch")})
        given.update(dtype=as_dtype(self.dtype), target=as_chip(self.target))
        if self.form not in FORMS:
            raise unknown("form", self.form, FORMS)

    @property
    def chip(self) -> Chip:
        return self.target

    @property
    def is_plain(self) -> bool:
        """Whether it is neither quantised nor grouped."""
        return self.dtype.bits >= 16 and not (self.groups or FORMS[self.form].int4_groups)

    @property
    def misalignment(self) -> float:
        """From 0, if rows of K elements start on lines of L2, to 1, if only on 16 bytes. Any others are repacked."""
        start_bytes = math.gcd(self.k * self.dtype.bits // 8, _LINE_BYTES)
        if start_bytes < VECTOR_BYTES or not (self.is_plain and any(self.k_major)):
            return 0
        return (_LINE_BYTES / start_bytes - 1) / (_LINE_BYTES / VECTOR_BYTES - 1)

    @property
    def most_k_partitions(self) -> int:
        """Their f32 sums may take half of what the operands do, which leaves the other half for a copy of one."""
        operand_bytes = (self.m + self.n) * self.k * self.dtype.bits // 8
        return operand_bytes // 2 // (4 * self.m * self.n) if FORMS[self.form].results == 1 else 1

    def check(self, config: "MatmulConfig") -> None:
        """Refuse a config that is legal, but not for this problem."""
        if self.groups and (config.num_k_partitions > 1 or config.tile_width):
            raise ValueError(f"the config is {config}, but groups allow neither num_k_partitions nor tile_width")
        if self.groups and config.swap_ab and config.instruction != "wgmma":
            raise ValueError(f"the config is {config}, but groups take swap_ab only on wgmma; leave it out")

    def __str__(self) -> str:
        count = f"{self.batch} of " * (self.batch > 1) + f"{self.groups} groups in " * bool(self.groups)
        return f"{count}{self.m}x{self.n}x{self.k} in {self.dtype} on {self.chip}"
