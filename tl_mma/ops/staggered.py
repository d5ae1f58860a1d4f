"""A few rows times a large weight whose rows do not start on 16 bytes, without copying the weight.

Skip `first + j * step` elements of weight row j, for j below a short period, and the rest of that row is aligned; so is
the rest of every period-th row after it. Each such phase is one product of a batch, against a copy of A that skips the
same elements. A last kernel interleaves the phases, and adds the few products that they skipped.

This serves the chips, and the unaligned bases, that `shifted` does not.
"""

import math
from collections.abc import Callable

import torch

from tl_mma.kernels.elementwise import interleave_phases
from tl_mma.kernels.epilogue import Epilogue
from tl_mma.ops.strided import Named
from tl_mma.schedules import Chip

_VECTOR = 8  # 16-bit elements in 16 bytes
_MIN_WEIGHT_ELEMENTS = 4 << 20  # below this, a copy takes less time than two more launches
_MIN_K_PER_ROW = 48  # the last kernel takes as long over one output element as a copy over this many weights


def _period(b: Named) -> int:
    return _VECTOR // math.gcd(b.stride("n"), _VECTOR)


def pays(a: Named, b: Named) -> bool:
    """Whether this is faster than repacking `b`, and takes less memory."""
    if a.axes != ("m", "k") or b.tensor.element_size() != 2 or b.stride("k") != 1 or b.as_rows("k"):
        return False
    m, (k, n) = a.size("m"), b.tensor.shape
    is_large = n * k >= _MIN_WEIGHT_ELEMENTS and min(n, k) >= 128 and b.stride("n") >= k
    return is_large and m * _MIN_K_PER_ROW <= k and m * (_period(b) * k + 2 * n) <= n * k // 2


def launch_staggered(
    a: Named,
    b: Named,
    out: Named,
    inputs: list[Named],
    epilogue: Epilogue,
    chip: Chip,
    multiply: Callable[[list[Named], Named], None],
) -> None:
    """out = epilogue(a @ b, inputs), where `multiply(operands, sums)` launches an aligned batch of products."""
    m, (k, n), row_stride, period = a.size("m"), b.tensor.shape, b.stride("n"), _period(b)
    first, step = -(b.tensor.data_ptr() // 2) % _VECTOR, -row_stride % _VECTOR
    length = k - first - (period - 1) * step
    shifted = a.tensor[:, first:].as_strided((period, m, length), (step * a.stride("k"), *a.tensor.stride()))
    copies = Named(shifted, ("batch_0", "m", "k")).repacked("k", chip).tensor
    sums = a.tensor.new_empty(period, m, -(-n // (4 * period)) * 4, dtype=torch.float32)
    columns, longer = divmod(n, period)
    for start, stop, count in (0, longer, columns + 1), (longer, period, columns):
        if start < stop:
            corner = b.tensor[first + start * step :, start:]
            weights = corner.as_strided((stop - start, length, count), (row_stride + step, 1, period * row_stride))
            operands = [Named(copies[start:stop], ("batch_0", "m", "k")), Named(weights, ("batch_0", "k", "n"))]
            multiply(operands, Named(sums[start:stop, :, :count], ("batch_0", "m", "n")))
    tensors = [Named(sums, ("phase", "m", "column")), a, b, out, *(each.without_broadcast() for each in inputs)]
    interleave = interleave_phases(tuple(each.type() for each in tensors), epilogue, target=chip)
    interleave(*(each.tensor for each in tensors), first, step)
