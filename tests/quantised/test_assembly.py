"""The real assemblers take the kernels, and Hopper's keep their multiplies in flight."""

import re

import pytest
import torch

import tl_mma
from tests.support import assert_assembles
from tl_mma.runtime.ahead import Collector
from tl_mma.runtime.devices import intercepted_by
from tl_mma.schedules import as_chip


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def scaled(m, dtype, block):
    a, b = empty(m, 4096, dtype=dtype), empty(4096, 4096, dtype=dtype).T
    tl_mma.scaled_matmul(a, b, *((empty(32, m).T, empty(32, 32).T) if block else (empty(m, 1), empty(1, 4096))))


def int4(m):
    packed = tl_mma.pack_int4(torch.zeros(4096, 256, dtype=torch.uint8), torch.ones(4096, 2).bfloat16())
    tl_mma.int4_linear(empty(m, 256, dtype=torch.bfloat16), packed.to("meta"))


def grouped():
    a, b = empty(8192, 4096, dtype=torch.bfloat16), empty(8, 4096, 4096, dtype=torch.bfloat16).mT
    tl_mma.grouped_matmul(a, b, empty(8, dtype=torch.int32))


def nvfp4():
    a, scales = empty(4096, 2048, dtype=torch.float4_e2m1fn_x2), empty(4096 * 256, dtype=torch.float8_e4m3fn)
    tl_mma.scaled_matmul(a, a.T, scales, scales)


def kernels_of(target, call, *arguments):
    with intercepted_by(collector := Collector(as_chip(target))):
        call(*arguments)
    return collector.kernels


@pytest.mark.parametrize(
    "call",
    [
        (scaled, 4096, torch.float8_e4m3fn, False),
        (scaled, 4096, torch.float8_e4m3fn, True),
        (int4, 16),
        (grouped,),
        (tl_mma.gated_matmul, *[empty(4096, 4096, dtype=torch.bfloat16)] * 3),
    ],
    ids=["row scales", "block scales", "int4", "grouped", "gated"],
)
def test_hopper_waits_for_groups_of_multiplies(call):
    (kernel,) = kernels_of("sm_90a", *call)
    assert_assembles(kernel, "GMMA")
    multiplies = re.findall(r"GMMA.*", kernel.disassembly)
    assert 4 * sum("gsb0" in each for each in multiplies) <= len(multiplies)  # the last of a group signals


@pytest.mark.parametrize(
    ("target", "call", "instruction"),
    [
        ("sm_80", (int4, 16), "HMMA"),
        ("sm_89", (scaled, 4096, torch.float8_e4m3fn, True), "QMMA"),
        ("sm_100a", (nvfp4,), "UTCOMMA"),
        ("gfx942", (scaled, 4096, torch.float8_e4m3fnuz, True), "v_mfma_f32_16x16x32_fp8_fp8"),
        ("gfx950", (int4, 16), "v_mfma"),
    ],
)
def test_other_targets(target, call, instruction):
    assert_assembles(kernels_of(target, *call)[0], instruction)
