"""Modifiers of the score. The reference runs the very same Python function, on float64 tensors."""

import math

import pytest
import tilelang.language as T
import torch
import torch.nn.functional as F

import tl_mma
from tests.attention.reference import check, inputs
from tests.support import on
from tl_mma.kernels.attention.score_mod import ScoreMod


def soft_cap(limit):
    return lambda score, batch, head, query, key: limit * torch.tanh(score / limit)


def test_alibi(machine):
    slopes = torch.tensor([0.5, 0.01], device=machine.device)

    def modifier(score, batch, head, query, key):
        return score - slopes[head] * (query - key).abs()

    check(machine, *inputs(machine, 1, 2, 150, 270, 64, kv_heads=1, gain=40), score_mod=modifier, is_causal=True)


@pytest.mark.parametrize("window", [None, (500, None)])
def test_steep_alibi_whose_far_tiles_vanish(machine, window):
    slopes = torch.tensor([2.0, -0.01], device=machine.device)

    def modifier(score, batch, head, query, key):
        return score - slopes[head] * (query - key).abs()

    q, k, v = inputs(machine, 1, 2, 400, 700, 64, kv_heads=1)
    check(machine, q, k, v, score_mod=modifier, window=window, bottom_right=window is not None)


@pytest.mark.parametrize("is_ramp", [True, False])
def test_a_nan_in_a_vanishing_tile_reaches_its_rows(machine, is_ramp):
    slopes = torch.tensor([2.0, 2.0, 2.0, torch.nan], device=machine.device)

    def modifier(score, batch, head, query, key):
        return score - slopes[head] * ((query - key).abs() if is_ramp else (query - key) ** 2)

    q, k, v = inputs(machine, 1, 4, 130, 500, 64)
    q[0, 0, :32] = k[0, 1, 384] = k[0, 2, 499] = torch.nan
    expected = torch.ones(1, 4, 130, dtype=torch.bool, device=machine.device)
    expected[0, 0, 32:] = False
    out, lse = tl_mma.attention(q, k, v, score_mod=modifier, return_lse=True, target=machine.target)
    assert torch.equal(lse.isnan(), expected) and torch.equal(out.isnan(), expected[..., None].expand_as(out))


@on("sm_90a", "gfx942")
def test_clamping_keeps_a_nan(machine):
    q, k, v = inputs(machine, 1, 2, 3, 20, 64)
    k[0, 1, 7] = torch.nan
    out = tl_mma.attention(q, k, v, score_mod=lambda s, *_: s.clamp(-1, 1).to(s.relu().dtype), target=machine.target)
    expected = (q.double() @ k.double().mT / 8).clamp(-1, 1).softmax(-1) @ v.double()
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=0.02, equal_nan=True)


def test_indices_tables_and_hidden_rows_when_decoding(machine):
    bias = machine.normal(2, 4, 7, dtype="f16").transpose(0, 1)
    documents = torch.arange(100, device=machine.device) // 30

    def modifier(score, batch, head, query, key):
        score = score + bias[head, batch, (key - query) % 7 - 3] + (key - query) * 2.0 ** (-head - 1) + (key - 50) // 40
        score = torch.where((documents[query] == documents[key]) | (key < 2), score, -1e9)
        return torch.where(
            ~((head == 3) & (batch > 0)), torch.sigmoid(score) ** 2 + score + soft_cap(2)(score, 0, 0, 0, 0), -math.inf
        )

    lengths = torch.tensor([100, 70], device=machine.device)
    check(machine, *inputs(machine, 2, 4, 3, 100, 64, kv_heads=2, dtype="f16"), score_mod=modifier, kv_lengths=lengths)


