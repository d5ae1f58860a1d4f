"""The limits of Hopper's matmul kernel, and the configs worth trying on it."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tl_mma.layouts import DType, find_atoms
from tl_mma.layouts.checks import require_multiple, require_one_of
from tl_mma.schedules import hopper_plain, hopper_quantised, hopper_shifted, hopper_split
from tl_mma.schedules.chips import KIB
from tl_mma.schedules.hopper_cost import estimate
from tl_mma.schedules.matmul_problem import FORMS, Form, MatmulProblem

if TYPE_CHECKING:
    from tl_mma.schedules.matmul_config import MatmulConfig

SLICE_BYTES = 2 * KIB  # 16 rows of one 128-byte swizzle
_BARRIER_BYTES = KIB  # the barriers come first, and the tiles after them start on a swizzle period
_MAX_CLUSTER_BLOCKS = 8
_MAX_ACCUMULATOR_REGISTERS = {1: 192, 2: 192, 3: 112}
_MAX_N_OF_THREE = 200  # ptxas wants one instruction to fit in the 128 registers that a thread is launched with
_HALF_SM_BYTES = 113 * KIB
_ROW_BYTES = 128  # the widest swizzle
_MAX_STAGES = 16
_MAX_PACKED_STAGES = 32  # their barriers must fit
_MAX_PREFETCH_KIB = 256  # all the blocks together then ask for most of L2
_SHORT_K = 512  # up to here, writing is so much of the work that a tile should write whole lines
_TILE_COST_COLUMNS = 32  # a tile costs as much again as this many of its columns


def staging_bytes_per_warp(wave_shape: tuple[int, int], slices: int = 2) -> int:
    """With two slices, one is filled while TMA reads the other. A small tile has only one to write."""
    return SLICE_BYTES * (1 if wave_shape[0] * wave_shape[1] <= 64 * 64 else slices)


def staging_slices(config: "MatmulConfig") -> int:
    """One, if that makes room for a ping-pong ring. The store is hidden, and a slower one holds up the loads less."""
    if not config.ping_pong:
        return 2
    stage_bytes, other_bytes = _memory(vars(config), config.operands, config.dtype.bits)
    return 2 if config.num_pipeline_stages * stage_bytes + other_bytes <= config.chip.shared_bytes_per_block else 1


def check(config: "MatmulConfig") -> None:
    tile_m, tile_n, tile_k = config.block_tile_shape
    require_one_of(config.num_consumer, (2,) if config.ping_pong else (1, 2, 3), "num_consumer")
    require_multiple(
        tile_m, 64 * config.consumers_per_tile, "M of block_tile_shape", "64 rows for each consumer of a tile"
    )
    require_multiple(tile_n, 8, "N of block_tile_shape", "the instruction's N")
    require_multiple(tile_k, 256 // config.dtype.bits, "K of block_tile_shape", "the instruction's K")
    require_one_of(math.prod(config.cluster_shape), range(1, _MAX_CLUSTER_BLOCKS + 1), "the size of cluster_shape")
    if config.mma_shape:
        atoms = find_atoms(config.target, config.dtype, family="wgmma")
        for axis, extent in zip("mnk", config.mma_shape, strict=True):
            require_one_of(extent, {getattr(atom, axis) for atom in atoms}, f"{axis.upper()} of mma_shape")
        require_multiple(tile_n, config.mma_shape[1], "N of block_tile_shape", "N of mma_shape")
    if config.tile_width:
        _check_tile_width(config)
    if config.prefetch_kib > (most_kib := _MAX_PREFETCH_KIB * (not config.operands.int4_groups)):
        raise ValueError(f"prefetch_kib is {config.prefetch_kib}, but at most {most_kib} for {config.form}; use less")
    require_one_of(config.blocks_per_sm, (1, 2) if fits_twice(config) else (1,), "blocks_per_sm at this tile and depth")
    if (registers := _accumulator_registers(config)) > (free := _MAX_ACCUMULATOR_REGISTERS[config.num_consumer]):
        raise ValueError(
            f"a {tile_m}x{tile_n} tile takes {registers} accumulator registers in each thread, but at most "
            f"{free} are free; use a smaller tile"
        )
    width = (config.mma_shape or config.block_tile_shape)[1]
    if config.num_consumer == 3 and width > _MAX_N_OF_THREE and width % _instruction_step(config.dtype) == 0:
        raise ValueError(
            f"the instruction's N is {width}, but at most {_MAX_N_OF_THREE} with three consumers; use a narrower tile, "
            "or halve it with mma_shape"
        )


def _check_tile_width(config: "MatmulConfig") -> None:
    columns = config.block_tile_shape[1]
    instruction_n = (config.mma_shape or config.block_tile_shape)[1]
    is_one_instruction = instruction_n == columns <= 256 and columns % _instruction_step(config.dtype) == 0
    for need, is_met in (
        ("a tile that one instruction spans", is_one_instruction),
        ("a tile with 8 columns for each block that loads a part of it", bool(config.tile_widths)),
        ("a tile small enough to be promoted in one pass", column_passes(config) == 1),
        ("columns that share no block scale, as with swap_ab", config.swap_ab or not config.operands.block_scaled),
    ):
        if not is_met:
            raise ValueError(f"tile_width is {config.tile_width}, but needs {need}; leave it at 0")
    require_one_of(config.tile_width, config.tile_widths, "tile_width")
    require_one_of(config.num_pipeline_stages, range(1, _MAX_PACKED_STAGES + 1), "num_pipeline_stages with tile_width")


def _instruction_step(dtype: DType) -> int:
    """From one of wgmma's Ns to the next."""
    return 16 if dtype.name in ("s8", "u8") else 8


