"""The kernel shaped for Hopper. Lengths are run-time values, so many problems share each compiled variant."""

import re
from dataclasses import replace

import pytest
import torch

from tests.attention.reference import check, inputs
from tests.support import assert_assembles
from tl_mma.kernels.attention.hopper import hopper_attention
from tl_mma.kernels.attention.scores import Variant
from tl_mma.schedules import CHIPS
from tl_mma.schedules.attention_config import choose_attention_config


@pytest.fixture
def small_hopper(machine):
    """Simulated with few SMs, so that each block takes several tiles."""
    return machine if machine.device == "cuda" else replace(machine, target=replace(CHIPS["sm_90a"], num_sms=2))


def test_causal_with_grouped_heads_and_scores_that_overflow_exp(small_hopper):
    check(small_hopper, *inputs(small_hopper, 1, 2, 300, 300, 128, kv_heads=1, gain=40), is_causal=True)
    check(small_hopper, *inputs(small_hopper, 1, 1, 130, 400, 96), is_causal=True)
    check(small_hopper, *inputs(small_hopper, 1, 1, 200, 5, 72, value_size=128), is_causal=True)


def test_transposed_views_are_read_in_place(small_hopper, monkeypatch):
    q, k, v = small_hopper.normal(2, 200, 3, 2, 64, dtype="f16").permute(2, 0, 3, 1, 4)
    monkeypatch.setattr(torch.Tensor, "copy_", None)
    out = check(small_hopper, q, k, v, given={"return_lse": False})
    assert out.transpose(1, 2).is_contiguous()


def test_a_window_from_the_bottom_right_leaves_rows_with_no_keys(small_hopper):
    for queries, keys, window in (400, 140, (20, 3)), (130, 520, 150), (200, 200, 1):
        check(small_hopper, *inputs(small_hopper, 1, 1, queries, keys, 40, gain=4), window=window, bottom_right=True)


def test_wide_heads(small_hopper):
    check(small_hopper, *inputs(small_hopper, 1, 2, 140, 140, 256, gain=4), scale=0.1)


@pytest.mark.parametrize("head_size", [64, 128])
def test_the_softmax_runs_under_a_multiply_and_nothing_spills(head_size):
    config = choose_attention_config(CHIPS["sm_90a"], 4, 16, 1, 4096, 4096, head_size, False)
    kernel = hopper_attention(Variant("bfloat16", limits_future=True), config, target="sm_90a")
    assert_assembles(kernel, "HGMMA")
    overlapped = re.search(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", kernel.disassembly, re.DOTALL)
    assert overlapped[1].count("MUFU.EX2") >= config.tile_keys // 2


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 192, 256])
@pytest.mark.parametrize("is_causal", [False, True])
def test_many_tiles_a_block(machine, size, is_causal):
    for shape, gain in ((3, 14, 1500, 1500), 1), ((1, 4, 5000, 4099), 40), ((37, 6, 129, 333), 5):
        check(machine, *inputs(machine, *shape, size, kv_heads=2, gain=gain), is_causal=is_causal)
