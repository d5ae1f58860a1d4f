"""`mma` on Hopper gives exact results."""

import itertools

import pytest
import tilelang
import tilelang.language as T
import torch

import tl_mma
from examples import first_gemm
from tests.language.programs import POLICY, one_tile, run_one_tile
from tests.support import assert_assembles, assert_exact, product
from tl_mma.layouts import mma_atom
from tl_mma.schedules import MmaTiling

TYPES = [
    ("f16", "f16", "f32"),
    ("f16", "f16", "f16"),
    ("bf16", "bf16", "f32"),
    ("tf32", "tf32", "f32"),
    ("e4m3", "e4m3", "f32"),
    ("e4m3", "e5m2", "f16"),
    ("e5m2", "e4m3", "f32"),
    ("s8", "s8", "s32"),
    ("u8", "s8", "s32"),
    ("s8", "u8", "s32"),
]
BOTH = (False, True)


def check(machine, **options):
    c, a, b = run_one_tile(machine, **options)
    assert_exact(c, product(a, b))


@pytest.mark.parametrize("a_in_registers", BOTH)
@pytest.mark.parametrize("types", TYPES, ids="-".join)
def test_every_type(machine, types, a_in_registers):
    check(machine, n=48, types=types, a_in_registers=a_in_registers, instruction="wgmma")


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("transpose", list(itertools.product(BOTH, BOTH)), ids=str)
def test_every_major_axis_and_swizzle(machine, transpose, swizzle):
    check(machine, m=128, n=128, k=128, transpose=transpose, swizzle=swizzle)


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("types", [("tf32", "tf32", "f32"), ("s8", "s8", "s32")], ids="-".join)
def test_every_swizzle_at_other_widths(machine, types, swizzle):
    check(machine, k=128, types=types, swizzle=swizzle)


@pytest.mark.parametrize(
    ("n", "transpose_b"), [(8, True), (8, False), (24, False), (200, True), (256, False), (320, False)]
)
def test_narrow_odd_and_wide_tiles(machine, n, transpose_b):
    check(machine, n=n, k=32, transpose=(False, transpose_b))


@pytest.mark.parametrize(
    ("m", "n", "threads", "policy", "waves"),
    [
        (256, 64, 256, POLICY.Square, (2, 1)),
        (192, 64, 384, POLICY.FullRow, (3, 1)),
        (128, 96, 256, POLICY.FullCol, (1, 2)),
        (128, 64, 512, POLICY.Square, (2, 2)),
    ],
)
@pytest.mark.parametrize("a_in_registers", BOTH)
def test_warpgroups_along_m_and_n(machine, m, n, threads, policy, waves, a_in_registers):
    options = {"m": m, "n": n, "transpose": (False, False), "threads": threads, "policy": policy}
    check(machine, **options, a_in_registers=a_in_registers)
    assert one_tile(**options, target="sm_90a").multiplies[0].tiling.waves == waves


def test_a_transposed_in_registers(machine):
    check(machine, m=128, transpose=(True, True), a_in_registers=True)


def test_a_chosen_atom_and_tiling_are_used(machine):
    atom = mma_atom("sm_90a", "wgmma.m64n16k16.f32.f16.f16")
    tiling = MmaTiling(atom, wave_tiling=(2, 2), macro_tiling=(2, 4))
    check(machine, m=128, threads=256, tiling=tiling)
    assert one_tile(m=128, threads=256, tiling=tiling, target="sm_90a").multiplies[0].tiling == tiling
    assert "m64n16k16" in one_tile(instruction=atom, target="sm_90a").source


@pytest.mark.parametrize("a_in_registers", BOTH)
@pytest.mark.parametrize("transpose_b", BOTH)
@pytest.mark.parametrize("clear", BOTH)
def test_clear_overwrites_once_and_then_accumulates(machine, a_in_registers, transpose_b, clear):
    options = {"k": 32, "transpose": (False, transpose_b), "a_in_registers": a_in_registers}
    c, a, b = run_one_tile(machine, **options, preset=7, clear_accum=clear)
    assert_exact(c, product(a, b) + (0 if clear else 7))


