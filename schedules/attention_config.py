"""How attention is cut into tiles."""

from dataclasses import dataclass, replace
from functools import lru_cache

from tl_mma.layouts.checks import as_int, require_multiple, require_one_of
from tl_mma.schedules.chips import KIB, REGISTER_BUDGETS, Chip

MAX_HEAD_SIZE = 256
WARPGROUP_QUERIES = 64
_MAX_SHARED_STEPS = 1 << 30  # a place among all the batch's tiles of keys fits in 32 bits
_STREAMED_BYTES = 32 * KIB  # what a block has in flight; on an H100, more only delays its other loads
_ELEMENT_BYTES = 2


def padded_head_size(size: int) -> int:
    """Rows of whole 128-byte swizzle atoms."""
    return -(-size // 64) * 64


@dataclass(frozen=True)
class HopperAttentionConfig:
    """For the kernel shaped for Hopper. Each multiplying warpgroup takes 64 queries of a tile."""

    head_size: int  # padded
    warpgroups: int = 2
    tile_keys: int = 128
    stages: int = 2
    query_stages: int = 2

    def __post_init__(self) -> None:
        require_one_of(self.warpgroups, REGISTER_BUDGETS, "warpgroups")
        require_one_of(self.tile_keys, range(16, 257, 16), "tile_keys")

    @property
    def tile_queries(self) -> int:
        return WARPGROUP_QUERIES * self.warpgroups

    @property
    def registers(self) -> tuple[int, int]:
        """For each loading thread, and each multiplying one."""
        return REGISTER_BUDGETS[self.warpgroups]


@dataclass(frozen=True)
class AttentionConfig:
    """For the kernel that runs on every target. Each row of a tile is one query of one head."""

    tile_rows: int = 64
    tile_keys: int = 64
    stages: int = 3
    threads: int = 128
    instruction: str | None = None
    splits: int = 1  # above 1, the same as that many `shares` for each sequence
    shares: int | None = None  # equal parts of the whole batch's keys; without them a block takes one sequence
    stream_keys: bool = False  # L2 drops keys and values first, which pays if one tile of rows reads them

    def __post_init__(self) -> None:
        for name in "tile_rows", "tile_keys", "stages", "threads", "splits":
            as_int(getattr(self, name), name)
        if self.shares is not None:
            as_int(self.shares, "shares")
        require_multiple(self.threads, 32, "threads", "whole warps")
        for name in "tile_rows", "tile_keys":
            require_multiple(getattr(self, name), self.threads // 8, name, "eight threads copy each row")

    def shares_of(self, batches: int, keys: int) -> int | None:
        if batches * (keys // self.tile_keys + 1) > _MAX_SHARED_STEPS:
            return None
        return self.shares or (self.splits * batches if self.splits > 1 else None)

    def shared_bytes(self, head_size: int) -> int:
        weights = self.tile_rows * self.tile_keys if self.instruction == "tcgen05.ws" else 0
        return ((self.tile_rows + 2 * self.stages * self.tile_keys) * head_size + weights) * _ELEMENT_BYTES

    def resident_blocks(self, chip: Chip, head_size: int) -> int:
        """How many blocks run at once, if each thread takes all the registers that it may."""
        by_memory = (chip.shared_bytes_per_block + KIB) // (self.shared_bytes(head_size) + KIB)
        return chip.num_sms * min(by_memory, max(1, 8 * chip.warp_threads // self.threads))


@lru_cache(maxsize=4096)
def choose_attention_config(
    chip: Chip, batches: int, kv_heads: int, group: int, queries: int, keys: int, head_size: int, is_cache: bool
) -> HopperAttentionConfig | AttentionConfig:
    """`keys` is the most that one tile of queries can see."""
    head_size = padded_head_size(head_size)
    fills_the_chip = 3 * batches * kv_heads * group * -(-queries // 128) >= chip.num_sms
    if chip.target == "sm_90a" and not is_cache and queries > 64 and (fills_the_chip or keys <= 1024):
        return _for_hopper(head_size, queries)
    config = _for_any_chip(chip, group * queries, head_size)
    return replace(config, shares=_shares(chip, config, batches, kv_heads, group * queries, keys, head_size, is_cache))


def _for_hopper(head_size: int, queries: int) -> HopperAttentionConfig:
    if head_size > 128:
        return HopperAttentionConfig(head_size, tile_keys=64 if head_size == 256 else 96, query_stages=1)
    if head_size == 128:
        return HopperAttentionConfig(head_size)
    # With small heads the softmax takes as long as the multiplies, and a third warpgroup keeps both busy.
    return HopperAttentionConfig(head_size, warpgroups=3 if queries > 128 else 2, stages=3)


def _for_any_chip(chip: Chip, rows: int, head_size: int) -> AttentionConfig:
    """The deepest pipeline of which two blocks fit on an SM, or failing that one."""
    tile_rows = 128 if rows > 64 and head_size <= 128 else 64
    threads = min(256, tile_rows // 16 * chip.warp_threads)  # a warp takes at least 16 rows
    instruction = None
    if "tcgen05" in chip.families:
        threads = 128  # a thread for each of tensor memory's datapaths
        if rows <= 32 and head_size in (64, 128, 256):
            tile_rows, instruction = 32, "tcgen05.ws"
    stage_counts = (1,) if chip.is_amd else (3, 2)  # AMD's loads pass through registers
    streams = rows <= tile_rows
    candidates = [
        AttentionConfig(tile_rows, keys, stages, threads, instruction, stream_keys=streams)
        for keys in ((64,) if instruction else (64, 32))
        for stages in stage_counts
        if not (streams and chip.target == "sm_90a")
        or (stages - 1) * 2 * keys * head_size * _ELEMENT_BYTES <= _STREAMED_BYTES
    ]
    return next(
        config
        for blocks in (2, 1)
        for config in candidates
        if config.resident_blocks(chip, head_size) >= blocks * chip.num_sms
    )


def _shares(
    chip: Chip,
    config: AttentionConfig,
    batches: int,
    kv_heads: int,
    rows: int,
    keys: int,
    head_size: int,
    may_be_ragged: bool,
) -> int | None:
    """By a model fitted on an H100. Times are in the steps of a full chip, each of which takes about 3 us there."""
    resident, key_tiles = config.resident_blocks(chip, head_size), -(-keys // config.tile_keys)
    team = kv_heads * -(-rows // config.tile_rows)  # the blocks that take one sequence, or one share
    if rows > config.tile_rows and batches * team > 4 * resident:  # the partial results would be large, for little gain
        return None

    lone_step = 0.38 if config.stream_keys else chip.num_sms / resident  # of a block with an SM to itself

    def waves(blocks: int) -> float:
        if blocks <= resident:  # SMs share the bandwidth equally, so those with a block more finish late
            return min(max(1.12 * blocks / resident, lone_step), 1.03)
        return blocks // resident * 1.03 + (max(blocks % resident / resident, 0.6) if blocks % resident else 0)

    def steps(shares: int | None) -> float:
        if shares is None:  # among uneven sequences, a long one may start last and end alone
            return waves(batches * team) * (key_tiles + 0.1) + max(key_tiles - 4, 0) * (may_be_ragged and batches > 1)
        partial_results = (batches + shares) * team / resident * (0.1 + min(rows, config.tile_rows) / config.tile_keys)
        merging = 0.7 + shares / batches / 48
        return waves(shares * team) * (-(-batches * key_tiles // shares) + 0.1) + partial_results + merging

    counts = (int(resident * share_of_chip) // team for share_of_chip in (1 / 8, 1 / 4, 1 / 2, 1, 2, 3, 4))
    return min([None, *(min(count, batches * key_tiles) for count in counts if count > 1)], key=steps)
