"""Hopper's kernels for f32 with TF32 off, where threads split the larger operand in their registers."""

from collections.abc import Iterator
from typing import Any

from tl_mma.schedules.hopper_quantised import Shape
from tl_mma.schedules.matmul_problem import FEW_ROWS, FORMS, Form, MatmulProblem

_PARTITIONS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 32)
_MOST_COLUMNS = 128  # of all results, beside which a thread has room for both parts of its rows


def in_registers(fields: dict[str, Any], form: Form) -> tuple[str, ...]:
    """The low parts that a wgmma config does not load. They are its A, and threads cannot read a packed ring."""
    if fields.get("tile_width") or fields["ping_pong"]:
        return ()
    rows, columns, k = fields["block_tile_shape"]
    is_small = columns * form.results <= _MOST_COLUMNS and k * fields["k_group_size"] <= 32
    if (rows, fields["num_consumer"]) != (128, 2) or not is_small:
        return ()
    return tuple(name for name in (form.right if fields["swap_ab"] else form.left) if name.endswith("_low"))


def shapes(problem: MatmulProblem) -> Iterator[Shape]:
    """A warpgroup takes as long over a step as memory does over two, so every tile has two of them."""
    results, columns, swap_ab = FORMS[problem.form].results, min(problem.m, problem.n), problem.m <= problem.n
    fields = {"swap_ab": swap_ab, "stream_b": swap_ab and columns <= FEW_ROWS, "prefetch_kib": 32}
    widest = _MOST_COLUMNS // results
    for width in (16,) if columns <= 16 else (FEW_ROWS,) if columns <= FEW_ROWS else (widest // 2, widest):
        for blocks in 1, 2, 3:
            yield (128, width), fields | {"cluster_shape": (1, 1, blocks)}, False
        for parts in _PARTITIONS:
            if parts <= problem.most_k_partitions:
                yield (128, width), fields | {"num_k_partitions": parts}, False
