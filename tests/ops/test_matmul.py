"""`matmul` takes all that `torch.matmul` takes."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

import tl_mma
from tests.support import assert_exact, on, product
from tl_mma.runtime.ahead import Collector
from tl_mma.runtime.devices import intercepted_by
from tl_mma.schedules import MatmulConfig, as_chip

SMALL = MatmulConfig((64, 64, 32), num_consumer=1)  # one kernel serves most of these tests


def multiply(machine, a, b, **options):
    return tl_mma.matmul(a, b, target=machine.target, **options)


@pytest.mark.parametrize("orders", list(itertools.product((False, True), repeat=3)), ids=str)
def test_every_storage_order_with_ragged_edges(machine, orders):
    dtype = "f16" if orders[2] else "bf16"
    a = machine.integers(296, 136, dtype=dtype, column_major=orders[0])
    b = machine.integers(136, 264, dtype=dtype, column_major=orders[1])
    out, check_guard = machine.guarded(296, 264, dtype, column_major=orders[2])
    assert multiply(machine, a, b, out=out, config=MatmulConfig(cluster_shape=(2, 1, 1))) is out
    assert_exact(out, product(a, b))
    check_guard()


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((24,), (24,)),
        ((24,), (24, 16)),
        ((16, 24), (24,)),
        ((24,), (3, 24, 16)),
        ((2, 3, 5, 24), (24, 16)),
        ((3, 1, 24), (24, 16)),
        ((5, 24), (3, 24, 16)),
        ((2, 3, 5, 24), (2, 3, 24, 16)),
        ((2, 1, 5, 24), (3, 24, 16)),
        ((2, 1, 2, 5, 24), (1, 3, 1, 24, 16)),
        ((1, 1), (1, 1)),
        ((0, 24), (24, 16)),
        ((5, 24), (24, 0)),
        ((5, 0), (0, 16)),
        ((0,), (0,)),
        ((0, 5, 24), (24, 16)),
    ],
    ids=str,
)
def test_vectors_batches_and_empty_tensors(machine, a_shape, b_shape):
    a, b = machine.integers(*a_shape), machine.integers(*b_shape)
    assert_exact(multiply(machine, a, b, config=SMALL), product(a, b))


def test_rows_of_250_elements_and_a_base_moved_by_one(machine):
    a, b = machine.integers(70, 250), machine.integers(250 * 72 + 1)[1:].view(250, 72)
    assert_exact(multiply(machine, a, b, config=SMALL), product(a, b))


@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_an_output_whose_rows_start_anywhere(machine, column_major, dtype):
    a, b = machine.integers(75, 32), machine.integers(32, 99, column_major=True)
    whole, check_guard = machine.guarded(76, 100, dtype, column_major)
    whole[0], whole[:, 0] = 5, 5
    multiply(machine, a, b, out=whole[1:, 1:], config=SMALL)
    assert_exact(whole[1:, 1:], product(a, b))
    assert (whole[0] == 5).all() and (whole[:, 0] == 5).all()
    check_guard()


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_an_aligned_output_that_ends_inside_a_vector(machine, dtype):
    a, b = machine.integers(75, 32), machine.integers(32, 99, column_major=True)
    out, check_guard = machine.guarded(75, 99, dtype)
    assert_exact(multiply(machine, a, b, out=out, config=SMALL), product(a, b))
    check_guard()


def test_any_stride_on_an_axis_of_size_one(machine):
    values = machine.integers(64)
    for stride in (0, 1, 3, 64):
        row, column = values.as_strided((1, 32), (stride, 1)), values.as_strided((32, 1), (1, stride))
        for a, b in (row, column), (column, row):
            assert_exact(multiply(machine, a, b, config=SMALL), product(a, b))


def test_seeded_random_strides(machine):
    rng = random.Random(1)

    def view(rows, columns):
        step, pad, offset = rng.choice((1, 1, 2)), rng.choice((0, 3, 8)), rng.choice((0, 1, 8))
        strides = rng.choice([(columns * step + pad, step), (step, rows * step + pad), (0, 1)])
        return machine.integers(3 * (rows + 8) * (columns + 8)).as_strided((rows, columns), strides, offset)

    for _ in range(12):
        m, n, k = (rng.choice((1, 8, 33, 72)) for _ in range(3))
        a, b = view(m, k), view(k, n)
        assert_exact(multiply(machine, a, b, config=SMALL), product(a, b))


@pytest.mark.parametrize("alias", [lambda x: x, torch.from_dlpack], ids=["itself", "borrowed"])
def test_out_may_be_an_operand(machine, alias):
    a, b = machine.integers(136, 136), machine.integers(136, 136)
    expected = product(a, b)
    assert_exact(multiply(machine, a, b, out=alias(a), config=SMALL), expected)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 72, 64), (24, 200, 1024), (200, 264, 136)])
def test_the_default_config(machine, m, n, k):
    a, b = machine.integers(m, k), machine.integers(k, n, column_major=True)
    assert_exact(multiply(machine, a, b), product(a, b))


@pytest.fixture
def tf32(request):
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = request.param
    yield request.param
    torch.backends.cuda.matmul.allow_tf32 = before


def error(actual, exact):
    return float((actual.cpu().double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("tf32", [False, True], indirect=True)
@pytest.mark.parametrize("k", [72, 1024])
def test_float32_follows_the_tf32_switch(machine, tf32, k):
    a, b = machine.normal(70, k, dtype="f32"), machine.normal(k, 72, dtype="f32")
    exact = product(a, b)
    ours = error(multiply(machine, a, b), exact)
    if tf32:  # rounding both operands to 11 bits gives 2.9e-4, and truncating them 7.7e-4
        assert 1e-4 < ours < 3.5e-4
    else:
        assert ours < 2 * error(a @ b, exact)


@on("sm_90a")
@pytest.mark.parametrize("tf32", [False], indirect=True)
@pytest.mark.parametrize(("m", "n"), [(9, 150), (150, 9)])
def test_hopper_writes_the_low_part_of_only_the_smaller_float32_operand(machine, tf32, m, n):
    a, b = machine.normal(m, 200, dtype="f32"), machine.normal(n, 200, dtype="f32").T
    assert tl_mma.plan(tl_mma.matmul, a, b, target="sm_90a").kernels.count("repack") == 1
    assert error(multiply(machine, a, b), product(a, b)) < 2 * error(a @ b, product(a, b))


@on("sm_90a", "sm_80", "sm_100a")
@pytest.mark.parametrize("tf32", [False], indirect=True)
def test_float32_infinities_and_extremes(machine, tf32):
    """Every product of two of these, and a row and column of whole numbers whose products cancel."""
    largest = torch.finfo(torch.float32).max
    values = torch.tensor([0, 1, 0.3, 1e-30, 1e30, largest, torch.inf, torch.nan], device=machine.device)
    a = values.new_zeros(17, 40)
    a[:16, 9], a[16, 20:23] = torch.cat([values, -values]), values.new_tensor([1, 2, 3])
    b = a.clone().T
    b[20:23, 16] = values.new_tensor([1, 1, -1])
    actual = multiply(machine, a, b).cpu()
    torch.testing.assert_close(actual, product(a, b).float(), rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "k", "waits"), [(torch.bfloat16, 64, False), (torch.bfloat16, 63, True), (torch.float32, 64, True)]
)
def test_a_kernel_waits_for_the_copy_of_its_operand(dtype, k, waits):
    a, collector = torch.empty(64, k, dtype=dtype), Collector(as_chip("sm_90a"))
    with intercepted_by(collector):
        tl_mma.matmul(a, a.T, config=replace(SMALL, pdl_level="NO_WAIT_OVERLAP_AT_END"))
    source = [*collector.kernels][-1].source  # at these levels, a kernel lets the next launch after its last load
    assert (source.index("cudaGridDependencySynchronize") < source.index("cudaTriggerProgrammaticLaunch")) == waits


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (torch.ones(2, 3), torch.ones(4, 3), {}, r"a is \(2, 3\) and b is \(4, 3\).*weight\.T"),
        (torch.ones(2, 2, 3), torch.ones(3, 3, 3), {}, "batch axes must be equal or 1"),
        (torch.ones(()), torch.ones(3), {}, "at least one axis"),
        (torch.ones(3).double(), torch.ones(3).double(), {}, "a is torch.float64"),
        (torch.ones(3).half(), torch.ones(3), {}, "one type"),
        (torch.ones(3), [1, 2, 3], {}, "b is a list"),
        (torch.ones(3), torch.ones(3), {"target": None}, 'on the CPU.*target="sm_90a"'),
        (torch.ones(3), torch.ones(3, device="meta"), {}, "one device"),
        (torch.ones(2, 3), torch.ones(3), {"out": torch.ones(3)}, r"out is \(3,\).*result is \(2,\)"),
        (torch.ones(2, 3), torch.ones(3), {"out": torch.ones(1).expand(2)}, "share memory"),
        (torch.ones(2, 3), torch.ones(3, 4), {"bias": torch.ones(3)}, r"bias is \(3,\).*\(2, 4\)"),
        (torch.ones(3), torch.ones(3), {"activation": "gleu"}, "unknown activation 'gleu'"),
        (torch.ones(3), torch.ones(3), {"out_dtype": "int8"}, "out_dtype is int8"),
        (torch.ones(3), torch.ones(3), {"epilogue": torch.relu}, r"T\.max and T\.exp"),
        (torch.ones(3), torch.ones(3), {"config": (128, 128, 64)}, "MatmulConfig"),
        (torch.ones(1).expand(2**31, 1), torch.ones(1, 1), {}, "at most 2147352576"),
    ],
)
def test_refusals(a, b, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tl_mma.matmul(a, b, **{"target": "sm_90a"} | options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(2**16 + 8, 8, 2**15), (2**16 + 8, 2**15, 8), (2**16 + 8, 2**15 + 1, 8), (2**16 + 8, 8, 2**15 + 1)],
)
def test_more_than_two_to_the_31_elements(machine, m, n, k):
    a, b = torch.zeros(m, k, dtype=torch.bfloat16, device="cuda"), machine.integers(k, n)
    a[-3:] = machine.integers(3, k)
    assert_exact(tl_mma.matmul(a, b)[-4:], product(a[-4:], b))


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "size"), [(2048, 2048), (16, 2048), (128, 2048), (16, 1001)])
def test_a_launch_right_behind_the_kernel_that_writes_its_input(machine, m, size):
    """Each product moves every column on by one, and reads what the one before it has just written."""
    shift = torch.eye(size, dtype=torch.bfloat16, device="cuda").roll(1, 1)
    x = start = machine.integers(m, size, limit=100)
    tl_mma.matmul(x, shift)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(50):
            x = tl_mma.matmul(x, shift)
    for _ in range(3):
        start.copy_(machine.integers(m, size, limit=100))
        graph.replay()
        assert torch.equal(x, start.roll(50, 1))
