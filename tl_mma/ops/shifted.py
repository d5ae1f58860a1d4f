"""Whether to read an operand with unaligned rows in place, and copy only the other: see `layouts.shifted`."""

import math
from dataclasses import replace
from functools import lru_cache

from tl_mma.layouts.shifted import MAX_STRIDE
from tl_mma.layouts.smem import VECTOR_BYTES
from tl_mma.ops import staggered
from tl_mma.ops.strided import Named
from tl_mma.schedules import Chip, MatmulConfig, MatmulProblem

# Measured on an H100.
_COPY_US = 1.5
_COPIED_BYTES_PER_US = 1.6e6


def choose_form(a: Named, b: Named, epilogue_cost: int, config: MatmulConfig | None, chip: Chip) -> str | None:
    """The shifted form that a given config has, or else the one that is predicted to beat the plain form."""
    matrices = _by_form(a, b)
    copies = {form: [each for name, each in matrices.items() if name != form] for form in matrices}
    copies = {form: copied for form, copied in copies.items() if _can_stay(matrices[form])}
    if "wgmma" not in chip.families or not copies:
        return None
    if config is not None:
        return config.form if isinstance(config, MatmulConfig) and config.form in copies else None
    if "shifted_b" not in copies and staggered.pays(a, b):
        return None
    copies["plain"] = [each for each in matrices.values() if not any(map(each.as_rows, each.axes[-2:]))]
    (*batch, m, k), n = a.tensor.shape, b.size("n")
    problem = MatmulProblem(m, n, k, a.tensor.dtype, chip, batch=math.prod(batch), epilogue_cost=epilogue_cost)
    fastest = min(copies, key=lambda form: _multiply_us(replace(problem, form=form)) + sum(map(_copy_us, copies[form])))
    return None if fastest == "plain" else fastest


def arranged(a: Named, b: Named, form: str, chip: Chip) -> list[Named]:
    """The operands as `ShiftedRows` takes them."""
    return [
        Named(each.tensor, tuple("stored_k" if axis == "k" else axis for axis in each.axes))
        if name == form
        else each.repacked("k", chip, in_fragment_order=True)
        for name, each in _by_form(a, b).items()
    ]


def _by_form(a: Named, b: Named) -> dict[str, Named]:
    """The matrix that each form reads in place."""
    return {"shifted_a": a.without_broadcast(keep=("m", "k")), "shifted_b": b.without_broadcast(keep=("k", "n"))}


def _can_stay(matrix: Named) -> bool:
    """A tensor map's base must be aligned, and rounding it down could leave the storage."""
    tensor, across = matrix.tensor, next(axis for axis in matrix.axes if axis != "k")
    if tensor.ndim != 2 or tensor.element_size() != 2 or tensor.data_ptr() % VECTOR_BYTES or matrix.as_rows("k"):
        return False
    return matrix.stride("k") == 1 and matrix.size("k") <= matrix.stride(across) <= MAX_STRIDE


@lru_cache(maxsize=4096)
def _multiply_us(problem: MatmulProblem) -> float:
    return MatmulConfig.rank(**vars(problem))[0][0]


def _copy_us(matrix: Named) -> float:
    return _COPY_US + matrix.tensor.nbytes / _COPIED_BYTES_PER_US
