"""Operands whose rows start anywhere, read in place."""

import pytest
import torch

import tl_mma
from tests.support import assert_assembles, assert_exact, product
from tl_mma.ops.strided import Named
from tl_mma.runtime.ahead import Collector
from tl_mma.runtime.devices import intercepted_by
from tl_mma.schedules import MatmulConfig, as_chip

WEIGHT_STAYS = MatmulConfig((64, 16, 64), num_consumer=1, swap_ab=True, form="shifted_b")
ROWS_STAY = MatmulConfig((128, 48, 64), cluster_shape=(2, 1, 1), num_pipeline_stages=2, form="shifted_a")


def among_nans(matrix, gap=0, offset=0):
    """A copy with NaN before it, after it, and for `gap` elements between its rows."""
    rows, columns = matrix.shape
    memory = matrix.new_full((8 + offset + rows * (columns + gap) + 72,), torch.nan)
    return memory.as_strided(matrix.shape, (columns + gap, 1), 8 + offset).copy_(matrix)


def form_of(a, b, **options):
    return tl_mma.plan(tl_mma.matmul, a, b, target="sm_90a", **options).products[0].problem.form


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize("k", range(121, 129))
def test_every_k_and_stride_modulo_8(machine, k):
    for gap in (0, 3, 6):
        a, b = among_nans(machine.integers(5, k)), among_nans(machine.integers(k - 58, k), gap).T
        assert form_of(a, b, config=WEIGHT_STAYS) == ("shifted_b" if (k + gap) % 8 else "plain")
        assert_exact(tl_mma.matmul(a, b, config=WEIGHT_STAYS, target=machine.target), product(a, b))


@pytest.mark.parametrize("n", [2, 7, 16, 17, 64, 79, 80])
def test_rows_that_fill_their_storage_and_end_in_any_phase(machine, n):
    for k in 3, 77:
        a, b = machine.integers(5, k), machine.integers(n, k).T
        assert form_of(a, b, config=WEIGHT_STAYS) == "shifted_b"
        assert_exact(tl_mma.matmul(a, b, config=WEIGHT_STAYS, target=machine.target), product(a, b))


def test_a_copy_too_large_for_one_word_a_thread(machine):
    a = among_nans(machine.integers(131, 1031), 2, 1)
    copy = Named(a, ("m", "k")).repacked("k", as_chip(machine.target)).tensor
    assert torch.equal(copy.as_strided((131, 1088), (1088, 1)), torch.nn.functional.pad(a, (0, 57)))


@pytest.mark.parametrize("offset", range(1, 8))
def test_every_base_offset(machine, offset):
    a, b = among_nans(machine.integers(5, 75), 1, offset), machine.integers(19, 75)
    for weight in among_nans(b).T, among_nans(b, offset=offset).T:
        assert_exact(tl_mma.matmul(a, weight, config=WEIGHT_STAYS, target=machine.target), product(a, weight))


@pytest.mark.parametrize(
    "config",
    [
        ROWS_STAY,
        MatmulConfig((128, 32, 128), cluster_shape=(1, 1, 2), swap_ab=True, prefetch_steps=2, form="shifted_b"),
        MatmulConfig((128, 64, 64), cluster_shape=(1, 2, 1), swap_ab=True, tile_width=40, form="shifted_b"),
        MatmulConfig((192, 32, 64), cluster_shape=(1, 3, 1), num_consumer=3, prefetch_kib=8, form="shifted_a"),
        MatmulConfig((128, 32, 64), ping_pong=True, num_k_partitions=2, form="shifted_a"),
    ],
    ids=str,
)
def test_configs_with_a_bias(machine, config):
    a, b = among_nans(machine.integers(141, 333, dtype="f16"), 2), among_nans(machine.integers(67, 333, dtype="f16")).T
    bias, (out, check_guard) = machine.integers(67), machine.guarded(141, 67, "f16")
    assert form_of(a, b, config=config) == config.form
    tl_mma.matmul(a, b, bias=bias, out=out, config=config, target=machine.target)
    assert_exact(out, product(a, b) + bias.cpu())
    check_guard()


