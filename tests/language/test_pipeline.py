"""Pipelines, roles, the tile loop and `store`."""

import pytest
import tilelang.language as T
import torch

import tl_mma
from examples import peak_gemm
from tests.support import assert_assembles, assert_exact, product


@tl_mma.jit
def ring_gemm(A, B, steps, stages=3, wait=True, by_threads=False):
    A: T.Tensor((128, 256), T.bfloat16)
    B: T.Tensor((256, 64), T.bfloat16)
    steps: T.int32
    C = T.empty((128, 64), T.bfloat16)
    with T.Kernel(1, threads=384):
        ring = tl_mma.Pipeline(stages, a=tl_mma.Slot((128, 32), A), b=tl_mma.Slot((32, 64), "bf16"))
        with tl_mma.role("load", threads=128 if by_threads else 1):
            for k in T.serial(steps):
                with ring.produce() as stage:
                    stage.load(A[0, k * 32], stage.a)
                    if by_threads:
                        T.copy(B[k * 32 : k * 32 + 32, :], stage.b)
                    else:
                        stage.load(B[k * 32, 0], stage.b)
        for half in (0, 64):  # two roles, which share every stage
            with tl_mma.role("multiply", threads=128):
                acc = tl_mma.alloc_accumulator((64, 64))
                for _ in T.serial(steps):
                    with ring.consume() as stage:
                        tl_mma.mma(stage.a.buffer[stage.index, half : half + 64, :], stage.b, acc, wait=wait)
                tl_mma.store(acc.read(), C[half, 0])
    return C


@pytest.mark.parametrize(
    ("stages", "wait", "by_threads"),
    [(1, False, False), (2, False, False), (3, True, False), (3, False, False), (2, False, True)],
)
def test_k_loops_shorter_and_longer_than_the_ring(machine, stages, wait, by_threads):
    a, b = machine.integers(128, 256), machine.integers(256, 64)
    for steps in (*range(stages + 2), 8):
        c = ring_gemm(a, b, steps, stages, wait, by_threads, target=machine.target)
        assert_exact(c, product(a[:, : 32 * steps], b[: 32 * steps]))


@tl_mma.jit
def count_visits(Visits, blocks, cluster=(1, 1)):
    batch, rows, columns = T.dynamic("batch, rows, columns")
    Visits: T.Tensor((batch, rows, columns), T.int32)
    with T.Kernel(blocks, cluster[1], threads=32, cluster_dims=(*cluster, 1)):
        for b, m, n in tl_mma.tiles(batch, rows, columns, band_rows=4):
            if T.get_thread_binding() == 0 and m < rows and n < columns:
                T.atomic_add(Visits[b, m, n], 1)


@pytest.mark.parametrize(("blocks", "cluster"), [(132, (1, 1)), (6, (2, 1)), (3, (1, 2))])
def test_every_tile_is_visited_once_even_with_idle_blocks(machine, blocks, cluster):
    for shape in (1, 10, 10), (1, 1, 1), (3, 7, 5), (2, 9, 1):
        visits = torch.zeros(shape, dtype=torch.int32, device=machine.device)
        count_visits(visits, blocks, cluster, target=machine.target)
        assert (visits == 1).all()


def test_the_peak_example(machine):
    a, b = machine.integers(300, 136), machine.integers(264, 136)
    assert_exact(peak_gemm.gemm(a, b, target=machine.target), product(a, b.T))


def test_the_peak_example_assembles_with_its_multiplies_overlapped():
    a = torch.empty(4096, 4096, dtype=torch.bfloat16)
    kernel = tl_mma.compile(peak_gemm.gemm, "sm_90a", a, a)
    assert_assembles(kernel, r"HGMMA\.64x256x16\.F32\.BF16")
    for instruction in "UTMALDG.2D.MULTICAST", "STSM", "UTMASTG", "USETMAXREG", "WARPGROUP.DEPBAR.LE gsb0, 0x1":
        assert instruction in kernel.disassembly
    assert "griddepcontrol.wait" in kernel.assembly


@pytest.mark.parametrize(
    ("n", "columns", "dtype", "column_major"),
    [(120, 112, "f16", False), (120, 112, "bf16", True), (64, 50, "bf16", False), (64, 50, "f32", False)],
)
def test_store_casts_and_clips(machine, n, columns, dtype, column_major):
    c, check_guard = machine.guarded(104, columns, dtype, column_major)
    c_type = T.StridedTensor(c.shape, c.stride(), tl_mma.layouts.as_dtype(dtype).tilelang)

    @tl_mma.jit
    def build():
        @T.prim_func
        def kernel(A: T.Tensor((128, 32), T.float16), B: T.Tensor((n, 32), T.float16), C: c_type):
            with T.Kernel(1, threads=128):
                a, b = T.alloc_shared((128, 32), T.float16), T.alloc_shared((n, 32), T.float16)
                acc = tl_mma.alloc_accumulator((128, n))
                T.copy(A, a)
                T.copy(B, b)
                tl_mma.mma(a, b, acc, transpose_B=True)
                tl_mma.store(acc.read(), C[0, 0])

        return kernel

    a, b = machine.integers(128, 32, dtype="f16", limit=9), machine.integers(n, 32, dtype="f16", limit=9)
    build(target=machine.target)(a, b, c)
    assert_exact(c, product(a, b.T)[:104, :columns])
    check_guard()


@pytest.mark.parametrize("machine", ["sm_90a", "sm_100a"], indirect=True)
def test_store_after_a_loop_that_tilelang_gives_loading_threads(machine):
    @tl_mma.jit
    def gemm(A):
        A: T.Tensor((128, 64), T.float16)
        C = T.empty((128, 128), T.float16)
        with T.Kernel(1, threads=256):
            a, acc = T.alloc_shared((128, 32), T.float16), tl_mma.alloc_accumulator((128, 128))
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 32], a)
                tl_mma.mma(a, a, acc, transpose_B=True)
            tl_mma.store(acc, C)
        return C

    a = machine.integers(128, 64, dtype="f16")
    assert_exact(gemm(a, target=machine.target), product(a, a.mT))


def test_only_warpgroups_can_promise_that_only_wgmma_reads():
    @tl_mma.jit
    def by_a_warp():
        @T.prim_func
        def kernel(A: T.Tensor((64, 64), T.bfloat16)):
            with T.Kernel(1, threads=64):
                ring = tl_mma.Pipeline(2, only_wgmma_reads=True, a=tl_mma.Slot((64, 64), A))
                with tl_mma.role("read", threads=32):
                    ring.acquire()

        return kernel

    with pytest.raises(ValueError, match="threads 0 to 31 consume a stage, but only_wgmma_reads takes whole"):
        by_a_warp(target="sm_90a")
