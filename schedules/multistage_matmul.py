"""The limits of the matmul on mma.sync and MFMA, and the configs worth trying."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tl_mma.layouts import MmaAtom, require_atoms
from tl_mma.layouts.checks import listed, require_multiple, require_one_of
from tl_mma.layouts.int4 import BLOCK_K
from tl_mma.schedules.chips import KIB, Chip
from tl_mma.schedules.hopper_matmul import staging_bytes_per_warp
from tl_mma.schedules.matmul_problem import FORMS, Form, MatmulProblem

if TYPE_CHECKING:
    from tl_mma.schedules.matmul_config import MatmulConfig

_FIXED = {"k_group_size": 1, "ping_pong": False, "prefetch_steps": 0, "prefetch_kib": 0, "stream_b": False}
_MAX_ACCUMULATOR_REGISTERS = 128  # two K groups of operands and the copies' addresses take most of the rest
_OTHER_REGISTERS = 64
_REGISTERS_PER_SM = 64 * KIB
# (M, N, num_consumer). AMD's waves are twice as wide, and its copies pass through registers.
_TILES = ((128, 256, 2), (256, 128, 2), (128, 128, 1), (128, 128, 2), (64, 128, 1), (64, 64, 1), (32, 64, 1))
_AMD_TILES = ((128, 256, 4), (128, 128, 2), (64, 128, 2), (64, 64, 2), (32, 64, 2))

# What one SM does in a microsecond, fitted to large products on an H100. On other chips it only ranks configs.
_FLOPS, _READ_BYTES, _COPIED_BYTES, _TMA_BYTES, _L2_BYTES = 6.4e6, 430e3, 280e3, 470e3, 56e3
_EXPOSED_TILE_US, _HIDDEN_TILE_US, _LAUNCH_US, _MEMORY_BYTES_PER_US = 2.8, 0.4, 3.0, 2.5e6


def loads_by_tma(fields: dict[str, Any]) -> bool:
    """Whether a config with these fields runs on Hopper's kernel."""
    return fields["target"] == "sm_90a" and fields.get("use_tma", True)


def _atom(config: "MatmulConfig") -> MmaAtom:
    """The instruction of `mma_shape`, or else the one of 16 rows and the longest K."""
    atoms = require_atoms(
        config.target, config.dtype, None, "s32" if config.dtype.is_integer else "f32", config.instruction
    )
    by_shape = {(atom.m, atom.n, atom.k): atom for atom in atoms}
    shape = config.mma_shape or max(each for each in by_shape if each[0] == 16)
    if shape not in by_shape:
        raise ValueError(f"mma_shape is {shape}, but {config.chip} multiplies {config.dtype} in {list(by_shape)}")
    return by_shape[shape]


