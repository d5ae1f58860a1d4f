"""What `attention` accepts and refuses."""

import pytest
import torch

import tl_mma
from tests.attention.reference import check, inputs
from tl_mma.schedules import CHIPS
from tl_mma.schedules.attention_config import AttentionConfig, HopperAttentionConfig, choose_attention_config


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros(4, 8, 64)}, r"\(batch, heads, length, dim\)"),
        ({"v": zeros(2, 2, 8, 64, dtype=torch.float16)}, "cast all"),
        ({"v": zeros(2, 2, 9, 64)}, "may differ only in dim"),
        ({"q": zeros(2, 3, 8, 64)}, "3 heads and k has 2"),
        ({"v": zeros(2, 2, 8, 20)}, "multiple of 8"),
        ({"v": zeros(2, 2, 8, 264)}, "up to 256"),
        ({"q": zeros(2, 4, 8, 64).requires_grad_()}, "requires a gradient"),
        ({"scale": torch.tensor(0.5)}, "must be a number"),
        ({"attn_mask": zeros(8, 8, dtype=torch.bool)}, "index the mask in score_mod"),
        ({"dropout_p": 0.1}, "no dropout"),
        ({"window": 0}, "window"),
        ({"window": (1, 2, 3)}, "a pair"),
        ({"kv_lengths": [8, 8]}, r"int32 or int64 tensor of shape \(2,\)"),
        ({"page_table": zeros(2, 1, dtype=torch.int32)}, "without kv_lengths"),
        ({"config": HopperAttentionConfig(128)}, "pad to 128"),
        ({"config": AttentionConfig(stages=40)}, "fewer stages"),
        ({"target": None}, "no target was given"),
    ],
)
def test_refusals(changes, message):
    arguments = {"q": zeros(2, 4, 8, 64), "k": zeros(2, 2, 8, 64), "v": zeros(2, 2, 8, 64), "target": "sm_90a"}
    with pytest.raises(ValueError, match=message):
        tl_mma.attention(**arguments | changes)


def test_an_int64_length_past_the_cache_is_clamped(machine):
    lengths = torch.tensor([20, 20], device=machine.device)
    huge = torch.tensor([2**32 + 3, 2**63 - 1], device=machine.device)
    check(machine, *inputs(machine, 2, 1, 1, 20, 64), kv_lengths=lengths, given={"kv_lengths": huge})


def test_pytorchs_defaults_for_the_mask_and_dropout(machine):
    check(machine, *inputs(machine, 1, 1, 20, 70, 64), given={"attn_mask": None, "dropout_p": 0.0}, is_causal=True)


def test_empty_problems(machine):
    out, lse = tl_mma.attention(*inputs(machine, 2, 2, 3, 0, 64), return_lse=True, target=machine.target)
    assert out.shape == (2, 2, 3, 64) and (out == 0).all() and (lse == -torch.inf).all()
    assert tl_mma.attention(*inputs(machine, 0, 2, 3, 5, 64), target=machine.target).shape == (0, 2, 3, 64)


@pytest.mark.parametrize("queries", [20, 70])
def test_misaligned_broadcast_and_column_major_inputs(machine, queries):
    q = machine.normal(2, 1, queries, 65)[..., 1:]
    k = machine.normal(1, 1, 70, 64).expand(2, -1, -1, -1)
    check(machine, q, k, machine.normal(2, 1, 64, 70).mT, is_causal=True)


@pytest.mark.parametrize("chip", CHIPS.values(), ids=str)
def test_every_head_size_fits_and_the_workspace_is_bounded(chip):
    for size in range(8, 257, 8):
        for queries in 1, 1000:
            config = choose_attention_config(chip, 1, 1, 4, queries, 1 << 24, size, True)
            assert config.shared_bytes(-(-size // 64) * 64) <= chip.shared_bytes_per_block
            rows = (config.shares or 0) * 4 * queries
            assert rows <= 4 * config.resident_blocks(chip, -(-size // 64) * 64) * config.tile_rows
            assert queries > 1 or config.shares >= chip.num_sms // 2