def test_an_asynchronous_multiply_is_waited_for_by_read(machine):
    check(machine, wait=False)
    assert "wait_group.sync.aligned 0" in one_tile(wait=False, target="sm_90a").source


@pytest.mark.parametrize("transpose_b", BOTH)
def test_slices_of_a_swizzled_tile(machine, transpose_b):
    @tl_mma.jit(lean=transpose_b)  # which must keep the pass that inlines a slice's name
    def halves(A, B):
        A: T.Tensor((64, 128), T.bfloat16)
        B: T.Tensor((128, 128), T.bfloat16)
        C = T.empty((64, 128), T.float32)
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 128), T.bfloat16), T.alloc_shared((128, 128), T.bfloat16)
            acc = tl_mma.alloc_accumulator((64, 64))
            T.copy(A, a)
            T.copy(B, b)
            for half in T.serial(2):
                for quarter in T.serial(4):
                    n, k = half * 64, quarter * 32
                    part = b[n : n + 64, k : k + 32] if transpose_b else b[k : k + 32, n : n + 64]
                    tl_mma.mma(a[:, k : k + 32], part, acc, transpose_B=transpose_b, clear_accum=quarter == 0)
                T.copy(acc.read(), C[0, half * 64])
        return C

    a, b = machine.integers(64, 128), machine.integers(128, 128)
    assert_exact(halves(a, b, target=machine.target), product(a, b.T if transpose_b else b))


def test_a_register_operand_keeps_its_bits_and_can_be_sliced(machine):
    @tl_mma.jit
    def kernel(A, B):
        A: T.Tensor((64, 64), T.float16)
        B: T.Tensor((32, 64), T.float16)
        C, Copy = T.empty((64, 64), T.float32), T.empty((64, 64), T.float16)
        with T.Kernel(1, threads=128):
            a, b = T.alloc_fragment((64, 64), T.float16), T.alloc_shared((32, 64), T.float16)
            through = T.alloc_shared((64, 64), T.float16)
            acc = tl_mma.alloc_accumulator((64, 64))
            T.copy(A, a)
            T.copy(B, b)
            tl_mma.mma(a[:, 32:64], b, acc)
            T.copy(acc.read(), C)
            T.copy(a, through)
            T.copy(through, Copy)
        return C, Copy

    a, b = machine.integers(64, 64, dtype="f16", limit=100), machine.integers(32, 64, dtype="f16")
    c, copy = kernel(a, b, target=machine.target)
    assert_exact(c, product(a[:, 32:], b))
    assert torch.equal(copy, a)


@tl_mma.jit
def chained(A, B, D, threads):
    M = T.const("M")
    A: T.Tensor((M, 32), T.float16)
    B: T.Tensor((32, 64), T.float16)
    D: T.Tensor((64, 64), T.float16)
    E = T.empty((M, 64), T.float32)
    with T.Kernel(1, threads=threads):
        a, b = T.alloc_shared((M, 32), T.float16), T.alloc_shared((32, 64), T.float16)
        d = T.alloc_shared((64, 64), T.float16)
        first, second = tl_mma.alloc_accumulator((M, 64)), tl_mma.alloc_accumulator((M, 64))
        narrow = T.alloc_fragment((M, 64), T.float16)
        T.copy(A, a)
        T.copy(B, b)
        T.copy(D, d)
        tl_mma.mma(a, b, first)
        T.copy(first.read(), narrow)
        tl_mma.mma(narrow, d, second)
        T.copy(second.read(), E)
    return E


@pytest.mark.parametrize(("m", "threads"), [(64, 128), (128, 128), (128, 256)])
def test_an_accumulator_feeds_a_second_multiply(machine, m, threads):
    a, b, d = (machine.integers(*shape, dtype="f16") for shape in ((m, 32), (32, 64), (64, 64)))
    assert_exact(chained(a, b, d, threads, target=machine.target), product(product(a, b), d))


