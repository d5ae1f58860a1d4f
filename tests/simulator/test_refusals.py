"""Bad arguments, bad launches, unknown instructions and too much work."""

import ast
import tracemalloc
from pathlib import Path

import pytest
import tilelang.language as T
import torch

import tl_mma
from tests.simulator import stock
from tests.simulator.planted import AS_WRITTEN, asm
from tl_mma import simulator
from tl_mma.simulator import KernelFault, run

ROWS, PITCH = T.dynamic("rows"), T.dynamic("pitch")


@T.prim_func
def scale(X: T.StridedTensor((ROWS, 64), (PITCH, 1), "float16"), factor: T.int32, Out: T.Tensor((ROWS, 64), "float16")):
    with T.Kernel(ROWS, threads=64) as row:
        x = T.alloc_shared((64,), "float16")
        t = T.get_thread_binding()
        x[t] = X[row, t]
        T.sync_threads()
        Out[row, t] = x[63 - t] * factor


def half(*shape):
    return torch.ones(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([half(2, 64), 1], TypeError, r"takes 3 arguments \(X, factor, Out\), but got 2"),
        ([half(2, 64).float(), 1, half(2, 64)], TypeError, "`X` is torch.float32, but the kernel declares it float16"),
        ([half(2, 64), 1.5, half(2, 64)], TypeError, "`factor` must be a number of type int32, not 1.5"),
        ([half(2, 64), 2**31, half(2, 64)], ValueError, "does not fit"),
        ([[1.0], 1, half(2, 64)], TypeError, "`X` is a list"),
        ([half(2, 64).to("meta"), 1, half(2, 64)], TypeError, "`X` is on meta"),
        ([half(128), 1, half(2, 64)], ValueError, r"`X` has shape \(128,\)"),
        ([half(2, 32), 1, half(2, 64)], ValueError, "size 1 of `X` is 32, but the kernel declares 64"),
        ([half(2, 64), 1, half(3, 64)], ValueError, "size 0 of `Out` is 3, but the kernel declares rows = 2"),
        ([half(64, 2).T, 1, half(2, 64)], ValueError, "stride 1 of `X` is 2, but the kernel declares 1"),
    ],
)
def test_arguments_are_checked_against_the_signature(arguments, error, message):
    with pytest.raises(error, match=message):
        run(scale, arguments, "sm_80")


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_strides_are_bound_at_run_time(rows):
    x, out = torch.arange(rows * 100).reshape(rows, 100).half()[:, 3:67], half(rows, 64)
    run(scale, [x, -2, out], "sm_80")
    assert torch.equal(out, -2 * x.flip(1))


def test_an_unknown_target_is_refused():
    with pytest.raises(ValueError, match="no target 'sm_70'; choose one of sm_80"):
        run(scale, [half(1, 64), 1, half(1, 64)], "sm_70")


def test_a_tensor_map_that_the_driver_would_refuse():
    kernel, out = stock.gemm(128, 128, T.dynamic("k")), torch.zeros(128, 128)
    with pytest.raises(KernelFault, match=r"bad launch.*`A`: strides \(500,\) must be multiples of 16"):
        run(kernel, [half(128, 250), half(250, 128), out], "sm_90a")
    with pytest.raises(KernelFault, match=r"bad launch.*`A`: its address must be a multiple of 16"):
        run(kernel, [half(128 * 64 + 1)[1:].view(128, 64), half(64, 128), out], "sm_90a")


def test_more_shared_memory_than_the_chip_has():
    with pytest.raises(KernelFault, match="needs 131072 bytes of shared memory, and sm_89 has 101376"):
        run(stock.gemm(128, 128, 512, stages=4), [half(128, 512), half(512, 128), torch.zeros(128, 128)], "sm_89")


WGMMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16"


