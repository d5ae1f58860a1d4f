"""Tiles whose width is a run-time value, and the rings that pack them."""

from contextlib import nullcontext

import pytest
import tilelang.language as T
import torch

import tl_mma
from tests.support import assert_assembles, assert_exact, on, product
from tl_mma.lowering import ptx
from tl_mma.lowering.emitter import Instruction
from tl_mma.simulator import KernelFault

KIB = 1024


@tl_mma.jit
def strip_gemm(A, B, C, eighths, size_bytes=0, lends_bytes=0, drains=True, use=lambda tile: tile, aligned=None):
    """A pair of blocks shares A, and each makes two tiles of `8 * eighths` columns."""
    n, stride = T.dynamic("n, stride")
    A: T.Tensor((64, 320), T.bfloat16)
    B: T.Tensor((n, 320), T.bfloat16)
    C: T.StridedTensor((64, n), (stride, 1), T.bfloat16)
    eighths: T.int32
    with T.Kernel(2, threads=160, cluster_dims=2) as block:
        width, weights = eighths * 8, tl_mma.transposed(B)
        a, b = tl_mma.Slot((64, 64), A, shared_along=0), tl_mma.Slot((64, 128), weights, columns=width)
        ring = tl_mma.Pipeline(4, size_bytes=size_bytes, lends_bytes=lends_bytes, a=a, b=b)
        with tl_mma.role("multiply", 128):
            acc = tl_mma.alloc_accumulator((64, 128))
            for tile in T.serial(2):
                for k in T.serial(5):
                    with ring.consume() as stage:
                        narrowing = {"columns": width, "widths": (8, 40, 72, 96)}
                        tl_mma.mma(stage.a, use(stage.b), acc, clear_accum=k == 0, wait=False, **narrowing)
                with ring.lend() if lends_bytes > 0 else nullcontext():
                    tl_mma.store(acc.read(), C[0, (2 * tile + block) * width], columns=width, aligned=aligned)
        with tl_mma.role("load", 1):
            for tile in T.serial(2):
                for k in T.serial(5):
                    with ring.produce() as stage:
                        stage.load(A[0, k * 64], stage.a)
                        stage.load(weights[k * 64, (2 * tile + block) * width], stage.b)
                if lends_bytes > 0:
                    with ring.produce():
                        pass
            if drains:
                ring.drain()


def operands(machine, n):
    return machine.integers(64, 320), machine.integers(n, 320), *machine.guarded(64, n)


