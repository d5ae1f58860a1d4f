"""A thread's own asynchronous copy, in a kernel that keeps TileLang's bounds checks."""

import pytest
import tilelang.language as T
import torch.nn.functional as F

import tl_mma
from tests.support import assert_exact, on


@tl_mma.jit
def padded(A, columns=8):
    """The right half of A, and rows of zeros below it."""
    A: T.Tensor((20, 16), T.bfloat16)
    B = T.empty((32, 8), T.bfloat16)
    with T.Kernel(1, threads=32):
        a, row = T.alloc_shared((32, 8), T.bfloat16), T.get_thread_binding()
        tl_mma.copy_async(A[row, 8] if columns == 8 else A[row, 0:columns], a[row, 0], row < 20, evict="first")
        T.ptx_commit_group()
        T.ptx_wait_group(0)
        T.copy(a, B)
    return B


@on("sm_90a", "sm_80")
def test_rows_outside_the_tensor_become_zeros(machine):
    a = machine.normal(20, 16)
    assert_exact(padded(a, target=machine.target), F.pad(a[:, 8:], (0, 0, 0, 12)))


@pytest.mark.parametrize(
    ("machine", "columns", "message"), [("gfx942", 8, "NVIDIA"), ("sm_80", 16, "first element")], indirect=["machine"]
)
def test_refusals(machine, columns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        padded(machine.normal(20, 16), columns, target=machine.target)
