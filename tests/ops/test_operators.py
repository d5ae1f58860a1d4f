"""The ops among PyTorch's other machinery. Shapes are few, so that the tests share a handful of kernels."""

import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import tilelang.language as T
import torch
import torch.nn.functional as F

import tl_mma
from tests.support import assert_exact, product
from tl_mma.schedules import MatmulConfig

FACTOR = 1
SMALL = MatmulConfig((64, 32, 64), num_consumer=1, num_pipeline_stages=2)


@tl_mma.jit
def scaled_copy(X, factor=2):
    rows, columns = T.dynamic("rows"), T.const("columns")
    X: T.Tensor((rows, columns), T.bfloat16)
    Y = T.empty((rows, columns), T.bfloat16)
    with T.Kernel(rows, threads=32) as row:
        for column in T.Parallel(columns):
            Y[row, column] = X[row, column] * factor
    return Y


@tl_mma.jit
def add_into(X, Y):
    length = T.const("length")
    X: T.Tensor((length,), T.bfloat16)
    Y: T.Tensor((length,), T.bfloat16)
    with T.Kernel(1, threads=32):
        for index in T.Parallel(length):
            Y[index] += X[index]


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def test_a_warm_call_follows_its_own_tensors(machine):
    """One shape, then other data, another alignment, other strides, and one tensor given twice."""
    wide = machine.integers(65, 72)
    a, b = machine.integers(64, 64), machine.integers(64, 64)
    moved = wide.view(-1)[1 : 1 + 64 * 64].view(64, 64)
    for left, right in (a, a), (a, b), (b, a), (moved, b), (wide[:64, :64], b), (wide[1:, 8:], b), (a.T, b):
        assert_exact(tl_mma.matmul(left, right, config=SMALL, target=machine.target), product(left, right))


def test_a_warm_call_of_tensors_alone_notices_every_change(machine, monkeypatch):
    """With no keywords, a guard stands in for the key. Here the kernel brings the target."""
    kernel = tl_mma.jit(scaled_copy.function, target=machine.target)
    op = tl_mma.register_op("tests::guarded", kernel, autocast="X", gradient=lambda grad, needed, X: {"X": 2 * grad})
    x = machine.integers(4, 32)
    with torch.no_grad():
        op(x.requires_grad_())
    assert op(x).requires_grad
    x = machine.integers(6, 32)
    for each in x, -x, torch._neg_view(x):
        assert_exact(op(each), 2 * each)
    assert_exact(torch.vmap(op)(torch.stack([x, -x])), torch.stack([2 * x, -2 * x]))
    with tl_mma.ahead_of_time(machine.target) as kernels:
        op(x)
    assert kernels
    with torch.autocast(machine.device, torch.float16), pytest.raises((TypeError, RuntimeError), match="bfloat16"):
        op(x)
    planned = []
    monkeypatch.setattr(op.operator, "_plan", lambda *_: planned.append)
    for each in x, machine.integers(6 * 32 + 1)[1:].view(6, 32), x.T.contiguous().T, x.double():
        op(each)
    assert len(planned) == 3


def test_a_warm_call_sees_what_an_epilogue_now_captures(machine):
    a, b = machine.integers(16, 64), machine.integers(64, 32)

    class Settings:
        factor = 0

    def scaled(value):
        return value * factor

    for factor in 2, 3:
        Settings.factor = factor
        for epilogue in scaled, lambda value: value * Settings.factor:
            result = tl_mma.matmul(a, b, epilogue=epilogue, config=SMALL, target=machine.target)
            assert_exact(result, product(a, b) * factor)


def test_a_warm_call_sees_what_an_epilogue_now_imports(machine, monkeypatch):
    a, b = machine.integers(16, 64), machine.integers(64, 32)

    def scaled(value):
        from model_settings import factor

        return value * factor

    for factor in 2, 3:
        monkeypatch.setitem(sys.modules, "model_settings", SimpleNamespace(factor=factor))
        assert_exact(tl_mma.matmul(a, b, epilogue=scaled, config=SMALL, target=machine.target), product(a, b) * factor)


def test_a_lazily_negated_operand_keeps_its_sign(machine):
    a, b, settings = machine.integers(16, 64), machine.integers(64, 32), SimpleNamespace(factor=2)
    for epilogue in lambda value: value * 2, lambda value: value * settings.factor:
        result = tl_mma.matmul(torch._neg_view(a), b, epilogue=epilogue, config=SMALL, target=machine.target)
        assert_exact(result, product(a, b) * -2)


