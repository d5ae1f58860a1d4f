"""A compiled program that runs again, from PyTorch's disk cache."""

import os
import subprocess
import sys

PROGRAM = """
import tilelang.language as T
import torch
from torch._dynamo.utils import counters

import tl_mma
from tl_mma.schedules import MatmulConfig


@tl_mma.jit(target="sm_90a")
def copy(X):
    X: T.Tensor((8, 8), T.float16)
    Y = T.empty((8, 8), T.float16)
    with T.Kernel(1, threads=32):
        for i, j in T.Parallel(8, 8):
            Y[i, j] = X[i, j]
    return Y


def gradient(grad, needed, X):  # the forward pass meets neither this config, nor the epilogue, nor f32
    config, floor = MatmulConfig((64, 32, 64), num_consumer=1, num_pipeline_stages=2), T.floor
    options = {"config": config, "out_dtype": torch.float32, "target": "sm_90a"}
    return {"X": tl_mma.matmul(grad, X, epilogue=lambda x: T.max(floor(x / 3), 0) * FACTOR, **options).half()}


x = torch.ones(8, 8, dtype=torch.float16, requires_grad=True)
op = tl_mma.register_op("tests::copy", copy, gradient=gradient)
torch.compile(lambda x: op(x), fullgraph=True)(x).backward(torch.ones_like(x))
print(counters["aot_autograd"]["autograd_cache_hit"], x.grad.unique().tolist())
"""


def test_a_cached_backward_pass_runs_in_a_new_process_until_the_gradient_is_edited(tmp_path):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    for factor, hits in (5, 0), (5, 1), (7, 0):
        (tmp_path / "train.py").write_text(PROGRAM.replace("FACTOR", str(factor)))
        output = subprocess.check_output([sys.executable, tmp_path / "train.py"], env=environment, text=True)
        assert output.splitlines()[-1] == f"{hits} [{8 // 3 * factor:.1f}]"