def test_operations_mean_what_they_do_in_torch(machine):
    one = torch.ones((), device=machine.device)
    cases = [
        lambda score, query, key: score.where(key <= query, -5.0),
        lambda score, query, key: one.where(key <= query, score),
        lambda score, query, key: score - (query - key) ** 2.0 / 1000,
        lambda score, query, key: (query - key + 0.5) ** -1 + (query - key) ** 0,
        lambda score, query, key: score * (-1) ** key,
        lambda score, query, key: score + ((query > key) + (key > 5)) + ((query ^ key) & 3),
        lambda score, query, key: (key - query) // 41.0 + (query - key) % -3.0,
        lambda score, query, key: score.clamp(-0.5, 1) + torch.clamp(key - query, min=-3, max=one * 2) / 2,
        lambda score, query, key: score.clamp(max=0) + (key - query).clamp_min(-2).clamp_max(1).to(score.dtype),
        lambda score, query, key: ((key - query) / 8).to(torch.int32) + (key + 1000).to(torch.bfloat16).float() - 1000,
        lambda score, query, key: (key / 16).long() + (key % 3).to(torch.bool) + (key * 0.25).type_as(query - key),
        lambda score, query, key: score.masked_fill(torch.logical_and(key % 4, (query > 9).logical_not()), -9.0),
        lambda score, query, key: torch.where(key <= query, score, torch.tensor(-3.0, device=score.device)),
        lambda score, query, key: torch.max(score, -score / 4).min(one) + F.relu(score).square() * (key + 1).rsqrt(),
    ]

    def modifier(score, batch, head, query, key):
        return sum(torch.where(head == number, case(score, query, key), 0.0) for number, case in enumerate(cases))

    check(machine, *inputs(machine, 1, len(cases), 50, 50, 64, dtype="f16"), score_mod=modifier)


def test_a_mask_that_adds_the_lowest_float(machine):
    def modifier(score, batch, head, query, key):
        return score + (key > query) * torch.finfo(torch.float32).min

    check(machine, *inputs(machine, 1, 1, 20, 70, 64), score_mod=modifier)


def test_tilelang_functions_give_the_same_result(machine):
    def modifier(score, batch, head, query, key):
        tanh, limit = (torch.tanh, 3) if isinstance(score, torch.Tensor) else (T.tanh, T.float32(3))
        return 3 * tanh(score / limit) + (key - query) * 0.125

    check(machine, *inputs(machine, 1, 1, 3, 70, 64, gain=4), score_mod=modifier)


def test_a_scale_that_is_not_positive(machine):
    for scale in -3.0, 0.0, 1e-50:
        check(machine, *inputs(machine, 1, 1, 20, 70, 64), scale=scale, is_causal=True)


def test_a_kernel_is_compiled_for_what_the_function_does():
    assert ScoreMod.record(soft_cap(30)) == ScoreMod.record(soft_cap(30)) != ScoreMod.record(soft_cap(50))
    records = [ScoreMod.record(lambda s, b, h, q, k, n=n: s * torch.ones(n)[h])[0] for n in (2, 5)]
    assert records[0] == records[1]


@pytest.mark.parametrize(
    ("modifier", "message"),
    [
        (lambda s, b, h, q, k: s if q == k else 0, "torch.where"),
        (lambda s, b, h, q, k: math.tanh(s), "torch's functions for math's"),
        (lambda s, b, h, q, k: torch.erf(s), "uses `erf`"),
        (lambda s, b, h, q, k: s + torch.ones(2, 2)[h], "pick one element"),
        (lambda s, b, h, q, k: torch.where(q > k), "both values"),
        (lambda s, b, h, q, k: torch.clamp(input=s, min=0), "by position"),
        (lambda s, b, h, q, k: s.to(torch.uint8), "casts to torch.uint8"),
        (lambda s, b, h, q, k: s.to("float16"), "casts to 'float16'"),
        (lambda s, b, h, q, k: None, "gives or uses None"),
        (lambda s, b, h, q, k: T.tanh(s) + torch.ones(2)[h], "torch's alone"),
        (lambda s, b, h, q, k: s + torch.ones(2, requires_grad=True)[h], "requires a gradient"),
    ],
)
def test_refusals(modifier, message):
    q = torch.zeros(1, 2, 4, 64, dtype=torch.bfloat16)
    with pytest.raises((TypeError, ValueError), match=message):
        tl_mma.attention(q, q, q, score_mod=modifier, target="sm_90a")
