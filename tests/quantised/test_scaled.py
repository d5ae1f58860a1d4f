import pytest
import torch

import tl_mma
from tests.quantised.operands import (
    FP8_TARGETS,
    OTHER_TARGETS,
    dequantised,
    few_sms,
    fp8_types,
    powers_of_two,
    scales_for,
)
from tests.support import Machine, assert_assembles, assert_exact, product, torch_dtype
from tl_mma.runtime.ahead import Collector
from tl_mma.runtime.devices import intercepted_by
from tl_mma.schedules import MatmulConfig, as_chip


def check(machine, scaling, shape, dtypes=("e4m3", "e4m3"), limit=3, **options):
    m, n, k = shape
    a = machine.integers(m, k, dtype=dtypes[0], limit=limit)
    b = machine.integers(k, n, dtype=dtypes[1], column_major=True, limit=limit)
    scales, bias = scales_for(machine, scaling, m, n, k), machine.integers(n)
    out, check_guard = machine.guarded(m, n, "f32")
    tl_mma.scaled_matmul(a, b, *scales, bias=bias, activation="relu", out=out, **{"target": machine.target} | options)
    assert_exact(out, (torch.matmul(*dequantised(scaling, a, b, *scales)) + bias.cpu()).relu())
    check_guard()


@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("shape", [(3, 200, 1200), (150, 267, 401)], ids=str)
def test_fp8(machine, scaling, shape):
    check(machine, scaling, shape)


@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize(
    "fields",
    [
        {"block_tile_shape": (128, 256, 128), "cluster_shape": (2, 1, 1)},
        {"block_tile_shape": (128, 96, 128), "cluster_shape": (1, 1, 2), "swap_ab": True},
        {"block_tile_shape": (64, 80, 64), "ping_pong": True, "num_k_partitions": 2},
    ],
    ids=["two passes", "swapped and split", "ping-pong across scale blocks"],
)
def test_configs(machine, scaling, fields):
    check(machine, scaling, (270, 328, 1296), config=MatmulConfig(**fields, dtype="e4m3"))