def check(config: "MatmulConfig") -> None:
    by_tma = loads_by_tma(vars(config))
    clusters = [(1, 1, 1), *[(2, 1, 1), (1, 2, 1)] * by_tma]
    if config.cluster_shape not in clusters:
        raise ValueError(f"cluster_shape is {config.cluster_shape}, but this kernel needs {listed(clusters)}")
    if by_tma and config.operands.int4_groups:
        raise ValueError("use_tma is True, but with TMA only wgmma takes 4-bit weights; use wgmma, or use_tma=False")
    for name, value in _FIXED.items():
        if getattr(config, name) != value:
            raise ValueError(f"{name} is {getattr(config, name)}, but the {config.instruction} kernel needs {value}")
    require_one_of(config.pdl_level.value, (0, 1, 2), f"pdl_level on {config.instruction}")
    require_one_of(config.num_consumer, (1, 2) if by_tma else (1, 2, 4), "num_consumer")
    if config.num_pipeline_stages < 2:
        raise ValueError("num_pipeline_stages is 1, but one stage is filled while another is read; use at least 2")
    (tile_m, tile_n, tile_k), atom = config.block_tile_shape, _atom(config)
    require_multiple(tile_m, atom.m, "M of block_tile_shape", "the instruction's M")
    require_multiple(tile_n, atom.n, "N of block_tile_shape", "the instruction's N")
    waves = 128 * config.num_consumer // atom.threads
    require_multiple(tile_m * tile_n // (atom.m * atom.n), waves, "the instructions in a tile", "a share for each wave")
    k_group_bits = 128 * atom.threads // atom.m if atom.family == "mfma" else atom.k * config.dtype.bits
    reason = "registers hold two K groups in turn"
    require_multiple(tile_k, 2 * k_group_bits // config.dtype.bits, "K of block_tile_shape", reason)
    limit = _MAX_ACCUMULATOR_REGISTERS
    if config.num_consumer == 4:  # so many threads get only 128 registers each, or 256 on AMD
        limit //= 2 if config.chip.is_amd else 4
    if (registers := _accumulator_registers(config)) > limit:
        raise ValueError(
            f"a {tile_m}x{tile_n} tile takes {registers} accumulator registers in each thread, but at most "
            f"{limit} are free with num_consumer={config.num_consumer}; use a smaller tile"
        )


def _accumulator_registers(config: "MatmulConfig") -> int:
    """A form that promotes counts fourfold, since it has totals beside its sums and twice the operands."""
    (tile_m, tile_n, _), form = config.block_tile_shape, config.operands
    return tile_m * tile_n // (128 * config.num_consumer) * form.results * (1 + 3 * form.promotes)


def _memory(fields: dict[str, Any], form: Form, bits: int, chip: Chip) -> tuple[int, int]:
    """The bytes of one stage, and of the staging area that `store` uses where there is TMA."""
    (tile_m, tile_n, _), warps = fields["block_tile_shape"], 4 * fields["num_consumer"]
    staging = warps * staging_bytes_per_warp((4 * tile_m * tile_n // warps, 1)) * chip.has_clusters
    return form.stage_bytes(fields["block_tile_shape"], fields.get("swap_ab", False), bits), staging


def shared_bytes(config: "MatmulConfig") -> int:
    stage_bytes, staging = _memory(vars(config), config.operands, config.dtype.bits, config.chip)
    return config.num_pipeline_stages * stage_bytes + staging + KIB * loads_by_tma(vars(config))  # for barriers


def blocks_per_sm(config: "MatmulConfig") -> int:
    """How many blocks run on an SM at once. NVIDIA keeps 1 KiB for each, and AMD has twice the registers."""
    chip, reserved = config.chip, 0 if config.chip.is_amd else KIB
    registers = 128 * config.num_consumer * min(256, 3 * _accumulator_registers(config) // 2 + _OTHER_REGISTERS)
    by_memory = (chip.shared_bytes_per_block + reserved) // (shared_bytes(config) + reserved)
    return max(1, min(by_memory, _REGISTERS_PER_SM * (1 + chip.is_amd) // registers))


def candidates(problem: MatmulProblem, fixed: dict[str, Any]) -> Iterator[dict[str, Any]]:
    chip, bits = problem.chip, problem.dtype.bits
    by_tma = loads_by_tma(fixed | {"target": chip.target})
    tiles: Any = _AMD_TILES if chip.is_amd else _TILES
    tile_k, own = 1024 // bits, {}
    if FORMS[problem.form].int4_groups:  # each wave dequantises 16 rows
        tiles, tile_k = [(64, tile_n, 1 + chip.is_amd) for tile_n in (16, 32)], BLOCK_K
        by_tma, own = False, {"swap_ab": True, "use_tma": False}
    for tile_m, tile_n, consumers in tiles:
        fields = {"block_tile_shape": (tile_m, tile_n, tile_k), "num_consumer": consumers} | own | fixed
        stage_bytes, staging = _memory(fields, FORMS[problem.form], bits, chip)
        room = (chip.shared_bytes_per_block - staging - KIB) // stage_bytes
        stages = 2 if chip.is_amd else max(2, min(room, 16)) if by_tma else 3  # AMD's registers hold one more
        if stages > room and not chip.is_amd:
            fields = fields | {"block_tile_shape": (tile_m, tile_n, 512 // bits)} | fixed
        if by_tma and (tile_m, consumers) == (128, 1):
            continue  # one block has the SM, and a single warp on each scheduler cannot hide its reads
        for partitions in (1,) if problem.batch_invariant else (1, 4, 16):
            yield {"num_pipeline_stages": stages, "num_k_partitions": partitions} | fields


def _rounds(config: "MatmulConfig", problem: MatmulProblem) -> tuple[int, int]:
    """How many tiles there are, and the most that one SM gets."""
    extents = (problem.n, problem.m) if config.swap_ab else (problem.m, problem.n)
    axes = zip(extents, config.block_tile_shape, config.cluster_shape, strict=False)
    tiles = math.prod(math.ceil(extent / tile / blocks) * blocks for extent, tile, blocks in axes)
    tiles *= problem.batch * config.num_k_partitions
    return tiles, math.ceil(tiles / problem.chip.num_sms)


def predict_us(config: "MatmulConfig", problem: MatmulProblem) -> float:
    (tile_m, tile_n, tile_k), form, by_tma = config.block_tile_shape, config.operands, loads_by_tma(vars(config))
    waves, k_bytes = 128 * config.num_consumer // config.chip.warp_threads, tile_k * config.dtype.bits / 8
    loaded_bytes = _memory(vars(config), form, config.dtype.bits, config.chip)[0]
    term_us = tile_m * tile_n * k_bytes / _FLOPS + 2 * math.sqrt(waves * tile_m * tile_n) * k_bytes / _READ_BYTES
    step_us = len(form.terms) * term_us + loaded_bytes / (_TMA_BYTES if by_tma else _COPIED_BYTES)
    steps = math.ceil(problem.k / tile_k / config.num_k_partitions)
    tile_us = steps * max(step_us, loaded_bytes / _L2_BYTES)
    tile_us += _HIDDEN_TILE_US if by_tma or blocks_per_sm(config) > 1 else _EXPOSED_TILE_US
    workspace_bytes = 8 * config.num_k_partitions * problem.batch * problem.m * problem.n
    workspace_us = (_LAUNCH_US + workspace_bytes / _MEMORY_BYTES_PER_US) * (config.num_k_partitions > 1)
    return _LAUNCH_US + _rounds(config, problem)[1] * tile_us + workspace_us


def explain(config: "MatmulConfig", problem: MatmulProblem) -> str:
    tiles, rounds = _rounds(config, problem)
    return (
        f"{tiles} tiles, at most {rounds} on each of {problem.chip.num_sms} SMs and {blocks_per_sm(config)} at a time; "
        f"{config.num_pipeline_stages} stages in {config.shared_bytes // KIB} KiB; {_atom(config)}"
    )