def test_out_is_marked_as_changed_for_autograd(machine):
    a, b, out = machine.integers(16, 64), machine.integers(64, 32), machine.integers(16, 32)
    loss = (out * machine.normal(16, 32).requires_grad_()).sum()
    tl_mma.matmul(a, b, out=out, config=SMALL, target=machine.target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("op", [tl_mma.matmul, tl_mma.gated_matmul])
def test_opcheck(machine, op):
    names = ("a", "b", "bias") if op is tl_mma.matmul else ("a", "w_gate", "w_up")
    shapes = (2, 8, 64), (64, 32), (32,) if op is tl_mma.matmul else (64, 32)
    tensors = {name: machine.integers(*shape).requires_grad_() for name, shape in zip(names, shapes, strict=True)}
    torch.library.opcheck(op.operator.op, op.operator.encoded(tensors | {"target": machine.target}))


def test_one_graph_serves_every_number_of_rows(machine):
    b, graphs = machine.integers(64, 32), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    function = torch.compile(
        lambda a: tl_mma.matmul(a, b, config=SMALL, target=machine.target),
        fullgraph=True,
        dynamic=True,
        backend=backend,
    )
    for rows in 5, 16, 70:
        a = machine.integers(rows, 64)
        assert_exact(function(a), product(a, b))
    assert len(graphs) == 1


def test_compiled_epilogues_and_out(machine, monkeypatch):
    a, b, residual = machine.integers(16, 64), machine.integers(64, 32), machine.integers(16, 32)

    def inline(a, out):
        options = {"epilogue_inputs": [residual], "out": out, "config": SMALL, "target": machine.target}
        tl_mma.matmul(a, b, epilogue=lambda value, other: T.max(value, other) * FACTOR, **options)

    def times(factor):
        return lambda value: value * factor

    first = compiled(inline)
    second = compiled(lambda a, epilogue: tl_mma.matmul(a, b, epilogue=epilogue, config=SMALL, target=machine.target))
    for factor in 2, 3:
        out = torch.empty_like(residual)
        monkeypatch.setitem(globals(), "FACTOR", factor)
        first(a, out)
        assert_exact(out, product(a, b).maximum(residual.cpu()) * factor)
        assert_exact(second(a, times(factor)), product(a, b) * factor)


def test_compiled_code_tells_tilelangs_functions_apart(machine):
    """These two are one wrapper's code around different functions."""
    a, b = machine.integers(16, 64) / 2, machine.integers(64, 32)
    function = compiled(lambda epilogue: tl_mma.matmul(a, b, epilogue=epilogue, config=SMALL, target=machine.target))
    for epilogue, expected in (T.floor, torch.floor), (T.ceil, torch.ceil):
        assert_exact(function(epilogue), expected(product(a, b)))


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_autocast(machine, wrap):
    a, b = machine.integers(16, 64, dtype="f32"), machine.integers(64, 32, dtype="f32")
    with torch.autocast(machine.device, torch.bfloat16):
        result = wrap(lambda a: tl_mma.matmul(a, b, config=SMALL, target=machine.target))(a)
    assert result.dtype == torch.bfloat16
    assert_exact(result, product(a, b))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
def test_jit_trace_records_the_op_even_after_a_warm_call(machine):
    a, b, other = machine.integers(16, 64), machine.integers(64, 32), machine.integers(16, 64)
    multiply = partial(tl_mma.matmul, b=b, config=SMALL, target=machine.target)
    multiply(a)
    assert_exact(torch.jit.trace(lambda a: multiply(a), a)(other), product(other, b))


def test_attention_is_an_op(machine):
    q, k, v = (machine.normal(1, 2, 16, 64) for _ in range(3))
    slopes = torch.tensor([0.5, 0.25], device=machine.device)
    options = {"is_causal": True, "return_lse": True, "target": machine.target}

    def sloped(score, batch, head, query, key):
        return score + slopes[head] * (key - query)

    op = tl_mma.attention.operator
    torch.library.opcheck(op.op, op.encoded({"q": q, "k": k, "v": v, "score_mod": sloped, **options}))
    function = compiled(lambda q: tl_mma.attention(q, k, v, score_mod=sloped, **options))
    for slopes in slopes, -slopes:  # noqa: B020 - the function must read the tensor that it captures now
        distances = (torch.arange(16) - torch.arange(16)[:, None]).to(machine.device)
        mask = (slopes[:, None, None] * distances).masked_fill(distances > 0, -torch.inf)
        expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask)
        torch.testing.assert_close(function(q)[0].float(), expected, rtol=0, atol=2e-2)


@pytest.mark.parametrize("name", ["scaled_matmul", "grouped_matmul", "int4_linear"])
def test_quantised_and_grouped_multiplies_are_ops(machine, name, monkeypatch):
    a, weight = machine.integers(16, 128), machine.integers(64, 128)
    one, ends = torch.ones((), device=machine.device), torch.tensor([5, 16], device=machine.device).int()
    fp8 = torch.float8_e4m3fn
    arguments = {
        "scaled_matmul": {"a": a.to(fp8), "b": weight.to(fp8).T, "scale_a": one, "scale_b": one.clone()},
        "grouped_matmul": {"a": a, "b": weight.repeat(2, 1, 1).mT, "offs": ends},
        "int4_linear": {"a": a, "packed": tl_mma.pack_int4((weight + 8).byte(), torch.ones_like(weight[:, :1]))},
    }[name] | {"target": machine.target}
    op = getattr(tl_mma, name)
    allclose = torch.allclose  # opcheck looks for changed inputs with it, and it has no fp8 arithmetic
    monkeypatch.setattr(torch, "allclose", lambda x, y, **options: allclose(x.double(), y.double(), **options))
    torch.library.opcheck(op.operator.op, op.operator.encoded(arguments))
    assert_exact(compiled(lambda: op(**arguments))(), product(a, weight.T))