@pytest.mark.parametrize(
    ("text", "target", "kind", "message"),
    [
        ("movmatrix.sync.aligned.m8n8.trans.b16 {%0}, %3;", "sm_90a", "not modelled", "movmatrix"),
        ("wgmma.fence.aligned;", "sm_90a", "not modelled", "wgmma.fence.aligned, or one of its qualifiers"),
        ("bar.sync 0; bar.sync 1;", "sm_90a", "not modelled", "exactly one instruction"),
        (WGMMA + " {%0}, %1, %2, %3, 1, 1, 0, 0;", "sm_90a", "illegal instruction", r"kinds \(\{\+f\} l p r"),
        (WGMMA + " {%0}, %1, %1, %2, 1, 1, 0;", "sm_90a", "illegal instruction", "2 scales and 2 transpose flags"),
        (WGMMA.replace("n8", "n16") + " {%0}, %1, %1, %2, 1, 1, 0, 0;", "sm_90a", "illegal instruction", "8 32-bit"),
        (WGMMA.replace("k16", "k8") + " {%0}, %1, %1, %2, 1, 1, 0, 0;", "sm_90a", "illegal instruction", "m64n8k8"),
        ("wgmma.fence.sync.aligned;", "sm_100a", "illegal instruction", "sm_100a has no wgmma"),
        ("@%2 wgmma.fence.sync.aligned;", "sm_90a", "illegal instruction", "needs 128 threads together"),
        ("{ " + WGMMA + " {%0[:2]}, %1, %1, %2, 1, 1, 0, 0; }", "sm_90a", "illegal instruction", "4 32-bit.*not 2"),
        ("{ .reg .b32 x; add.u32 x, x, 1; }", "sm_90a", "not modelled", "the operand `x`"),
        ("{ .reg .b32 x; add.u32 x, %1, 1; }", "sm_90a", "illegal instruction", r"kinds \(r l r\)"),
        ("{ bra.uni nowhere; }", "sm_90a", "illegal instruction", "no label nowhere"),
        (
            "{ .reg .b32 x; t: .branchtargets a; mov.b32 x, 1; brx.idx.uni x, t; a: }",
            "sm_90a",
            "illegal instruction",
            "0 to 0",
        ),
        ("{ again: bra.uni again; }", "sm_90a", "not modelled", "more than 10000 instructions"),
    ],
)
def test_instruction_text_is_decoded_strictly(text, target, kind, message):
    @T.prim_func
    def main(Out: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=128):
            sums = T.alloc_local((4,), "float32")
            asm(text, "+f*4,l,p,r", T.access_ptr(sums[0], "rw"), T.uint64(0), T.get_thread_binding() < 64, 0)
            Out[0] = 0

    with pytest.raises(KernelFault, match=message) as caught:
        run(main, [torch.zeros(4)], target)
    assert caught.value.kind == kind
    assert "test_refusals.py" in caught.value.where


def test_an_unknown_function_is_refused_by_name_even_if_it_never_runs():
    @T.prim_func
    def main(Out: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=1):
            if Out[0] > 0:
                Out[0] = T.call_extern("float32", "my_function", Out[0])

    with pytest.raises(KernelFault, match="not modelled: the operation `my_function`"):
        run(main, [torch.zeros(1)], "sm_80")


@pytest.mark.parametrize(
    ("offset", "message"), [(8, "out of bounds: bytes 64 to 79 of global buffer `X`"), (2, "misaligned.*only to 8")]
)
def test_a_bad_global_address(offset, message):
    @T.prim_func
    def main(X: T.Tensor((16,), "int32"), start: T.int32):
        with T.Kernel(1, threads=3):
            place = T.access_ptr(X[start + T.get_thread_binding() * 4], "w")
            asm("st.global.v4.b32 [%0], {%1, %1, %1, %1};", "l,r", place, 7)

    with pytest.raises(KernelFault, match=message):
        run(main, [torch.zeros(16).int(), offset], "sm_80", pass_configs={"tl.disable_safe_memory_legalize": True})


def test_too_much_work_is_refused_before_anything_runs():
    size = 16384
    a, c = torch.empty(size, size, dtype=torch.float16), torch.empty(size, size)  # untouched, so never resident
    c[0, 0] = 5
    with pytest.raises(KernelFault, match=r"too much work.*limit is 20,000,000"):
        run(stock.gemm(size, size, size), [a, a, c], "sm_90a")
    assert c[0, 0] == 5


def test_too_much_work_in_a_persistent_kernel_is_refused_before_anything_runs():
    a, c = torch.empty(2, 16384, 16384, dtype=torch.float16)
    c[0, 0] = 5
    with pytest.raises(KernelFault, match="too much work"):
        tl_mma.matmul(a, a, out=c, target="sm_90a")
    assert c[0, 0] == 5


def test_memory_does_not_grow_with_the_grid():
    def peak_bytes(rows):
        tensors = [half(rows, 64), 1, half(rows, 64)]
        tracemalloc.start()
        run(scale, tensors, "sm_80", pass_configs=AS_WRITTEN)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    peak_bytes(1)
    assert peak_bytes(400) < 1.5 * peak_bytes(4)


def test_the_simulator_shares_no_code_with_what_it_checks():
    root = Path(simulator.__file__).parent
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= len(path.relative_to(root).parts), path
                assert node.level or not node.module.startswith("tl_mma"), path
            elif isinstance(node, ast.Import):
                assert not any(alias.name.startswith("tl_mma") for alias in node.names), path