def test_the_copied_operand_may_be_a_batch_in_the_other_order(machine):
    a, b = among_nans(machine.integers(9, 71)), machine.integers(2, 71, 50)
    assert form_of(a, b, config=ROWS_STAY) == "shifted_a"
    assert_exact(tl_mma.matmul(a, b, config=ROWS_STAY, target=machine.target), product(a, b))


def test_an_infinity_stays_in_its_own_row_or_column(machine):
    a, b = machine.integers(6, 203), machine.integers(203, 141, column_major=True)
    a[2, -1] = b[-1, 40] = b[0, 77] = torch.inf
    expected = torch.ones(6, 141, dtype=torch.bool)
    expected[2] = expected[:, 40] = expected[:, 77] = False
    assert torch.equal(tl_mma.matmul(a, b, config=WEIGHT_STAYS, target=machine.target).isfinite().cpu(), expected)


@pytest.mark.parametrize(
    ("m", "n", "k", "options", "form"),
    [
        (16, 9001, 4099, {}, "shifted_b"),
        (500, 30001, 4100, {}, "shifted_b"),
        (4096, 768, 50257, {}, "shifted_a"),
        (16, 9001, 4096, {}, "plain"),
        (16, 9001, 4099, {"batch_invariant": True}, "plain"),
    ],
)
def test_by_default_the_larger_operand_stays(m, n, k, options, form):
    assert form_of(empty(m, k), empty(n, k).T, **options) == form


@pytest.mark.parametrize(("m", "n", "width"), [(512, 33791, 256), (384, 12671, 192)])
def test_the_largest_defaults_spill_nothing(m, n, width):
    with intercepted_by(collector := Collector(as_chip("sm_90a"))):
        tl_mma.matmul(empty(m, 8195), empty(n, 8195).T, target="sm_90a")
    assert_assembles(collector.kernels[-1], rf"HGMMA\.64x{width}x16\S* R\d+, R\d+")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"swap_ab": True}, "swap_ab=False"),
        ({"dtype": "f32"}, "f16 or bf16"),
        ({"target": "sm_80"}, "use wgmma"),
        ({"block_tile_shape": (128, 64, 32)}, "K step of shifted_a is 32"),
    ],
)
def test_an_illegal_config_cannot_be_made(fields, message):
    with pytest.raises(ValueError, match=message):
        MatmulConfig(**{"block_tile_shape": (128, 64, 64), "form": "shifted_a"} | fields)


@pytest.mark.parametrize(
    "config",
    [
        MatmulConfig((64, 24, 64), num_consumer=1),
        MatmulConfig((128, 176, 64), num_pipeline_stages=2, ping_pong=True),
        MatmulConfig((128, 256, 64), tile_width=136),
        MatmulConfig((128, 64, 64), swap_ab=True, tile_width=56),
        MatmulConfig((128, 64, 64), cluster_shape=(1, 1, 2), swap_ab=True, tile_width=56),
    ],
    ids=str,
)
def test_output_rows_that_start_and_end_anywhere(machine, config):
    for n, gap, offset in (3, 2, 0), (181, 0, 1), (190, 6, 4), (283, 2, 7):
        a, b = machine.integers(75, 64), machine.integers(64, n, column_major=True)
        out = among_nans(a.new_zeros(75, n), gap, offset)
        tl_mma.matmul(a, b, out=out, config=config, target=machine.target)
        assert_exact(out, product(a, b))
        assert out._base.isnan().sum() == out._base.numel() - out.numel()


def test_rows_that_start_inside_a_line_are_shared_by_a_cluster():
    """On an H100, this product takes 90 us on blocks that load for themselves, and 55 to 64 us on pairs."""
    assert MatmulConfig.for_problem(5328, 2281, 1240, epilogue_cost=8).cluster_shape == (2, 1, 1)