@pytest.mark.parametrize(("size_bytes", "lends_bytes"), [(0, 0), (48 * KIB, 0), (52 * KIB, 8 * KIB)])
def test_one_kernel_serves_every_width(machine, size_bytes, lends_bytes):
    """The last tile is ragged, or lies outside. Unless the ring is packed, `mma` may round a width up."""
    for width, n in (8, 32), (40, 152), (96 if size_bytes else 56, 168), (72, 283), (128, 512):
        a, b, c, check_guard = operands(machine, n)
        strip_gemm(a, b, c, width // 8, size_bytes, lends_bytes, target=machine.target)
        assert_exact(c, product(a, b.T))
        check_guard()


@tl_mma.jit
def width_taken(Taken, columns):
    Taken: T.Tensor((1,), T.int32)
    columns: T.int32
    with T.Kernel(1, threads=1):
        for width in tl_mma.narrowest(columns, (72, 8, 96, 40, 8)):
            Taken[0] += width


def test_only_the_narrowest_body_that_covers_the_columns_runs(machine):
    for columns, width in {0: 8, 8: 8, 9: 40, 40: 40, 41: 72, 73: 96, 500: 96}.items():
        taken = torch.zeros(1, dtype=torch.int32, device=machine.device)
        width_taken(taken, columns, target=machine.target)
        assert taken.item() == width


def test_the_columns_may_be_known_while_tracing(machine):
    @tl_mma.jit
    def fixed_width(Taken, widths):
        Taken: T.Tensor((1,), T.int32)
        with T.Kernel(1, threads=1):
            for width in tl_mma.narrowest(41, widths):
                Taken[0] += width

    taken = torch.zeros(1, dtype=torch.int32, device=machine.device)
    fixed_width(taken, (40, 72, 96), target=machine.target)
    assert taken.item() == 72
    with pytest.raises(ValueError, match="widths is 64, but must list"):
        fixed_width(taken, 64, target=machine.target)


def test_tma_clips_whole_rows_at_a_run_time_width(machine):
    """The last strip is whole, narrower, or the only one."""
    for width, n in (40, 160), (72, 152), (96, 56):
        a, b, c, check_guard = operands(machine, n)
        strip_gemm(a, b, c, width // 8, aligned=True, target=machine.target)
        assert_exact(c, product(a, b.T))
        check_guard()
    assert "st.global" not in tl_mma.compile(strip_gemm, "sm_90a", a, b, c, 5, aligned=True).source


@tl_mma.jit
def one_tile(A, C, start, columns, column_major):
    n, stride = T.dynamic("n, stride")
    A: T.Tensor((64, 64), T.bfloat16)
    C: T.StridedTensor((64, n), (1, stride) if column_major else (stride, 1), T.bfloat16)
    start: T.int32
    columns: T.int32
    with T.Kernel(1, threads=128):
        a, acc = T.alloc_shared((64, 64), T.bfloat16), tl_mma.alloc_accumulator((64, 64))
        T.copy(A, a, disable_tma=True)
        tl_mma.mma(a, a, acc, clear_accum=True)
        tl_mma.store(acc, C[0, start * columns], columns=columns, aligned=True)


def test_a_strip_may_be_far_wider_than_the_tensor(machine):
    a, (c, check_guard) = machine.integers(64, 64), machine.guarded(64, 40, column_major=True)
    one_tile(a, c, 0, 2**31 - 65, True, target=machine.target)
    assert_exact(c, product(a, a)[:, :40])
    check_guard()


def test_rows_may_start_at_a_column_of_unknown_sign_and_alignment(machine):
    a, (c, check_guard) = machine.integers(64, 64), machine.guarded(64, 40)
    one_tile(a, c, 1, 13, False, target=machine.target)
    assert_exact(c[:, 13:26], product(a, a)[:, :13])
    assert c[:, :13].isnan().all()
    assert c[:, 26:].isnan().all()
    check_guard()


def test_the_branches_keep_multiplies_in_flight():
    a, b, c = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((64, 320), (64, 320), (64, 64)))
    kernel = tl_mma.compile(strip_gemm, "sm_90a", a, b, c, 2, 52 * KIB, 8 * KIB)
    for width in 8, 40, 72, 96, 128:
        assert_assembles(kernel, rf"HGMMA\.64x{width}x16")
    assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in kernel.disassembly


@tl_mma.jit(lean=True)
def team_gemm(A, B, C, eighths, fault=None, turn=None):
    """Two teams take turns at four tiles, whose sums are so many that each width's multiplies are a loop."""
    n = T.dynamic("n")
    A: T.Tensor((128, 128), T.bfloat16)
    B: T.Tensor((n, 128), T.bfloat16)
    C: T.Tensor((n, 128), T.bfloat16)
    eighths: T.int32
    with T.Kernel(1, threads=288):
        width, weights, out = eighths * 8, tl_mma.transposed(B), tl_mma.transposed(C)
        ring = tl_mma.Pipeline(3, teams=2, a=tl_mma.Slot((128, 64), A), b=tl_mma.Slot((64, 128), weights))
        with tl_mma.role("multiply", 128, teams=2) as team:
            acc = tl_mma.alloc_accumulator((128, 128))
            for lap in T.serial(2):
                with ring.turn(team if turn is None else turn):
                    for k in T.serial(2):
                        with ring.consume() as stage:
                            narrowing = {"columns": width, "widths": range(64, 128, 8)}
                            tl_mma.mma(stage.a, stage.b, acc, clear_accum=k == 0, wait=False, **narrowing)
                tl_mma.store(acc.read(), out[0, (2 * lap + team) * width], columns=width)
            if fault is not None:
                fault()
        with tl_mma.role("load", 1):
            for tile in T.serial(4):
                for k in T.serial(2):
                    with ring.produce() as stage:
                        stage.load(A[0, k * 64], stage.a)
                        stage.load(weights[k * 64, tile * width], stage.b)


def test_teams_share_one_copy_of_looped_multiplies(machine):
    for width in 24, 128:
        a, b = machine.integers(128, 128), machine.integers(4 * width - 3, 128)
        c = torch.full_like(b, torch.nan)
        team_gemm(a, b, c, width // 8, target=machine.target)
        assert_exact(c, product(b, a.T))


def test_a_loop_of_multiplies_stays_in_flight():
    a = torch.empty(128, 128, dtype=torch.bfloat16)
    kernel = tl_mma.compile(team_gemm, "sm_90a", a, a, a, 3)
    assert kernel.source.count("m64n72k16") == 2 * 4  # two of K's four, for each 64 rows, in the wrapper and its call
    assert "WARPGROUP.DEPBAR.LE gsb0, 0x2" in kernel.disassembly


@on("sm_90a")
def test_teams_cannot_share_a_barrier(machine):
    a = machine.integers(128, 128)
    with pytest.raises(ValueError, match=r"teams needs .*sync.* one role for each team"):
        team_gemm(a, a, a.clone(), 3, fault=lambda: T.evaluate(T.sync_threads(3, 128)), target=machine.target)


@on("sm_90a")
def test_teams_cannot_take_the_same_turn(machine):
    a = machine.integers(128, 128)
    with pytest.raises(ValueError, match="all teams of the role would take turn 0"):
        team_gemm(a, a, a.clone(), 3, turn=0, target=machine.target)


@tl_mma.jit(lean=True)
def reverse(X, Y):
    X: T.Tensor((32,), T.int32)
    Y: T.Tensor((32,), T.int32)
    with T.Kernel(1, threads=32):
        for i in T.Parallel(32):
            Y[i] = X[-1 - i]


def test_negative_indices_count_from_the_end_in_a_lean_kernel(machine):
    x, y = torch.arange(64, dtype=torch.int32, device=machine.device).view(2, 32)
    reverse(x, y, target=machine.target)
    assert y.tolist() == list(range(31, -1, -1))


def test_a_block_outlives_its_peer_s_last_arrival(machine, monkeypatch):
    """On an H100, a relaxed barrier here faulted now and then."""
    a, b, c, _ = operands(machine, 64)
    strip_gemm(a, b, c, 5, 52 * KIB, 8 * KIB, drains=False, target=machine.target)
    assert_exact(c, product(a, b.T))
    monkeypatch.setattr(ptx, "CLUSTER_ARRIVE", Instruction("cluster_arrive", "barrier.cluster.arrive.relaxed;"))
    with pytest.raises(KernelFault, match="may exit before the mbarrier"):
        strip_gemm(a.cpu(), b.cpu(), c.cpu(), 5, 56 * KIB, 8 * KIB, drains=False, target="sm_90a")


@on("sm_90a")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size_bytes": 40 * KIB}, "size_bytes is 40960.*two stages.*49152"),
        ({"lends_bytes": 8 * KIB}, "lends_bytes is 8192.*needs a Pipeline with size_bytes"),
        ({"size_bytes": 48 * KIB, "lends_bytes": KIB}, "2048 of lends_bytes for each warp"),
        ({"size_bytes": 48 * KIB, "use": lambda tile: tile[0, 0]}, "`b` is in a Pipeline with size_bytes"),
    ],
    ids=["small", "unpacked", "short loan", "element"],
)
def test_refusals(machine, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        strip_gemm(*operands(machine, 64)[:3], 2, **options, target=machine.target)