def _accumulator_registers(config: "MatmulConfig") -> int:
    form, threads = config.operands, 128 * config.consumers_per_tile
    registers = math.prod(config.block_tile_shape[:2]) // threads * form.results
    if form.int4_groups:  # packed words, and two parts of A
        return registers + (56 + 2 * form.int4_groups.words) * config.block_tile_shape[0] * 2 // threads
    if form.shifted:  # a block of K as it was loaded, and as A, less the 18 that the limits keep for a store
        return registers + 34 * config.block_tile_shape[0] * 2 // threads - 18
    return registers + registers * form.promotes // column_passes(config)


def column_passes(config: "MatmulConfig") -> int:
    """An fp8 tile too large to have both sums and totals in registers is summed in two halves."""
    registers = math.prod(config.block_tile_shape[:2]) // (128 * config.consumers_per_tile)
    may_halve = config.operands.promotes and config.dtype.bits == 8 and config.block_tile_shape[1] % 16 == 0
    return 2 if may_halve and 2 * registers > _MAX_ACCUMULATOR_REGISTERS[config.num_consumer] else 1


def head_start_steps(config: "MatmulConfig", width: Any) -> Any:
    """It hides half of a tile's store. Loads barely keep up with a narrow tile, which so cannot run far ahead."""
    is_plain = config.form in ("plain", "gated") and config.dtype.bits >= 16
    return (width * config.operands.results + 8) // 32 if is_plain and _accumulator_registers(config) >= 64 else 0


def loops_for_each_width(config: "MatmulConfig") -> bool:
    """A narrow tile's steps are so brief that branching to the width's instruction in each would hold them up."""
    is_narrow = config.block_tile_shape[1] <= 128 and _accumulator_registers(config) <= 64
    return bool(config.tile_width) and config.form == "plain" and is_narrow


@lru_cache(maxsize=4096)
def fits_twice(config: "MatmulConfig") -> bool:
    """Whether two blocks fit on an SM, so that the next kernel can start up beside this one."""
    return config.shared_bytes <= _HALF_SM_BYTES and _accumulator_registers(config) * config.num_consumer <= 128


def _packs(fields: dict[str, Any], form: Form) -> bool:
    """Whether narrower tiles get more stages, and stores borrow a stage. That would stall a ping-pong partner."""
    return bool(fields.get("tile_width")) and not (fields["ping_pong"] or form.block_scaled or form.int4_groups)


