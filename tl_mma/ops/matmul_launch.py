"""From batches of matrices to kernel launches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch

from tl_mma.kernels.blackwell_matmul import blackwell_matmul
from tl_mma.kernels.elementwise import PART_COLUMNS, SUMS_IN_FLIGHT, add_partitions
from tl_mma.kernels.epilogue import Epilogue
from tl_mma.kernels.hopper_matmul import hopper_matmul
from tl_mma.kernels.matmul_parts import Matmul, MatmulSpec, split_config
from tl_mma.kernels.multistage_matmul import mma_sync_matmul, multistage_matmul
from tl_mma.kernels.shifted import ShiftedRows
from tl_mma.kernels.split import SplitInRegisters
from tl_mma.ops import shifted, staggered
from tl_mma.ops.selection import choose_config
from tl_mma.ops.strided import Named, merge_axes
from tl_mma.schedules import Chip, MatmulConfig, MatmulProblem, PdlLevel
from tl_mma.schedules.hopper_split import in_registers

KERNELS = {
    "wgmma": hopper_matmul,
    "tcgen05": blackwell_matmul,
    "mma.sync": mma_sync_matmul,
    "mfma": multistage_matmul,
}
_MAX_BATCH_AXES = 2  # TMA has five axes, and a workspace takes one for its partitions
_MATRIX_AXES = ("m", "n", "k")


@dataclass(frozen=True)
class Variation:
    """What sets a quantised or grouped product apart: its form, if not the usual one, and its parts of the kernel."""

    form: str | None = None
    parts: tuple[type[Matmul], ...] = ()


@dataclass(frozen=True)
class Options:
    epilogue: Epilogue
    config: MatmulConfig | None
    batch_invariant: bool
    variation: Variation = Variation()


def launch(operands: list[Named], out: Named, inputs: list[Named], options: Options, chip: Chip) -> None:
    """out = epilogue(a @ each other operand, inputs). All have the same batch axes, broadcast ones with stride 0."""
    tensors = _with_fewest_axes([out, *operands, *inputs])
    out, operands, inputs = tensors[0], tensors[1 : 1 + len(operands)], tensors[1 + len(operands) :]
    may_reorder_k = len(operands) == 2 and not options.batch_invariant
    if len(out.axes) > _MAX_BATCH_AXES + 2:
        for index in range(out.tensor.shape[0]):
            out_part, *rest = (Named(each.tensor[index], each.axes[1:]) for each in tensors)
            launch(rest[: len(operands)], out_part, rest[len(operands) :], options, chip)
    elif may_reorder_k and (form := _shifted_form(operands, out, inputs, options, chip)):
        options = replace(options, config=_waiting(options.config), variation=Variation(form, (ShiftedRows,)))
        launch_matrices(shifted.arranged(operands[0], operands[1], form, chip), out, inputs, options, chip, {})
    elif may_reorder_k and staggered.pays(*operands):
        phases = Options(Epilogue(), _waiting(options.config), False)
        plain = partial(launch_matrices, inputs=[], options=phases, chip=chip, extras={})
        staggered.launch_staggered(operands[0], operands[1], out, inputs, options.epilogue, chip, plain)
    else:
        launch_matrices(operands, out, inputs, options, chip, {})


def launch_matrices(
    operands: list[Named], out: Named, inputs: list[Named], options: Options, chip: Chip, extras: Mapping[str, Named]
) -> None:
    """As `launch`, on the axes as they are. `extras` are the variation's tensors. An operand with no "k" is packed."""
    inputs = [each.without_broadcast() for each in inputs]
    is_f32, only_k_major = operands[0].tensor.dtype == torch.float32, operands[0].tensor.element_size() != 2
    memories = [each.tensor.untyped_storage() for each in operands]
    is_grouped = "ends" in extras  # a group starts at any row of A, but a load starts on 16 bytes
    operands = [
        _addressable(each.without_broadcast(keep=_MATRIX_AXES), only_k_major or (is_grouped and "m" in each.axes), chip)
        if "k" in each.axes
        else each
        for each in operands
    ]
    aligned_out = _in_whole_vectors(out)
    out = aligned_out or out

    splits = is_f32 and not chip.is_amd and not _tf32_is_allowed()
    problem = MatmulProblem(
        *(out.size("m"), out.size("n"), next(each.size("k") for each in operands if "k" in each.axes)),
        dtype=operands[0].tensor.dtype,
        target=chip,
        form=options.variation.form or "_".join(["gated"] * (len(operands) > 2) + ["split"] * splits) or "plain",
        batch=math.prod(out.tensor.shape[:-2]),
        k_major=(operands[0].stride("k") == 1, operands[1].stride("k") == 1),
        epilogue_cost=_epilogue_cost(options.epilogue, inputs, aligned_out is not None),
        reads_matrix=any({"m", "n"} <= set(each.axes) for each in inputs),
        batch_invariant=options.batch_invariant,
        groups=extras["ends"].size("group") if is_grouped else 0,
    )
    is_copied = splits or any(each.tensor.untyped_storage() not in memories for each in operands)
    config = choose_config(problem, _waiting(options.config) if is_copied else options.config)
    variations = options.variation.parts
    if splits:
        unread = in_registers(vars(config), config.operands) if config.instruction == "wgmma" else ()
        variations += (SplitInRegisters,) * bool(unread)
        names = (*config.operands.left, *config.operands.right)
        operands = [
            each.repacked("k", chip, low_part=True) if name.endswith("_low") and name not in unread else each
            for name, each in zip(names, (each for each in operands for _ in range(2)), strict=True)
        ]
    # TMA rounds a tf32 tensor as it loads. Tensor cores alone would truncate, with twice the error and a bias.
    dtype = "custom[tfloat32]" if is_f32 and not splits and chip.has_clusters else None
    compiled, numbers = split_config(config, problem.m, problem.n)
    spec = MatmulSpec(compiled, tuple(each.type(dtype) for each in operands), out.type(), variations=variations)
    spec = replace(spec, extras=tuple((name, each.type()) for name, each in extras.items()))
    input_types = tuple(each.type() for each in inputs)

    def multiply(spec: MatmulSpec, *written_and_inputs: Named) -> None:
        tensors = (*operands, *written_and_inputs, *extras.values())
        KERNELS[config.instruction](spec, target=chip)(*(each.tensor for each in tensors), *numbers)

    if config.num_k_partitions == 1:
        spec = replace(spec, inputs=input_types, epilogue=options.epilogue, out_is_aligned=aligned_out is not None)
        multiply(spec, out, *inputs)
        return
    *outer, n = out.tensor.shape
    count, padded_n = config.num_k_partitions, -(-n // PART_COLUMNS) * PART_COLUMNS
    workspace = out.tensor.new_empty(count, *outer, padded_n, dtype=torch.float32)
    parts = Named(workspace[..., :n], ("part", *out.axes))
    multiply(replace(spec, out=parts.type(), out_is_aligned=n == padded_n), parts)
    width = PART_COLUMNS if count * PART_COLUMNS <= SUMS_IN_FLIGHT else 1
    add = add_partitions(out.type(), input_types, options.epilogue, width, target=chip)
    add(*(each.tensor for each in (out, *inputs)), workspace.view(count, -1, width))


def _shifted_form(operands: list[Named], out: Named, inputs: list[Named], options: Options, chip: Chip) -> str | None:
    inputs = [each.without_broadcast() for each in inputs]
    cost = _epilogue_cost(options.epilogue, inputs, _in_whole_vectors(out) is not None)
    return shifted.choose_form(operands[0], operands[1], cost, options.config, chip)


def _in_whole_vectors(out: Named) -> Named | None:
    whole_vectors = (axis for axis in "nm" if out.size(axis) * out.tensor.element_size() % 16 == 0)
    return next(filter(None, map(out.as_rows, whole_vectors)), None)


def _waiting(config: MatmulConfig | None) -> MatmulConfig | None:
    """For a kernel that reads a copy, which the kernel just before it is still writing."""
    if isinstance(config, MatmulConfig) and config.pdl_level == PdlLevel.NO_WAIT_OVERLAP_AT_END:
        return replace(config, pdl_level=PdlLevel.OVERLAP_AT_END)
    return config


def _with_fewest_axes(tensors: list[Named]) -> list[Named]:
    """Fold batch axes into each other and into M wherever the strides allow, and name those that remain in order."""
    inner = "m"
    for outer in reversed(tensors[0].axes[:-2]):
        merged = merge_axes(tensors, outer, inner)
        tensors, inner = (merged, inner) if merged else (tensors, outer)
    names = tuple(f"batch_{index}" for index in range(len(tensors[0].axes) - 2))
    return [Named(each.tensor, (*names, *each.axes[-2:])) for each in tensors]


def _addressable(matrix: Named, only_k_major: bool, chip: Chip) -> Named:
    """The matrix with aligned rows: as it is if possible. Tensor cores read only 16-bit operands across K."""
    across = next(axis for axis in matrix.axes[-2:] if axis != "k")
    keeps_order = (
        not only_k_major and matrix.stride(across) == 1 and matrix.stride("k") != 1 and matrix.size(across) > 8
    )
    unit_axis = across if keeps_order else "k"
    as_it_is = matrix.as_rows("k") or (None if only_k_major else matrix.as_rows(across))
    return as_it_is or matrix.repacked(unit_axis, chip)


def _tf32_is_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _epilogue_cost(epilogue: Epilogue, inputs: list[Named], out_is_aligned: bool) -> int:
    activation = {None: 0, "relu": 1}.get(epilogue.activation, 10)
    loads = sum(1 if len(each.axes) == 1 else 6 for each in inputs)
    return activation + loads + 4 * (epilogue.formula is not None) + 8 * (not out_is_aligned)