def test_an_accumulator_split_along_n_cannot_feed_a_second_multiply():
    a, b, d = (torch.empty(shape, dtype=torch.float16) for shape in ((64, 32), (32, 64), (64, 64)))
    with pytest.raises(ValueError, match=r"FullRow.*through shared memory"):
        tl_mma.compile(chained, "sm_90a", a, b, d, 256)


@pytest.mark.parametrize("k_tiles", [1, 2, 3, 4])
def test_the_first_example_with_short_k_loops(machine, k_tiles):
    a, b = machine.integers(200, 32 * k_tiles, dtype="f16"), machine.integers(32 * k_tiles, 136, dtype="f16")
    assert_exact(first_gemm.gemm(a, b, target=machine.target), product(a, b))


def looped(stages, wait=True):
    """A plain TileLang kernel, with no target while it is traced. Two warpgroups share B."""

    @T.prim_func
    def kernel(
        A: T.Tensor((128, 256), T.float16),
        B: T.Tensor((64, 256), T.float16),
        C: T.Tensor((128, 64), T.float32),
        steps: T.int32,
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((128, 32), T.float16), T.alloc_shared((64, 32), T.float16)
            c = T.alloc_fragment((128, 64), T.float32)
            T.clear(c)
            for k in T.Pipelined(steps, num_stages=stages) if stages else T.serial(steps):
                T.copy(A[0, k * 32], a)
                T.copy(B[0, k * 32], b)
                tl_mma.mma(a, b, c, transpose_B=True, wait=wait)
                if not wait and not stages:
                    tl_mma.wait(c)
            T.copy(c, C)

    return kernel


@pytest.mark.parametrize(
    ("stages", "wait", "specialised"),
    [(0, True, True), (0, False, True), (1, False, True), (3, True, True), (3, False, True), (3, True, False)],
)
def test_loops_in_a_plain_tilelang_kernel(machine, stages, wait, specialised):
    """Unpipelined, fed by TMA, and fed by cp.async."""
    configs = {"tl.disable_warp_specialized": not specialised}
    stock = tilelang.jit(looped, pass_configs=configs)
    a, b, c = (
        machine.integers(*shape, dtype=t) for *shape, t in ((128, 256, "f16"), (64, 256, "f16"), (128, 64, "f32"))
    )
    for steps in (0, 1, 2, 3, 4, 8):
        if machine.device == "cuda":
            stock(stages, wait)(a, b, c, steps)
        else:
            tl_mma.simulate(stock, a, b, c, steps, stages=stages, wait=wait, target=machine.target)
        assert_exact(c, product(a[:, : 32 * steps], b[:, : 32 * steps].T))


def test_only_operands_that_threads_write_are_fenced():
    a = torch.empty(256, 256, dtype=torch.float16)
    assert "fence.proxy.async" in one_tile(target="sm_90a").source
    assert "tl_mma_fence_async" not in tl_mma.compile(first_gemm.gemm, "sm_90a", a, a).source


@pytest.mark.parametrize(
    ("types", "instruction"),
    [(TYPES[1], "HGMMA.*F16"), (TYPES[3], "HGMMA.*TF32"), (TYPES[5], "QGMMA.*E4M3.E5M2"), (TYPES[8], "IGMMA.*U8.S8")],
    ids=str,
)
def test_the_assembler_accepts_every_form(types, instruction):
    assert_assembles(one_tile(types=types, a_in_registers="16" in types[2], target="sm_90a"), instruction)


def test_the_first_example_assembles():
    a = torch.empty(256, 256, dtype=torch.float16)
    kernel = tl_mma.compile(first_gemm.gemm, "SM_90A", a, a)
    assert_assembles(kernel, r"HGMMA\.64x128x16\.F32")
    assert "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16" in kernel.assembly
    assert kernel.binary.startswith(b"\x7fELF")