@pytest.mark.parametrize(("scaling", "width"), [("row", 224), ("block", 256)])
def test_the_last_round_may_be_of_half_tiles(machine, scaling, width):
    """On four SMs: only an odd half; one cut tile after a whole round; cut tiles and odd halves; no halves at all."""
    config = MatmulConfig((128, width, 128), dtype="e4m3")
    for rows, halves in (1, 1), (1, 10), (3, 5), (1, 6):
        check(machine, scaling, (128 * rows - 9, width // 2 * halves - 8, 272), config=config, target=few_sms(machine))


def test_a_tile_of_two_passes_adds_a_bias_without_spilling():
    a, scale = torch.empty(4096, 4096, dtype=torch.float8_e4m3fn, device="meta"), torch.empty(4096, device="meta")
    with intercepted_by(collector := Collector(as_chip("sm_90a"))):
        tl_mma.scaled_matmul(
            a, a.T, scale, scale, bias=scale.bfloat16(), config=MatmulConfig((128, 256, 128), dtype="e4m3")
        )
    assert_assembles(collector.kernels[-1], r"QGMMA\.64x128x32")


def test_tensor_scales_mixed_formats_and_fast_accumulation(machine):
    check(machine, "tensor", (70, 72, 272), ("e5m2", "e4m3"), use_fast_accum=True)


@pytest.mark.parametrize("machine", ["sm_90a", *OTHER_TARGETS], indirect=True)
def test_int8(machine):
    check(machine, "row", (70, 75, 272), ("s8", "s8"), limit=100)


@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("machine", FP8_TARGETS, indirect=True)
def test_fp8_on_other_targets(machine, scaling):
    check(machine, scaling, (37, 140, 400), fp8_types(machine)[:: 1 if scaling == "row" else -1])


@pytest.mark.parametrize(("dtype", "scaling"), [("e4m3", "block"), ("s8", "row")])
def test_the_longest_k(machine, dtype, scaling):
    check(machine, scaling, (3, 24, 65536), (dtype, dtype), limit=1)


def test_b_may_be_stored_along_n_and_scales_may_be_vectors(machine):
    a, b = machine.integers(5, 40, dtype="e4m3"), machine.integers(40, 24, dtype="e4m3")
    scale_a, scale_b = powers_of_two(machine, 10)[::2], powers_of_two(machine)
    result = tl_mma.scaled_matmul(a, b, scale_a, scale_b, target=machine.target)
    assert result.dtype == torch.bfloat16
    assert_exact(result, torch.matmul(*dequantised("row", a, b, scale_a[:, None], scale_b)))


@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("shape", [(0, 8, 256), (3, 0, 256), (3, 200, 0)], ids=str)
def test_empty_axes(machine, scaling, shape):
    m, n, k = shape
    a, b, bias = machine.integers(m, k, dtype="e4m3"), machine.integers(k, n, dtype="e4m3"), machine.integers(n)
    result = tl_mma.scaled_matmul(a, b, *scales_for(machine, scaling, m, n, k), bias=bias, target=machine.target)
    assert_exact(result, bias.expand(m, n))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [16, 2048])
@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_promotion_keeps_long_sums_as_accurate_as_pytorch(machine, m, out_dtype):
    """Sums of one sign show truncation most."""
    a, b = (machine.normal(rows, 65536).abs().to(torch.float8_e4m3fn) for rows in (m, 2048))
    one, exact = torch.ones((), device="cuda"), a.double() @ b.double().T
    ours, theirs = (each(a, b.T, one, one, out_dtype=out_dtype) for each in (tl_mma.scaled_matmul, torch._scaled_mm))
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.parametrize(
    ("target", "dtypes", "message"),
    [
        ("gfx942", ("e4m3", "e4m3"), "float8_e4m3fnuz"),
        ("gfx950", ("e4m3fnuz", "e4m3fnuz"), "multiplies torch.float8_e4m3fn or"),
        ("sm_90a", ("e4m3", "e5m2fnuz"), "quantise for that"),
        ("sm_90a", ("e4m3", "s8"), "torch.int8 by torch.int8"),
        ("sm_80", ("e4m3", "e4m3"), "sm_80 multiplies torch.int8"),
        ("sm_90a", ("bf16", "bf16"), "a is torch.bfloat16"),
    ],
)
def test_types_that_a_chip_lacks_are_refused(target, dtypes, message):
    a, b = (torch.zeros(16, 16, dtype=torch_dtype(dtype)) for dtype in dtypes)
    with pytest.raises(ValueError, match=message):
        tl_mma.scaled_matmul(a, b, torch.ones(()), torch.ones(()), target=target)


@pytest.mark.parametrize(
    ("dtype", "k", "scale_shapes", "message"),
    [
        ("e4m3", 256, ((4, 2), (1, 8)), r"\(4, 2\) and \(2, 1\) for blocks"),
        ("s8", 256, ((4, 2), (2, 1)), "with fp8"),
        ("s8", 2**17, ((), ()), "may overflow"),
    ],
)
def test_bad_scales_and_sizes_are_refused(dtype, k, scale_shapes, message):
    a, b = (Machine("sm_80").integers(*shape, dtype=dtype).cpu() for shape in ((4, k), (k, 8)))
    with pytest.raises(ValueError, match=message):
        tl_mma.scaled_matmul(a, b, *map(torch.ones, scale_shapes), target="sm_90a")


@pytest.mark.parametrize("stages", [5, 6])
def test_a_ping_pong_tile_of_two_passes_fits_beside_its_staging(machine, stages):
    """Six stages leave each warp one slice. The launch refuses a kernel that takes more than the config allowed for."""
    a, b = machine.integers(256, 256, dtype="e4m3"), machine.integers(256, 256, dtype="e4m3", column_major=True)
    config = MatmulConfig(
        (128, 128, 128), num_pipeline_stages=stages, ping_pong=True, dtype="e4m3", form="block_scaled"
    )
    ones = [torch.ones(rows, 2, device=machine.device) for rows in (256, 2)]
    assert_exact(tl_mma.scaled_matmul(a, b, *ones, config=config, target=machine.target), product(a, b))