@lru_cache(maxsize=4096)
def packed_ring(config: "MatmulConfig") -> dict[str, int]:
    """The `Pipeline`'s arguments that pack it, if it is packed."""
    if not _packs(vars(config), config.operands):
        return {}
    slices = 4 * config.num_consumer * SLICE_BYTES  # one for each warp
    lends_bytes = slices * (2 if _stage_bytes(config, config.tile_widths[0]) >= 2 * slices else 1)
    stage_bytes = max(lends_bytes, _stage_bytes(config, config.block_tile_shape[1]))
    free_bytes = config.chip.shared_bytes_per_block - _memory(vars(config), config.operands, config.dtype.bits)[1]
    stages = config.num_pipeline_stages // config.k_group_size
    size_bytes = max(2 * stage_bytes, min(stages * stage_bytes, free_bytes // KIB * KIB))
    return {"size_bytes": size_bytes, "lends_bytes": lends_bytes}


def _stage_bytes(config: "MatmulConfig", width: int) -> int:
    """In a packed ring, where every tile starts on a swizzle period. Tiles of 64 rows end on one too."""
    form, bits = config.operands, config.dtype.bits
    padding_bytes = len(form.left if config.swap_ab else form.right) * (-width * config.k_step * bits // 8 % KIB)
    return form.stage_bytes((config.block_tile_shape[0], width, config.k_step), config.swap_ab, bits) + padding_bytes


@lru_cache(maxsize=4096)
def ring_stages(config: "MatmulConfig") -> int:
    """How many K steps shared memory holds."""
    stages, packing = config.num_pipeline_stages // config.k_group_size, packed_ring(config)
    if not packing:
        return stages
    return min(stages, packing["size_bytes"] // max(packing["lends_bytes"], _stage_bytes(config, config.tile_width)))


@lru_cache(maxsize=4096)
def shared_bytes(config: "MatmulConfig") -> int:
    stage_bytes, other_bytes = _memory(vars(config), config.operands, config.dtype.bits, staging_slices(config))
    return packed_ring(config).get("size_bytes", config.num_pipeline_stages * stage_bytes) + other_bytes


def _memory(fields: dict[str, Any], form: Form, bits: int, slices: int = 2) -> tuple[int, int]:
    """The bytes of one stage, and of everything but the stages."""
    (tile_m, tile_n, _), blocks = fields["block_tile_shape"], fields["cluster_shape"][2]
    teams = 2 if fields["ping_pong"] else 1
    warps = 4 * fields["num_consumer"] // teams
    staging = warps * staging_bytes_per_warp((4 * tile_m // warps, tile_n), slices) * (not _packs(fields, form))
    inbox = math.ceil(warps / blocks) * (blocks - 1) * tile_m // warps * tile_n * 4 * form.results
    stage_bytes = form.stage_bytes(fields["block_tile_shape"], fields["swap_ab"], bits)
    stage_bytes -= len(hopper_split.in_registers(fields, form)) * tile_m * fields["block_tile_shape"][2] * bits // 8
    return stage_bytes, _BARRIER_BYTES + teams * (staging + inbox) + 4 * (tile_m + tile_n) * form.row_scaled


def candidate(problem: MatmulProblem, fields: dict[str, Any], half_sm: bool = False) -> dict[str, Any]:
    """`fields`, with as many stages as fit, up to their "most_stages". "hides_store" allows one staging slice."""
    consumers = 2 if fields.get("ping_pong") or fields["block_tile_shape"][0] % 128 == 0 else 1
    fields = {"cluster_shape": (1, 1, 1), "swap_ab": False, "ping_pong": False, "k_group_size": 1, **fields}
    fields.setdefault("num_consumer", consumers)
    form, group = FORMS[problem.form], fields["k_group_size"]
    slices = 1 if fields.pop("hides_store", False) and fields["ping_pong"] else 2
    stage_bytes, other_bytes = _memory(fields, form, problem.dtype.bits, slices)
    if _packs(fields, form) and not half_sm:
        tile_m, tile_n, tile_k = fields["block_tile_shape"]
        stage_bytes = form.stage_bytes((tile_m, tile_n // 2 + 8, tile_k), fields["swap_ab"], problem.dtype.bits)
    budget = _HALF_SM_BYTES if half_sm else problem.chip.shared_bytes_per_block
    slots: int = max(1, min(fields.pop("most_stages", _MAX_STAGES), (budget - other_bytes) // stage_bytes // group))
    return {"num_pipeline_stages": slots * group, "stream_b": True} | fields


def candidates(problem: MatmulProblem, fixed: dict[str, Any]) -> Iterator[dict[str, Any]]:
    family = hopper_shifted if FORMS[problem.form].shifted else hopper_plain if problem.is_plain else hopper_quantised
    if problem.form.endswith("split") and not fixed:
        family = hopper_split
    for tile, fields, half_sm in family.shapes(problem):
        fields = {"block_tile_shape": (*tile, _ROW_BYTES * 8 // problem.dtype.bits)[:3]} | fields
        if fixed.keys() & {"block_tile_shape", "mma_shape", "num_pipeline_stages"}:  # they mean exactly that
            fields["tile_width"] = 0
        if "block_tile_shape" in fixed:
            fields.pop("num_consumer", None)
        fields = candidate(problem, fields | fixed, half_sm)
        splits_k = fields["cluster_shape"][2] * fields.get("num_k_partitions", 1) > 1
        if fixed:  # the overrides may have made the block too large to share its SM
            fields["blocks_per_sm"] = 1
        if problem.batch_invariant and splits_k:
            continue
        # TMA moves whole 128-byte rows fastest, and an operand stored along N has them only in tiles 64 wide.
        width, is_k_major = fields["block_tile_shape"][1], problem.k_major[not fields["swap_ab"]]
        if is_k_major and fields.get("tile_width") and "tile_width" not in fixed:
            yield from (fields | {"tile_width": each} for each in _fitting_widths(problem, fields))
        elif is_k_major or width % 64 == 0 or width < 64 or fixed:
            # Other widths would go unused. Only a packed ring gains by them.
            yield fields if _packs(fields, FORMS[problem.form]) else fields | {"tile_width": 0}


@lru_cache(maxsize=256)
def tile_widths(columns: int, dtype: DType, cluster_shape: tuple[int, ...], partitioned_multicast: bool) -> range:
    """More than half of a tile's columns. Each block's part of a shared tile is whole groups of 8 stored rows."""
    step = math.lcm(_instruction_step(dtype), 8 * cluster_shape[0] if partitioned_multicast else 8)
    return range(columns // 2 // step * step + step, columns + 1, step)


def instruction_widths(widths: range, ping_pong: bool) -> range:
    """Ping-pong's narrowest tiles seldom win and would be a fifth of ptxas's work, so they take a wider instruction."""
    return widths[len(widths) // 4 :] if ping_pong else widths


def _fitting_widths(problem: MatmulProblem, fields: dict[str, Any]) -> list[int]:
    """The narrowest width for each number of rounds of tiles: the two of those that leave a block the least to do."""
    (tile_m, tile_n, _), cluster = fields["block_tile_shape"], fields["cluster_shape"]
    rows, columns = (problem.m, problem.n)[:: -1 if fields["swap_ab"] else 1]
    rows_of_tiles = problem.batch * fields.get("num_k_partitions", 1) * -(-rows // (tile_m * cluster[0]))
    resident = problem.chip.resident_clusters(math.prod(cluster))
    widths = tile_widths(tile_n, problem.dtype, cluster, fields.get("partitioned_multicast", True))
    widths = instruction_widths(widths, fields["ping_pong"])
    if fields["ping_pong"] and not fields["swap_ab"] and problem.k <= _SHORT_K:
        widths = range(tile_n, tile_n // 2, -64)[::-1]
    narrowest = {-(rows_of_tiles * (-columns // (width * cluster[1])) // resident): width for width in reversed(widths)}
    by_work = sorted(narrowest, key=lambda rounds: rounds * (narrowest[rounds] + _TILE_COST_COLUMNS))
    return [narrowest[rounds] for rounds in by_work[:2]]


def predict_us(config: "MatmulConfig", problem: MatmulProblem) -> float:
    return estimate(config, problem, fits_twice(config), ring_stages(config)).total_us


def explain(config: "MatmulConfig", problem: MatmulProblem) -> str:
    work = estimate(config, problem, fits_twice(config), ring_stages(config))
    limits = sorted(work.limits_us.items(), key=lambda limit: -limit[1])
    return (
        f"{work.tiles} tiles on {work.blocks} blocks: {work.rounds} each, of {work.steps} K steps. "
        f"Limited by {limits[0][0]} ({', '.join(f'{name} {time_us:.1f}' for name, time_us in limits)} us). "
        f"Predicted time {work.total_us:.1f} us."
    )
