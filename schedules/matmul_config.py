"""Every compile-time choice of a matmul kernel."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from functools import lru_cache
from operator import itemgetter
from typing import Any

from tl_mma.layouts import DType, as_dtype
from tl_mma.layouts.atoms.record import as_family
from tl_mma.layouts.checks import as_int, listed, require_multiple, unknown
from tl_mma.schedules.chips import Chip, as_chip
from tl_mma.schedules.few_kernels import default_index
from tl_mma.schedules.hopper_matmul import tile_widths
from tl_mma.schedules.matmul_problem import FORMS, Form, MatmulProblem
from tl_mma.schedules.matmul_rules import MatmulRules, rules_for
from tl_mma.schedules.tiling import WARP_LEVEL_FAMILIES, as_extents

_SHAPES = ("block_tile_shape", "cluster_shape")
_COUNTS = ("num_pipeline_stages", "num_k_partitions", "num_consumer", "k_group_size", "band_rows", "blocks_per_sm")
_OTHER_TILES = [(rows, columns) for rows in (64, 128, 192) for columns in range(8, 257, 8)]


class PdlLevel(IntEnum):
    """When the next kernel on the stream may start to launch (programmatic dependent launch)."""

    OFF = 0
    OVERLAP_AT_END = 1
    OVERLAP_AT_BEGINNING = 2
    NO_WAIT_OVERLAP_AT_END = 3  # reads its inputs without waiting: only for inputs that earlier kernels do not write


@dataclass(frozen=True)
class MatmulConfig:
    """Shapes are (M, N, K), and with `swap_ab` they describe the transposed product.

    A config that is illegal, or does not fit on its target, cannot be made.
    """

    block_tile_shape: tuple[int, int, int] = (128, 256, 64)
    mma_shape: tuple[int, int, int] | None = None  # None takes the largest instruction that fits
    cluster_shape: tuple[int, int, int] = (1, 1, 1)  # blocks along K add up their sums in shared memory
    num_pipeline_stages: int = 4
    num_k_partitions: int = 1  # these leave f32 sums in a workspace, and a second kernel adds them up
    num_consumer: int = 2  # groups of 128 multiplying threads
    partitioned_multicast: bool = True
    pdl_level: PdlLevel = PdlLevel.OVERLAP_AT_BEGINNING
    k_group_size: int = 1  # K tiles that share one pair of barriers
    swap_ab: bool = False
    ping_pong: bool = False  # each consumer takes whole tiles, and writes one out while the other multiplies
    band_rows: int = 16  # tiles are visited down the columns of bands this many tiles high
    blocks_per_sm: int = 1  # 2 keeps more loads in flight; 1 leaves room for the next kernel to start up
    prefetch_steps: int = 0  # K steps brought into L2 while the previous kernel finishes
    stream_b: bool = False  # B is read about once, so it leaves L2 first
    use_tma: bool = True  # False has mma.sync's threads copy on Hopper too, as they do on every other chip
    dtype: DType = field(default=as_dtype("bf16"))
    form: str = "plain"
    target: str = "sm_90a"
    instruction: str = ""  # a family; by default the target's own
    tile_width: int = 0  # use only one of `tile_widths` of a tile's columns; these configs share one kernel
    prefetch_kib: int = 0  # of B's first rows, that each block brings into L2 while the previous kernel finishes

    def __post_init__(self) -> None:
        chip = as_chip(self.target)
        given = vars(self)
        given.update(dtype=as_dtype(self.dtype), target=chip.target, pdl_level=_as_pdl_level(self.pdl_level))
        given["instruction"] = as_family(self.instruction or chip.families[0])
        for name in (*_SHAPES, *("mma_shape",) * (self.mma_shape is not None)):
            given[name] = as_extents(given[name], "MNK", name)
        for name in _COUNTS:
            given[name] = as_int(given[name], name)
        for name in ("prefetch_steps", "tile_width", "prefetch_kib"):
            given[name] = as_int(given[name], name, minimum=0)
        for name in ("partitioned_multicast", "swap_ab", "ping_pong", "stream_b", "use_tma"):
            if given[name] not in (False, True):
                raise ValueError(f"{name} is {given[name]!r}, but must be True or False")
            given[name] = bool(given[name])
        if self.form not in FORMS:
            raise unknown("form", self.form, FORMS)
        if self.instruction not in chip.families:
            raise ValueError(f"{chip} has no {self.instruction}; use instruction={listed(map(repr, chip.families))}")
        if not self.use_tma and self.instruction not in WARP_LEVEL_FAMILIES:
            raise ValueError(f"the {self.instruction} kernel always loads by TMA; drop use_tma=False, or use mma.sync")
        require_multiple(self.num_pipeline_stages, self.k_group_size, "num_pipeline_stages", "k_group_size")
        if self.num_k_partitions > 1 and self.operands.results > 1:
            raise ValueError(f"a {self.form} matmul cannot use num_k_partitions; split K with cluster_shape instead")
        if self.tile_width and self.instruction != "wgmma":
            raise ValueError(f"tile_width is {self.tile_width}, but {self.instruction} uses whole tiles; leave it at 0")
        self.operands.check(self)
        self.rules.check(self)
        if self.shared_bytes > chip.shared_bytes_per_block:
            raise ValueError(
                f"{self.num_pipeline_stages} stages of {self.block_tile_shape} take {self.shared_bytes} bytes of "
                f"shared memory, but {chip} has {chip.shared_bytes_per_block}; use fewer stages or a smaller tile"
            )

    @classmethod
    def for_problem(
        cls, m: int, n: int, k: int, *, dtype: Any = "bf16", target: Any = "sm_90a", **options: Any
    ) -> "MatmulConfig":
        """The default config: the first that `rank` gives. `options` fix any field, or describe a `MatmulProblem`."""
        return cls.rank(m, n, k, dtype=dtype, target=target, **options)[0][1]

    @classmethod
    def rank(cls, m: int, n: int, k: int, **options: Any) -> list[tuple[float, "MatmulConfig"]]:
        """The (predicted microseconds, config) of every candidate, fastest first.

        With no field fixed, a config whose kernel other Ms share goes before any that are only a little faster.
        """
        described = {name: options.pop(name) for name in _names(MatmulProblem) if name in options}
        problem = MatmulProblem(m, n, k, **described)
        for name in options.keys() - _names(cls):
            raise unknown("option", name, [*_names(cls), *_names(MatmulProblem)])
        options |= {name: as_extents(options[name], "MNK", name) for name in options.keys() & _SHAPES}
        options |= {name: as_int(options[name], name) for name in options.keys() & _COUNTS}
        try:
            times_us = _predicted(problem, options)
        except ValueError:
            if not (options and (times_us := _predicted_with_other_tiles(problem, options))):
                raise
        ranked = sorted(((us, config) for config, us in times_us.items()), key=itemgetter(0))
        if problem.is_plain and not options:
            default = default_index(problem, [(us, config.kernel) for us, config in ranked], _times_by_kernel)
            ranked.insert(0, ranked.pop(default))
        return ranked

    def explain(self, m: int, n: int, k: int, **described: Any) -> str:
        """How this config cuts up a problem, and what limits its speed there."""
        problem = replace(MatmulProblem(m, n, k, self.dtype, self.target, self.form), **described)
        return self.rules.explain(self, problem)

    @property
    def chip(self) -> Chip:
        return as_chip(self.target)

    @property
    def rules(self) -> MatmulRules:
        return rules_for(self.instruction)

    @property
    def operands(self) -> Form:
        return FORMS[self.form]

    @property
    def shared_bytes(self) -> int:
        return self.rules.shared_bytes(self)

    @property
    def consumers_per_tile(self) -> int:
        return 1 if self.ping_pong else self.num_consumer

    @property
    def tile_widths(self) -> range:
        """What `tile_width` may be."""
        return tile_widths(self.block_tile_shape[1], self.dtype, self.cluster_shape, self.partitioned_multicast)

    @property
    def kernel(self) -> "MatmulConfig":
        """The one config that stands for all that share this one's compiled kernel."""
        at_run_time = {
            "tile_width": self.tile_width and self.tile_widths[-1],
            "prefetch_kib": min(self.prefetch_kib, 1),
            "num_k_partitions": min(self.num_k_partitions, 2),
            "band_rows": 1 if self.tile_width else self.band_rows,
        }
        return _made(**vars(self) | at_run_time)

    @property
    def used_tile(self) -> tuple[int, int]:
        return self.block_tile_shape[0], self.tile_width or self.block_tile_shape[1]

    @property
    def k_step(self) -> int:
        """The K that one barrier covers."""
        return self.block_tile_shape[2] * self.k_group_size

    @property
    def k_splits(self) -> int:
        return self.cluster_shape[2] * self.num_k_partitions

    def __str__(self) -> str:
        """The tile, and the fields that differ from their defaults."""
        changed = [
            f"{each.name}={getattr(value, 'name', value)}"
            for each in fields(self)[1:]
            if each.name != "instruction" and (value := getattr(self, each.name)) != each.default
        ]
        return ", ".join([f"{'x'.join(map(str, self.block_tile_shape))} on {self.instruction}", *changed])


