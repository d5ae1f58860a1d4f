"""Values that the host works out, and the divisions that use them."""

import random
import re
import subprocess
import sys

import tilelang.language as T
import torch

import tl_mma
from tests.support import on
from tl_mma.language.division import quotient

LARGEST = 2**31 - 1


@tl_mma.jit
def quotients():
    @T.prim_func
    def kernel(Values: T.Tensor((128,), T.int32), Out: T.Tensor((128,), T.int32), divisor: T.int32):
        with T.Kernel(1, threads=128):
            thread = T.get_thread_binding()
            Out[thread] = quotient(Values[thread], divisor)

    return kernel


@on("sm_90a", "gfx942")
def test_a_quotient_is_exact_beside_every_multiple(machine):
    rng = random.Random(0)
    for divisor in 1, 2, 3, 7, 132, 4096, 65535, 65537, 2**30, LARGEST, *(rng.randrange(1, 10**6) for _ in range(8)):
        multiples = [LARGEST // divisor * divisor, *(rng.randrange(LARGEST) // divisor * divisor for _ in range(41))]
        values = [0, LARGEST, *(min(max(0, each + step), LARGEST) for each in multiples for step in (-1, 0, 1))]
        out = torch.zeros(128, dtype=torch.int32, device=machine.device)
        quotients(target=machine.target)(out.new_tensor(values), out, divisor)
        assert out.tolist() == [value // divisor for value in values]


@tl_mma.jit
def shares():
    @T.prim_func
    def kernel(Parts: T.Tensor((1,), T.int32), Out: T.Tensor((4, 32), T.int32), total: T.int32, parts: T.int32):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            Out[0, thread] = tl_mma.on_host(T.truncdiv(total, parts))
            Out[1, thread] = tl_mma.on_host(total + thread)
            Out[2, thread] = tl_mma.on_host(total + Parts[0])
            Out[3, thread] = tl_mma.on_host(T.truncdiv(total, tl_mma.on_host(T.truncdiv(total, parts))))

    return kernel


@on("sm_90a", "gfx942")
def test_only_what_the_arguments_settle_moves_to_the_host(machine):
    kernel, out = shares(target=machine.target), torch.zeros(4, 32, dtype=torch.int32, device=machine.device)
    kernel(out.new_tensor([5]), out, 100, 7)
    assert out.tolist() == [[14] * 32, list(range(100, 132)), [105] * 32, [7] * 32]
    assert set(re.findall(r"\b(parts|from_host_\d)\b", kernel.source)) == {"from_host_0", "from_host_1"}


GUARDED = """
import contextlib, tilelang.language as T, tl_mma

@tl_mma.jit
def guarded():
    @T.prim_func
    def kernel(total: T.int32, groups: T.int32):
        with T.Kernel(2, threads=32):
            if groups > 0:
                for row, column in tl_mma.tiles(total // groups, 8):
                    T.device_assert(row + column >= 0)
    return kernel

launch = guarded(target="sm_90a").function
with contextlib.suppress(RuntimeError):  # with no GPU, the launch itself fails
    launch(8, 0)
"""


def test_the_host_survives_a_divisor_that_the_kernel_guards_against(tmp_path):
    (script := tmp_path / "guarded.py").write_text(GUARDED)
    assert subprocess.run([sys.executable, script], check=False).returncode == 0


def test_a_default_matmul_has_no_division_left():
    """Each would go through the special-function unit."""
    a = torch.empty(3, 300, 4096, dtype=torch.bfloat16, device="meta")
    with tl_mma.ahead_of_time("sm_90a") as kernels:
        tl_mma.matmul(a[0], a[1].T)
        tl_mma.matmul(a, a.mT)
    assert not any("MUFU" in kernel.disassembly for kernel in kernels)
