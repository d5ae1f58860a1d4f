"""The ops under autograd, vmap and torch.func."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import tl_mma
from tests.ops.test_operators import SMALL
from tests.support import assert_exact, product


def gradients(function, tensors, weights):
    leaves = [each.detach().requires_grad_() for each in tensors]
    result = function(*leaves)
    return torch.autograd.grad(result, leaves, weights.to(result))


@pytest.mark.parametrize(
    ("left", "right"), [((2, 8, 64), (64, 32)), ((64,), (64, 32)), ((16, 64), (64,)), ((2, 1, 8, 64), (2, 64, 32))]
)
def test_gradients_of_vectors_and_batches(machine, left, right):
    a, b = machine.integers(*left, limit=1), machine.integers(*right, limit=1)
    shape = product(a, b).shape
    tensors, weights = [a, b, machine.integers(shape[-1])], machine.integers(*shape, limit=1)
    ours = gradients(lambda a, b, bias: tl_mma.matmul(a, b, bias=bias, target=machine.target), tensors, weights)
    expected = gradients(lambda a, b, bias: a @ b + bias, [each.cpu().double() for each in tensors], weights)
    for actual, wanted in zip(ours, expected, strict=True):
        assert_exact(actual, wanted)


ACTIVATIONS = {"relu": F.relu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "silu": F.silu}


@pytest.mark.parametrize(("activation", "is_gated"), [*((name, False) for name in ACTIVATIONS), ("silu", True)])
def test_gradients_through_activations(machine, activation, is_gated):
    def ours(a, b, c):
        if is_gated:
            return tl_mma.gated_matmul(a, b, c, target=machine.target)
        return tl_mma.matmul(a, b, bias=c, activation=activation, target=machine.target)

    def pytorchs(a, b, c):
        return F.silu(a @ b) * (a @ c) if is_gated else ACTIVATIONS[activation](a @ b + c)

    tensors = [machine.normal(16, 64), machine.normal(64, 32) / 8, machine.normal(*[64] * is_gated, 32) / 8]
    weights = machine.normal(16, 32)
    exact = gradients(pytorchs, [each.double() for each in tensors], weights)
    found = zip(gradients(ours, tensors, weights), gradients(pytorchs, tensors, weights), exact, strict=True)
    for actual, peer, wanted in found:
        assert (actual - wanted).norm() <= 2 * (peer - wanted).norm()


def test_what_has_no_gradient_says_so(machine):
    a, b = machine.integers(16, 64).requires_grad_(), machine.integers(64, 32)
    options = {"config": SMALL, "target": machine.target}
    with pytest.raises(ValueError, match="cannot differentiate an epilogue"):
        tl_mma.matmul(a, b, epilogue=lambda value: value * 2, **options)
    with pytest.raises(ValueError, match="drop out="):
        tl_mma.matmul(a, b, out=machine.integers(16, 32), **options)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="no forward-mode"):
        tl_mma.matmul(a.detach(), forward_ad.make_dual(b, b), **options)


@pytest.mark.parametrize("in_dims", [(1, None), (None, 0), (1, 0)], ids=str)
def test_vmap(machine, in_dims):
    a, b = machine.integers(16, 2, 64), machine.integers(2, 64, 32)
    a, b = a[:, 0] if in_dims[0] is None else a, b[0] if in_dims[1] is None else b
    ours = torch.vmap(lambda a, b: tl_mma.matmul(a, b, config=SMALL, target=machine.target), in_dims)(a, b)
    assert_exact(ours, torch.vmap(product, in_dims)(a, b))


def test_torch_func(machine):
    """Gradients for each sample, and the refusal of forward mode."""
    a, b = machine.integers(2, 16, 64, limit=1), machine.integers(64, 32, limit=1)

    def per_sample(multiply, a, b):
        return torch.vmap(torch.func.grad(lambda b, a: multiply(a, b).relu().sum()), (None, 0))(b, a)

    ours = partial(tl_mma.matmul, target=machine.target)
    assert_exact(per_sample(ours, a, b), per_sample(torch.matmul, a.double(), b.double()))
    summed = torch.func.grad(lambda b: torch.vmap(ours, (0, None))(a, b).sum())(b)
    assert_exact(summed, a.double().sum((0, 1))[:, None].expand(64, 32))
    with pytest.raises(ValueError, match="no forward-mode"):
        torch.func.jvp(partial(ours, a), (b,), (b,))
    with pytest.raises(ValueError, match="cannot differentiate an epilogue"):
        torch.func.grad(lambda b: ours(a, b, epilogue=lambda x: 2 * x).sum())(b)


@pytest.mark.parametrize("where", ["under vmap", "under grad", "under jvp", "epilogue input", "captured", "compiled"])
def test_no_tangent_is_dropped(machine, where):
    a, b = machine.integers(16, 64), machine.integers(64, 64)
    ours = partial(tl_mma.matmul, b=b, target=machine.target)
    heads = a[None, None]
    function = {
        "under vmap": torch.vmap(ours),
        "under grad": lambda x: torch.func.grad(lambda y: (ours(x + 0) * y).sum())(a),
        "under jvp": lambda x: torch.func.jvp(lambda y: ours(x + 0) * y, (a,), (a,))[1],
        "epilogue input": lambda x: ours(a, epilogue=lambda y, z: y + z, epilogue_inputs=[x]),
        "captured": lambda x: tl_mma.attention(
            heads, heads, heads, score_mod=lambda score, _, h, q, k: score + x[q, k], target=machine.target
        ),
    }.get(where, ours)

    def tangent():
        return torch.func.jvp(function, (a,), (a,))[1]

    with pytest.raises(ValueError, match="no forward-mode"):
        (torch.compile(tangent, backend="aot_eager") if where == "compiled" else tangent)()


def test_compiled_code_refuses_a_dual_tensor(machine):
    a = machine.integers(64, 64)
    square = torch.compile(lambda x: tl_mma.matmul(x, x, target=machine.target), backend="aot_eager")
    with forward_ad.dual_level(), pytest.raises(ValueError, match="no forward-mode"):
        square(forward_ad.make_dual(a, a))


def test_a_tangent_may_pass_beside_an_op(machine):
    a, b = machine.integers(16, 64), machine.integers(64, 32)
    scale, options = torch.ones(32, device=machine.device), {"config": SMALL, "target": machine.target}
    _, tangent = torch.func.jvp(lambda x: x * tl_mma.matmul(a, b, **options), (scale,), (scale,))
    assert_exact(tangent, product(a, b).bfloat16())