_made = lru_cache(maxsize=4096)(MatmulConfig)


def _predicted(problem: MatmulProblem, fixed: dict[str, Any]) -> dict[MatmulConfig, float]:
    """The microseconds of every legal candidate."""
    rules = rules_for(as_family(fixed.get("instruction") or problem.chip.families[0]))
    times_us, refusal = {}, ValueError(f"no config suits {problem}" + f" with {fixed}; fix fewer" * bool(fixed))
    described: Any = {"dtype": problem.dtype, "form": problem.form, "target": problem.chip.target}
    for candidate in rules.candidates(problem, fixed):
        try:
            config = (MatmulConfig if fixed else _made)(**candidate | fixed, **described)
            problem.check(config)
        except ValueError as error:
            refusal = error
        else:
            times_us[config] = rules.predict_us(config, problem)
    if not times_us:
        raise refusal
    return times_us


def _predicted_with_other_tiles(problem: MatmulProblem, fixed: dict[str, Any]) -> dict[MatmulConfig, float]:
    """For fixed fields that suit none of the usual tiles and clusters."""
    times_us: dict[MatmulConfig, float] = {}
    tile_k = next(iter(_predicted(problem, {}))).block_tile_shape[2]
    tiles = [(*tile, tile_k) for tile in _OTHER_TILES]
    for tile in [fixed["block_tile_shape"]] if "block_tile_shape" in fixed else tiles:
        with suppress(ValueError):
            times_us |= _predicted(problem, {"block_tile_shape": tile, "cluster_shape": (1, 1, 1)} | fixed)
    return times_us


def _times_by_kernel(problem: MatmulProblem) -> dict[Hashable, float]:
    slowest_first = sorted(_predicted(problem, {}).items(), key=itemgetter(1), reverse=True)
    return {config.kernel: time_us for config, time_us in slowest_first}


def _names(record: Any) -> list[str]:
    return [each.name for each in fields(record)]


def _as_pdl_level(level: Any) -> PdlLevel:
    by_name = PdlLevel.__members__ | {"ON": PdlLevel.OVERLAP_AT_END} | {str(each.value): each for each in PdlLevel}
    if str(level).upper() not in by_name:
        raise unknown("pdl_level", level, PdlLevel.__members__)
    return by_name[str(level).upper()]
