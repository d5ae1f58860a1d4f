"""Living inside TileLang: its own kernels are untouched, and its cache never hides a change of ours."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import tl_mma
from tl_mma.ops.planning import Call
from tl_mma.schedules import MatmulConfig

PROGRAM = """
import sys
import tilelang
import tilelang.language as T

multiply = T.gemm
if sys.argv[1] != "stock":
    import tl_mma
    multiply = tl_mma.mma if sys.argv[1] == "ours" else T.gemm

@T.prim_func
def kernel(A: T.Tensor((64, 128), T.float16), C: T.Tensor((64, 64), T.float32)):
    with T.Kernel(1, threads=128):
        a, c = T.alloc_shared((64, 32), T.float16), T.alloc_fragment((64, 64), T.float32)
        T.clear(c)
        for k in T.Pipelined(4, num_stages=2):
            T.copy(A[0, k * 32], a)
            multiply(a, a, c, transpose_B=True)
        T.copy(c, C)

target = tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
with target:
    if sys.argv[1] == "ours":
        source = tilelang.compile(kernel, target=target).get_kernel_source()
    else:
        source = tilelang.lower(kernel, target=target).kernel_source
open("kernel.cu", "w").write(source)
"""


def source_of(folder, mode, package_parent):
    (folder / "program.py").write_text(PROGRAM)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(package_parent), *sys.path]),
        "TILELANG_CACHE_DIR": str(folder / "cache"),
    }
    subprocess.run([sys.executable, "program.py", mode], cwd=folder, env=environment, check=True)
    return (folder / "kernel.cu").read_text()


def test_importing_tl_mma_changes_nothing_about_a_stock_gemm(tmp_path):
    root = Path(tl_mma.__file__).parents[1]
    assert source_of(tmp_path, "imported", root) == source_of(tmp_path, "stock", root)


def test_a_change_to_the_lowering_is_never_served_from_the_cache(tmp_path):
    copy = tmp_path / "site" / "tl_mma"
    shutil.copytree(Path(tl_mma.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    before = source_of(tmp_path, "ours", copy.parent)
    assert list((tmp_path / "cache").rglob("*.so")), "the cache was not in use"
    emitter = copy / "lowering" / "wgmma.py"
    emitter.write_text(emitter.read_text().replace('"wgmma_commit"', '"wgmma_commit_changed"'))
    assert "wgmma_commit_changed" not in before
    assert "wgmma_commit_changed" in source_of(tmp_path, "ours", copy.parent)


def test_a_cluster_starts_without_a_fence_as_wide_as_the_gpu():
    config = MatmulConfig((64, 16, 64), num_consumer=1, swap_ab=True, cluster_shape=(1, 1, 2))
    a = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
    (kernel,), _ = Call.of("plan", tl_mma.matmul, (a, a.T), {"config": config, "target": "sm_90a"}).launches()
    assert "UCGABAR_WAIT" in kernel.disassembly
    assert "MEMBAR.ALL.GPU" not in kernel.disassembly
