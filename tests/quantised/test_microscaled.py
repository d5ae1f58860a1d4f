import pytest
import torch

import tl_mma
from tests.quantised.operands import powers_of_two
from tests.support import assert_exact, on
from tl_mma.schedules import MatmulConfig

E8M0, E4M3, FP4 = torch.float8_e8m0fnu, torch.float8_e4m3fn, torch.float4_e2m1fn_x2
FORMATS = {"mxfp8": (E4M3, E8M0, 32), "mxfp4": (FP4, E8M0, 32), "nvfp4": (FP4, E4M3, 16)}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def operand(machine, name, rows, k):
    """The (rows, K) operand, its packed scales, and its value."""
    dtype, scale_type, block = FORMATS[name]
    if dtype == FP4:
        codes = torch.randint(0, 16, (rows, k), generator=machine.generator)
        stored = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte().view(FP4)
        values = torch.cat([E2M1, -E2M1])[codes]
    else:
        stored = machine.integers(rows, k, dtype="e4m3")
        values = stored.double()
    scales = powers_of_two(machine, rows, -(-k // block)) * (1.5 if scale_type == E4M3 else 1)
    return stored, tl_mma.pack_scales(scales.to(scale_type)), values * scales.repeat_interleave(block, 1)[:, :k]


@on("sm_100a")
@pytest.mark.parametrize(
    ("name", "shape", "fields"),
    [
        ("mxfp8", (150, 139, 400), None),
        ("mxfp4", (3, 260, 608), {"num_k_partitions": 2}),
        ("nvfp4", (270, 136, 560), {"cluster_shape": (2, 1, 1)}),
        ("nvfp4", (2, 8, 0), None),
        ("nvfp4", (2, 8, 65536), None),
    ],
    ids=str,
)
def test_formats(machine, name, shape, fields):
    m, n, k = shape
    (a, scale_a, exact_a), (b, scale_b, exact_b) = operand(machine, name, m, k), operand(machine, name, n, k)
    config = fields and MatmulConfig((128, 128, 128), **fields, dtype="u8", form=name, target="sm_100a")
    bias, alpha = machine.integers(n), torch.tensor(0.5) if name == "nvfp4" else None
    out, check_guard = machine.guarded(m, n, "f32")
    options = {"alpha": alpha, "bias": bias, "activation": "relu", "config": config, "target": machine.target}
    tl_mma.scaled_matmul(a, b.T, scale_a, scale_b, out=out, **options)
    assert_exact(out, (exact_a @ exact_b.T * (alpha or 1) + bias).relu())
    check_guard()


def test_scales_are_packed_in_atoms():
    """Tiles of 128 rows by 4, each as 32 lines of four rows' scales."""
    scales = torch.arange(130 * 5).remainder(120).byte().view(130, 5)
    packed = tl_mma.pack_scales(scales.view(E8M0)).view(torch.uint8)
    row, column = torch.arange(130)[:, None], torch.arange(5)
    offsets = (row // 128 * 2 + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    assert packed.shape == (2048,)
    assert torch.equal(packed[offsets], scales)
    assert packed.sum() == scales.sum()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": "sm_90a"}, "MXFP8, which runs only on sm_100a.*float32 scales"),
        ({"target": "gfx950"}, "int4_linear"),
        ({"scale_a": torch.ones(128, 4).to(E8M0)}, "pack_scales"),
        ({"scale_b": torch.ones(256).to(E8M0)}, r"pack_scales of a \(128, 4\)"),
        ({"scale_b": torch.ones(())}, "both must be"),
        ({"scale_a": torch.ones(()), "scale_b": torch.ones(()), "alpha": torch.ones(())}, "multiply it into"),
        ({"config": MatmulConfig((128, 64, 128), dtype="e4m3", target="sm_100a")}, "128x128"),
    ],
)
def test_refusals(changes, message):
    a, scale = torch.ones(128, 128).to(E4M3), torch.ones(512).to(E8M0)
    with pytest.raises(ValueError, match=message):
        tl_mma.scaled_matmul(a, a.T, **{"scale_a": scale, "scale_b": scale, "target": "sm_100a"} | changes)
