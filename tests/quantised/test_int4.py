import pytest
import torch
import torch.nn.functional as F

import tl_mma
from tests.quantised.operands import OTHER_TARGETS, powers_of_two
from tests.support import assert_exact, torch_dtype
from tl_mma.schedules import MatmulConfig


def weight(machine, n, k, group=128, zero_points=False, dtype="bf16"):
    """Packed, and in float64."""
    q = torch.randint(0, 16, (n, k), generator=machine.generator, dtype=torch.uint8)
    scales = powers_of_two(machine, n, k // group).cpu().to(torch_dtype(dtype))
    zeros = torch.randint(0, 17, scales.shape, generator=machine.generator) if zero_points else None
    zero, scale = (each.repeat_interleave(group, 1) for each in (zeros if zero_points else 8 + 0 * scales, scales))
    return tl_mma.pack_int4(q, scales, zeros).to(machine.device), (q.double() - zero) * scale


def check(machine, shape, group=128, zero_points=False, dtype="bf16", limit=3, **options):
    m, n, k = shape
    packed, exact = weight(machine, n, k, group, zero_points, dtype)
    a, bias = machine.integers(m, k, dtype=dtype, limit=limit), machine.integers(n, dtype=dtype)
    out, check_guard = machine.guarded(m, n, "f32")
    tl_mma.int4_linear(a, packed, bias, activation="relu", out=out, target=machine.target, **options)
    assert_exact(out, F.linear(a.cpu().double(), exact, bias.cpu().double()).relu())
    check_guard()


@pytest.mark.parametrize(("dtype", "zero_points"), [("bf16", False), ("f16", True)])
@pytest.mark.parametrize(("group", "m"), [(32, 1), (64, 37), (128, 150)])
def test_every_group_size(machine, group, m, dtype, zero_points):
    check(machine, (m, 139, 640), group, zero_points, dtype)


@pytest.mark.parametrize(
    "fields",
    [
        {"block_tile_shape": (256, 16, 256), "cluster_shape": (1, 1, 3)},
        {"block_tile_shape": (64, 8, 256), "cluster_shape": (2, 2, 1), "ping_pong": True},
        {"block_tile_shape": (128, 8, 256), "cluster_shape": (1, 1, 2)},
    ],
    ids=str,
)
def test_configs(machine, fields):
    config = MatmulConfig(**fields, num_pipeline_stages=2, swap_ab=True, form="int4_by_128")
    check(machine, (13, 300, 1152), zero_points=True, config=config)


@pytest.mark.parametrize("machine", OTHER_TARGETS, indirect=True)
def test_other_targets(machine):
    is_amd = machine.target.startswith("gfx")
    check(machine, (19, 70, 576), *((32, True, "bf16") if is_amd else (64, False, "f16")))


@pytest.mark.parametrize("machine", ["sm_80", "gfx942"], indirect=True)
def test_many_rows_unpack_the_weight_first(machine):
    check(machine, (70, 20, 384), zero_points=machine.target == "sm_80")


def test_the_longest_k(machine):
    check(machine, (2, 40, 65536), limit=1)


@pytest.mark.parametrize("shape", [(256,), (2, 3, 256), (0, 256), (3, 0)], ids=str)
def test_activations_have_any_leading_axes(machine, shape):
    (packed, exact), a = weight(machine, 24, shape[-1]), machine.integers(*shape)
    assert_exact(tl_mma.int4_linear(a, packed, target=machine.target), F.linear(a.cpu().double(), exact))


@pytest.mark.parametrize("scale", [2.0**24, 2.0**-60, -3.0, 0.0])
def test_the_range_of_scales(machine, scale):
    q, a = torch.arange(16 * 128).remainder(16).byte().view(16, 128), machine.integers(3, 128)
    packed = tl_mma.pack_int4(q, torch.full((16, 1), scale).bfloat16()).to(machine.device)
    result = tl_mma.int4_linear(a, packed, target=machine.target)
    assert_exact(result, F.linear(a.cpu().double(), (q.double() - 8) * scale))


def test_any_scales_are_as_accurate_as_16_bit_weights(machine):
    q = torch.randint(0, 16, (64, 1024), generator=machine.generator, dtype=torch.uint8).to(machine.device)
    a, scales = machine.normal(8, 1024), machine.normal(64, 8)
    exact_weight = (q.double() - 8) * scales.repeat_interleave(128, 1)
    exact, ours = a.double() @ exact_weight.T, tl_mma.int4_linear(a, tl_mma.pack_int4(q, scales), target=machine.target)
    assert (ours - exact).norm() <= 1.1 * (F.linear(a, exact_weight.bfloat16()) - exact).norm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.full((4, 256), 16).byte()}, "q holds 16"),
        ({"q": torch.zeros(4, 256).int()}, "q is torch.int32"),
        ({"scales": torch.ones(2, 4).half()}, r"\(N, K / group\)"),
        ({"scales": torch.ones(4, 2)}, "scales is torch.float32"),
        ({"scales": torch.full((4, 2), -(2.0**25)).bfloat16()}, "scales holds -33554432"),
        ({"zeros": torch.full((4, 2), 7.5)}, "zeros holds 7.5"),
        ({"zeros": torch.full((4, 2), 17)}, "zeros holds 17"),
        ({"zeros": torch.ones(4)}, "one shape"),
    ],
)
def test_packing_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        tl_mma.pack_int4(**{"q": torch.zeros(4, 256).byte(), "scales": torch.ones(4, 2).half()} | changes)


@pytest.mark.parametrize(
    ("a", "options", "message"),
    [
        (torch.zeros(1, 256).bfloat16(), {}, r"pack scales.to\(torch.bfloat16\)"),
        (torch.zeros(1, 128).half(), {}, "must end in 256"),
        (torch.zeros(1, 256).half(), {"config": MatmulConfig()}, "swap_ab=True"),
    ],
)
def test_refusals(a, options, message):
    packed = tl_mma.pack_int4(torch.zeros(4, 256).byte(), torch.ones(4, 2).half())
    with pytest.raises(ValueError, match=message):
        tl_mma.int4_linear(a, packed, target="sm_90a", **options)
