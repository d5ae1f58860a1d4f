"""The kernel that runs on every target, and KV caches."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import tl_mma
from examples import first_attention
from tests.attention.reference import check, inputs
from tests.support import assert_assembles, on
from tl_mma.kernels.attention.portable import portable_attention
from tl_mma.kernels.attention.scores import Variant
from tl_mma.schedules import CHIPS
from tl_mma.schedules.attention_config import AttentionConfig, choose_attention_config


def stale(cache, lengths):
    """The cache with NaN past each sequence's length."""
    beyond = torch.arange(cache.shape[2], device=cache.device) >= lengths.view(-1, 1, 1)
    return cache.masked_fill(beyond[..., None], torch.nan)


def paged(machine, k, v, lengths, page_keys):
    """Shuffled pages, stored as (pages, keys, heads, dim). The table holds rubbish where a sequence has ended."""
    batches, heads, keys, _ = k.shape
    order = torch.randperm(batches * keys // page_keys, generator=machine.generator).to(k.device)
    k, v = (
        stale(each, lengths).transpose(1, 2).reshape(len(order), page_keys, heads, -1)[order].transpose(1, 2)
        for each in (k, v)
    )
    unused = torch.arange(0, keys, page_keys, device=k.device) >= lengths[:, None]
    return {"k": k, "v": v, "page_table": order.argsort().view(batches, -1).masked_fill(unused, -12345)}


def test_decoding_ignores_what_lies_past_each_length(machine):
    q, k, v = inputs(machine, 3, 8, 1, 400, 128, kv_heads=2, gain=40)
    lengths = torch.tensor([400, 0, 65], dtype=torch.int32, device=machine.device)
    given = {"k": stale(k, lengths), "v": stale(v, lengths)}
    check(machine, q, k, v, kv_lengths=lengths, given=given, config=AttentionConfig(splits=3))


@pytest.mark.parametrize("shares", [1, 7, 200])
def test_shares_of_many_uneven_sequences(machine, shares):
    q, k, v = inputs(machine, 35, 4, 1, 400, 128, kv_heads=1, gain=4)
    lengths = torch.randint(0, 70, (35,), generator=machine.generator, dtype=torch.int32).to(machine.device)
    lengths[[0, 20, 34]] = 400
    out = check(machine, q, k, v, kv_lengths=lengths, config=AttentionConfig(shares=shares))
    if shares == 7:  # a block's next sequence owes nothing to its last, and every sum has a fixed order
        v[::2] = torch.nan
        options = {"config": AttentionConfig(shares=shares), "return_lse": True, "target": machine.target}
        assert torch.equal(tl_mma.attention(q, k, v, kv_lengths=lengths, **options)[0][1::2], out[1::2])


def test_each_tile_of_rows_shares_out_the_keys_in_its_own_window(machine):
    lengths = torch.tensor([500, 90], device=machine.device)
    q, k, v = inputs(machine, 2, 1, 150, 500, 64, gain=4)
    check(machine, q, k, v, kv_lengths=lengths, window=(200, 0), config=AttentionConfig(shares=3))


def test_few_queries_against_a_long_cache_are_split(machine):
    check(machine, *inputs(machine, 1, 3, 2, 1300, 40, kv_heads=1, dtype="f16", gain=4))


@on("sm_90a", "sm_100a")
def test_a_paged_cache_is_causal_from_the_bottom_right(machine):
    q, k, v = inputs(machine, 3, 6, 5, 288, 64, kv_heads=2, gain=40)
    lengths = torch.tensor([288, 3, 100], device=machine.device)
    check(machine, q, k, v, kv_lengths=lengths, is_causal=True, given=paged(machine, k, v, lengths, 24))


@pytest.mark.gpu
@pytest.mark.parametrize(("page_keys", "queries", "size"), [(16, 1, 128), (1, 4, 256), (256, 300, 128)])
def test_long_paged_caches(machine, page_keys, queries, size):
    q, k, v = inputs(machine, 5, 32, queries, 8192, size, kv_heads=8, gain=3)
    lengths = torch.tensor([8192, 1, 0, 4097, 777], device=machine.device)
    check(machine, q, k, v, kv_lengths=lengths, is_causal=True, given=paged(machine, k, v, lengths, page_keys))


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 128])
def test_a_cache_of_more_than_two_billion_elements(machine, queries):
    cache = torch.zeros(9, 8, 1 << 18, 128, dtype=torch.bfloat16, device="cuda")[:, :, -512:]
    q, k, _ = inputs(machine, 9, 8, queries, 512, 128)
    check(machine, q, cache.copy_(k), cache)


@pytest.mark.gpu
def test_memory_grows_linearly(machine):
    def extra_bytes(length):
        q, k, v = inputs(machine, 1, 2, length, length, 128)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        tl_mma.attention(q, k, v, is_causal=True)
        return (torch.cuda.max_memory_allocated() - before) / q.nbytes

    assert extra_bytes(1 << 13) == extra_bytes(1 << 16) == 1


@pytest.mark.parametrize(
    ("machine", "shares"),
    [(target, None) for target in CHIPS if target != "sm_90a"] + [("sm_80", 2), ("gfx942", 2)],
    indirect=["machine"],
)
def test_every_target(machine, shares):
    q, k, v = inputs(machine, 2, 2, 40, 160, 128, kv_heads=1, gain=40)
    lengths = torch.tensor([160, 33], device=machine.device)
    config = replace(choose_attention_config(CHIPS[machine.target], 2, 1, 2, 40, 160, 128, True), shares=shares)
    given = paged(machine, k, v, lengths, 16)
    check(machine, q, k, v, kv_lengths=lengths, window=(70, 0), given=given, config=config)


@pytest.mark.parametrize(
    ("target", "queries", "instruction"),
    [("sm_100a", 1, r"UTCHMMA\.WS"), ("sm_100a", 512, r"UTCHMMA tmem\[\w+\], gdesc"), ("gfx942", 512, "v_mfma")],
)
def test_the_real_assembler_accepts_it(target, queries, instruction):
    config = choose_attention_config(CHIPS[target], 1, 8, 4, queries, 4096, 128, True)
    variant = Variant("bfloat16", limits_future=True, has_lengths=True, page_keys=16)
    kernel = portable_attention(variant, config, (128, 128), 4, False, target=target)
    assert_assembles(kernel, instruction)
    names = [buffer.name for buffer in kernel.prim_func.buffer_map.values()]
    assert len(set(names)) == len(names), "a launch would mix up tensors of one name"


@on(*CHIPS)
def test_the_tutorials_kernel(machine):
    q, k, v = (each[0] for each in inputs(machine, 1, 1, 150, 150, 64, dtype="f16", gain=40))
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    theirs = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]
    assert (first_attention.attention(q, k, v, target=machine.target) - exact).norm() <= 2 * (theirs - exact).norm()


def test_scores_are_right_up_to_their_limit_and_never_silently_wrong_past_it(machine):
    q, k, v = inputs(machine, 1, 3, 2, 1300, 40, kv_heads=1, dtype="f16", gain=3000)
    # So far apart, the highest score takes all the weight.
    winners = (q.double() @ (k * 2000).double().mT).argmax(-1)
    out = tl_mma.attention(q, k * 2000, v, target=machine.target)
    torch.testing.assert_close(out, v[0, 0][winners], rtol=2 * torch.finfo(v.dtype).eps, atol=1e-6)
    assert not tl_mma.attention(q * 4, k * 10000, v, target=machine.target).isfinite().any()
