"""What every target's matmul kernel shares: its tensors, its tiles, its sums and their way out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.epilogue import Epilogue
from tl_mma.kernels.signature import Place, TensorType, declare
from tl_mma.kernels.sums import Sums
from tl_mma.layouts import as_dtype, find_atoms
from tl_mma.schedules import MatmulConfig
from tl_mma.schedules.hopper_matmul import staging_slices


@dataclass(frozen=True)
class MatmulSpec:
    """All that one compiled kernel depends on. Its arguments are the operands, output, inputs and extras."""

    config: MatmulConfig
    operands: tuple[TensorType, ...]  # one for each of the form's left and right operands, ending in (m, k) or (k, n)
    out: TensorType  # (part, batch axes, m, n), with "part" only under num_k_partitions
    inputs: tuple[TensorType, ...] = ()  # the epilogue's
    epilogue: Epilogue = Epilogue()  # noqa: RUF009
    out_is_aligned: bool = True  # its rows start and end on multiples of 16 bytes
    variations: tuple[type["Matmul"], ...] = ()  # subclasses that each change one thing, and so combine
    extras: tuple[tuple[str, TensorType], ...] = ()  # the variations' own tensors, by name

    def matmul(self, ctas: int = 1) -> "Matmul":
        """Declare the parameters of the `@T.prim_func` being traced."""
        return type("Matmul", (*self.variations, Matmul), {})(self, ctas)


def split_config(config: MatmulConfig, m: int, n: int) -> tuple[MatmulConfig, tuple[int, ...]]:
    """The config to compile, and the kernel's last arguments. A division there would hold up a block's first load."""
    numbers = []
    if config.tile_width:
        numbers += [config.tile_width // config.tile_widths.step, -(-(m if config.swap_ab else n) // config.tile_width)]
        numbers.append(config.band_rows)
    return config.kernel, (*numbers, *[config.prefetch_kib] * bool(config.prefetch_kib))


class Matmul:
    """A kernel's parameters, as its tiles see them: under `swap_ab`, the product is out.T = b.T @ a.T.

    With `ctas=2`, two blocks along M multiply as a pair, and each loads its half of the right operands' columns.
    """

    def __init__(self, spec: MatmulSpec, ctas: int = 1) -> None:
        self.spec, self.config, self._ctas = spec, spec.config, ctas
        form, swap = self.config.operands, self.config.swap_ab
        names = (*form.left, *form.right)
        types = dict(zip(names, spec.operands, strict=True)) | {"out": spec.out}
        types |= {f"input_{index}": each for index, each in enumerate(spec.inputs)} | dict(spec.extras)
        self.sizes, tensors = declare(types)
        self.extras = {name: tensors.pop(name) for name, _ in spec.extras}
        self.operands = {name: tensors.pop(name).transposed(swap) for name in names}
        self.out = tensors.pop("out").transposed(swap)
        self.inputs = list(tensors.values())
        self.terms = [(b, a, result) if swap else (a, b, result) for a, b, result in form.terms]

        self.tile_shape = self.config.block_tile_shape[:2]
        self.extents = dict(zip(self.out.axes[-2:], self.tile_shape, strict=True)) | {"k": self.config.k_step}
        self.pitches = dict(self.extents)  # from one tile to the next
        self.columns = None  # those of a tile that are used, if that is a run-time value
        self.counts = [T.ceildiv(self.sizes[axis], self.extents.get(axis, 1)) for axis in self.out.axes]
        self._band_rows = self.config.band_rows
        if self.config.tile_width:
            numbers = "width_steps", "column_tiles", "band_rows"
            width_steps, self.counts[-1], self._band_rows = (T.arg(name, T.dynamic(name)) for name in numbers)
            self.columns = self.pitches[self.out.axes[-1]] = width_steps * self.config.tile_widths.step
        self._prefetch_kib = T.arg("prefetch_kib", T.dynamic("prefetch_kib")) if self.config.prefetch_kib else 0
        # Every split makes the same number of steps. Past the end of K, operands read as zero.
        self._splits = self.config.cluster_shape[2] * self.sizes.get("part", 1)
        steps = T.ceildiv(self.sizes["k"], self.config.k_step)
        self.k_steps = T.truncdiv(steps + self._splits - 1, self._splits)
        if "part" in self.sizes:
            self.k_steps = tl_mma.on_host(self.k_steps)
        self.instruction: Any = self.config.instruction
        self.sum_type = "s32" if self.config.dtype.name == "s8" else "f32"
        self.dtypes = self.config.dtype, self.config.dtype
        if self.config.dtype.bits == 8:  # two fp8 types may differ
            left, right, _ = self.terms[0]
            self.dtypes = as_dtype(self.operands[left].buffer.dtype), as_dtype(self.operands[right].buffer.dtype)
        for atom in find_atoms(self.config.target, *self.dtypes, self.sum_type, self.config.instruction):
            if (atom.m, atom.n, atom.k) == self.config.mma_shape:
                self.instruction = atom

    def is_left(self, name: str) -> bool:
        return any(left == name for left, _, _ in self.terms)

    def k_axes(self) -> dict[str, int | None]:
        """For a `CopyRing` of the slots."""
        return {name: int(self.is_left(name)) for name in self.operands}

    def operand_shape(self, name: str) -> tuple[int, int]:
        rows, columns = (self.extents[axis] for axis in self.operands[name].axes[-2:])
        return rows, columns if self.operands[name].axes[-1] == "k" else columns // self._ctas

    def slot(self, name: str) -> tl_mma.Slot:
        """An operand's tile. Blocks in one row of a cluster share the left ones, and in one column the right."""
        tensor = self.operands[name]
        return tl_mma.Slot(
            self.operand_shape(name),
            tensor.buffer,
            shared_along=1 if tensor.axes[-1] == "k" else 0 if self._ctas == 1 else None,
            partitioned=self.config.partitioned_multicast,
            evict="first" if self.config.stream_b and "n" in tensor.axes else "normal",
            zero_fill=tensor.unit_axis != "k",
            columns=None if self.is_left(name) else self.columns,
        )

    def slots(self) -> dict[str, tl_mma.Slot]:
        """The tiles of one K step."""
        return {name: self.slot(name) for name in self.operands}

    def grid(self, blocks_per_sm: int = 1) -> tuple[Any, int, int]:
        return tl_mma.persistent_grid(*self.counts, cluster=self.config.cluster_shape, blocks_per_sm=blocks_per_sm)

    def tiles(self, team: int = 0, teams: int = 1) -> Iterator[Place]:
        """Loop over the places at which this block's tiles start."""
        for indices in tl_mma.tiles(*self.counts, band_rows=self._band_rows, team=team, teams=teams):
            starts = zip(self.out.axes, indices, strict=True)
            yield self.with_k({axis: index * self.pitches.get(axis, 1) for axis, index in starts})

    def with_k(self, tile: Place) -> Place:
        """With the start of this block's share of K."""
        split = tile.get("part", 0) * self.config.cluster_shape[2] + tl_mma.cluster_position(2)
        return tile | {"k": split * self.k_steps * self.config.k_step}

    def steps(self, tile: Place) -> Any:
        """How many K steps the tile needs. A kernel may make up to `k_steps`."""
        return self.k_steps

    def step_start(self, tile: Place, step: Any) -> Place:
        return tile | {"k": tile["k"] + step * self.config.k_step}

    def sources(self, tile: Place, step: Any) -> dict[str, Any]:
        """Where each operand's tile for one K step starts."""
        place = self.step_start(tile, step)
        if self._ctas == 2:
            place = self.moved(place, tl_mma.cluster_position(0) * (self.tile_shape[1] // 2))
        return {name: tensor.at(place) for name, tensor in self.operands.items()}

    def weight_sources(self, tile: Place, step: Any) -> dict[str, Any]:
        """Those that the kernel before is unlikely to be writing, and so are worth prefetching."""
        return {"b": self.sources(tile, step)["b"]}

    def prefetch_weights(self) -> None:
        """With the other blocks, ask L2 for the start of every split of K."""
        names, part_rows = self.config.operands.right, self.k_steps * self.config.k_step
        for name in names:
            matrix = self.operands[name].transposed(self.config.swap_ab).at({})
            tl_mma.prefetch_rows(
                matrix, T.ceildiv(self._prefetch_kib, len(names)), parts=self._splits, part_rows=part_rows
            )

    def moved(self, place: Place, columns: Any) -> Place:
        """The place that many of the tile's columns further on."""
        return place | {self.out.axes[-1]: place[self.out.axes[-1]] + columns}

    def load(self, stage: Any, tile: Place, step: Any) -> None:
        """Fill a `Pipeline`'s stage."""
        for name, source in self.sources(tile, step).items():
            stage.load(source, stage[name])

    def load_registers(self, tiled: tl_mma.TiledMma, tiles: Any, name: str, registers: Any, group: int) -> None:
        """Read one K group of an operand from a step's shared `tiles`."""
        (tiled.load_a if self.is_left(name) else tiled.load_b)(tiles[name], registers, group)

    def gather(self, stage: Any, start: Place) -> None:
        """Fill the gathered slots of the stage for the step at `start`, if there are any."""

    def sums(self, tiled: tl_mma.TiledMma | None = None, passes: int = 1) -> Sums:
        return Sums(self, tiled, passes)

    def mma_options(self, tiles: Any) -> dict[str, Any]:
        """Further arguments for the multiplies of a step on tcgen05."""
        return {}

    def allocate(self) -> None:
        """Hopper's kernel calls this once, before its roles."""

    def start(self, tile: Place) -> None:
        """Hopper's multiplying threads call this before a tile's first step."""

    def rescale(self, tile: Place, sums: dict[int, Any]) -> None:
        """Change the f32 fragments of a tile, or of one split of its K, in place. They come by first column."""

    def step_factors(self, tiles: Any, start: Place, shape: tuple[int, int], first_column: int) -> list[Any]:
        """The fragments that multiply the sums of the step at `start` as they are promoted."""
        return []

    @property
    def finish_needs_registers(self) -> bool:
        """Whether it does more than store aligned 16-bit rows, and so would spill beside the largest sums."""
        return bool(self.spec.epilogue) or not self.spec.out_is_aligned or self.out.buffer.dtype.bits > 16

    def finish(self, tile: Place, *sums: Any) -> None:
        """Apply the epilogue to a tile's f32 fragments, and write the result out."""
        if self.spec.epilogue or len(sums) > 1:
            _apply_epilogue(self, tile, sums)
        self.write(tile, sums[0])

    def write(self, tile: Place, fragment: Any) -> None:
        self.store(tile, fragment, columns=self.columns)

    def store(self, tile: Place, fragment: Any, **limits: Any) -> None:
        slices = staging_slices(self.config)
        tl_mma.store(fragment, self.out.at(tile), aligned=self.spec.out_is_aligned, slices=slices, **limits)


@T.macro
def _apply_epilogue(matmul: Matmul, tile: Place, sums: tuple[Any, ...]) -> None:
    # With no branch, ptxas would start on this before it frees the last stage.
    is_inside = T.alloc_var(T.bool, tile["m"] < matmul.sizes["m"])
    if is_inside:
        for i, j in T.Parallel(*sums[0].shape, coalesced_width=1):
            value = T.alloc_var(T.float32)  # TileLang would try to vectorise a single statement, fail, and warn
            value = matmul.spec.epilogue([each[i, j] for each in sums], _inputs_at(matmul, tile, i, j))
            sums[0][i, j] = value


def _inputs_at(matmul: Matmul, tile: Place, *offsets: Any) -> list[Any]:
    """Elements past the edge are never stored. They read the edge's inputs, since loads with no guard are shared."""
    axes = zip(matmul.out.axes[-2:], offsets, strict=True)
    place = tile | {axis: T.min(tile[axis] + offset, matmul.sizes[axis] - 1) for axis, offset in axes}
    return [tensor.at(place).astype("float32") for tensor in matmul.inputs]


@T.macro
def multiply_in_place(fragment: Any, factors_at: list[Callable[[Any, Any], Any]]) -> None:
    for i, j in T.Parallel(*fragment.shape, coalesced_width=1):
        fragment[i, j] = math.prod([factor_at(i, j) for factor_at in factors_at], start=fragment[i, j])


@T.macro
def fill(fragment: Any, value_at: Callable[[Any, Any], Any]) -> None:
    for i, j in T.Parallel(*fragment.shape, coalesced_width=1):
        fragment[i, j] = value_at(i, j)
