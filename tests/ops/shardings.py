"""Run under torchrun: every placement of a matmul's tensors gives the whole product."""

import itertools
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tl_mma
from tests.support import Machine, assert_exact, product
from tl_mma.schedules import MatmulConfig

dist.init_process_group("gloo")
mesh, machine = init_device_mesh("cpu", (2,)), Machine("sm_90a")
options = {"config": MatmulConfig((64, 32, 64), num_consumer=1, num_pipeline_stages=2), "target": machine.target}


def placed(tensor, axis=None):
    return distribute_tensor(tensor, mesh, [Replicate() if axis is None else Shard(axis)])


a, b = machine.integers(2, 8, 32, limit=1), machine.integers(32, 16, limit=1)
bias, residual = machine.integers(16), machine.integers(2, 8, 16)
sums = product(a, b) + bias
for a_axis, b_axis in itertools.product([None, 0, 1, 2], [None, 0, 1]):
    operands = placed(a, a_axis), placed(b, b_axis)
    linear = tl_mma.matmul(*operands, bias=placed(bias), **options)
    assert_exact(linear.full_tensor(), sums)
    assert (a_axis, b_axis) != (2, 0) or linear.placements == (Partial(),)
    # The same tensors as above, which must not get the same partial sums.
    assert_exact(tl_mma.matmul(*operands, bias=placed(bias), activation="relu", **options).full_tensor(), sums.relu())
    added = tl_mma.matmul(*operands, epilogue=lambda x, y: x + y, epilogue_inputs=[placed(residual, 1)], **options)
    assert_exact(added.full_tensor(), product(a, b) + residual)

model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 16)).bfloat16()
for parameter in model.parameters():
    parameter.data = machine.integers(*parameter.shape, limit=1)
expected = model(a)
parallelize_module(
    tl_mma.nn.swap_linears(model, target="sm_90a"), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}
)
for each in model, torch.compile(model, fullgraph=True, backend="aot_eager"):
    assert_exact(each(a) + 0, expected)
os.write(1, b"checked\n")
dist.barrier()
dist.destroy_process_group()
os._exit(0)  # compiled code keeps gloo's threads alive, and they can abort an interpreter that is shutting down