def test_a_users_kernel_becomes_an_op(machine):
    def gradient(grad, needed, X, factor=2, target=None):
        return {"X": grad * factor}

    op = tl_mma.register_op("tests::scaled_copy", scaled_copy, gradient=gradient)
    function = compiled(lambda x: op(x, 3, target=machine.target) + 1, dynamic=True)
    for shape in (4, 32), (6, 32), (6, 64):
        x = machine.integers(*shape).requires_grad_()
        assert_exact(function(x), x * 3 + 1)
    assert_exact(torch.autograd.grad(function(x).sum(), x)[0], torch.full(shape, 3))
    assert_exact(op(x.detach(), factor=3, target=machine.target), x * 3)
    torch.library.opcheck(op.operator.op, op.operator.encoded({"X": x, "factor": 3, "target": machine.target}))


def test_a_users_kernel_may_write_in_place(machine):
    op = tl_mma.register_op("tests::add_into", add_into, mutates="Y")
    x, y = machine.integers(32), machine.integers(32)
    expected = y + 2 * x
    op(x, y, target=machine.target)
    compiled(lambda x, y: op(x, y, target=machine.target))(x, y)
    assert_exact(y, expected)
    torch.library.opcheck(op.operator.op, op.operator.encoded({"X": x, "Y": y, "target": machine.target}))


def test_a_write_in_place_cannot_spoil_a_gradient(machine):
    op = tl_mma.register_op("tests::add_into", add_into, mutates="Y")
    x, y, weight = machine.integers(32), machine.integers(32), machine.integers(32).requires_grad_()
    loss = (y * weight).sum()
    op(x, y, target=machine.target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(ValueError, match="no backward pass"):
        op(weight, y, target=machine.target)


def test_swapped_linears_keep_their_state_and_train(machine):
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 32, bias=False))
    model.to(machine.device, torch.bfloat16)
    for parameter in model.parameters():
        parameter.data = machine.integers(*parameter.shape, limit=1)
    x, weights = machine.integers(2, 8, 64, limit=1), machine.integers(2, 8, 32, limit=1)

    def results(model):
        y = model(x)
        return y, *torch.autograd.grad(y, list(model.parameters()), weights)

    before, expected = model.state_dict(keep_vars=True), results(model)
    assert tl_mma.nn.swap_linears(model, target=machine.target) is model
    assert [type(layer) for layer in model[::2]] == [tl_mma.nn.Linear] * 2
    assert {name: id(each) for name, each in model.state_dict(keep_vars=True).items()} == {
        name: id(each) for name, each in before.items()
    }
    for each in model, compiled(model):
        for actual, wanted in zip(results(each), expected, strict=True):
            assert_exact(actual, wanted)


def test_meta_tensors_give_shapes():
    a, b = torch.empty(3, 5, 7, device="meta"), torch.empty(7, 9, device="meta")
    assert tl_mma.matmul(a, b, out_dtype="bf16").shape == (3, 5, 9)


def test_memory_stays_bounded_over_many_shapes(monkeypatch):
    monkeypatch.setattr(tl_mma.Kernel, "simulate", lambda *_: None)
    monkeypatch.setattr("tl_mma.ops.operator._MAX_PLANS", 8)
    b, watched = torch.zeros(64, 32, dtype=torch.bfloat16), []
    for rows in range(1, 40):
        a = b.new_zeros(rows, 64)
        watched += [weakref.ref(a), weakref.ref(tl_mma.matmul(a, b, config=SMALL, target="sm_90a"))]
    del a
    assert not any(each() is not None for each in watched)
    assert len(tl_mma.matmul.operator.plans) <= 8


def test_threads_share_a_cold_plan(machine):
    pairs = [(machine.integers(9, 64), machine.integers(64, 32)) for _ in range(4)]
    together = threading.Barrier(len(pairs))

    def multiply(pair):
        together.wait()
        return tl_mma.matmul(*pair, config=SMALL, target=machine.target)

    with ThreadPoolExecutor(len(pairs)) as pool:
        for result, pair in zip(pool.map(multiply, pairs), pairs, strict=True):
            assert_exact(result, product(*pair))


@pytest.mark.gpu
def test_a_side_stream_waits_for_its_slow_producer(machine):
    a, b, fresh = machine.integers(256, 256), machine.integers(256, 256), machine.integers(256, 256)
    tl_mma.matmul(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        result = tl_mma.matmul(a.copy_(fresh), b).cpu()
    assert_exact(result, product(fresh, b))


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [256, 250])
def test_a_graph_replays_on_new_inputs(machine, columns):
    """The first call is the captured one. Rows of 250 go through a workspace."""
    a, b, graph = machine.integers(200, columns), machine.integers(columns, 256), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tl_mma.matmul(a, b)
    for _ in range(2):
        a.copy_(machine.integers(200, columns))
        graph.replay()
        assert_exact(result, product(a, b))
