"""An MLP sharded over several ranks: `torchrun --nproc-per-node 2 examples/tensor_parallel.py`.

Each rank takes a GPU if there are enough, and otherwise simulates its kernels and talks over gloo.
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # if PyTorch imported it later, its default arguments would keep the group alive
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import tl_mma


def main():
    ranks = int(os.environ["WORLD_SIZE"])
    device, target = ("cuda", None) if torch.cuda.device_count() >= ranks else ("cpu", "sm_90a")
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (ranks,))
    torch.manual_seed(0)
    shapes = (16, 64), (64, 32 * ranks), (64, 32 * ranks), (32 * ranks, 64)
    whole = [(torch.randn(shape, device=device) / 4).bfloat16() for shape in shapes]
    placements = Replicate(), Shard(1), Shard(1), Shard(0)
    sharded = [
        distribute_tensor(each, mesh, [how]).requires_grad_() for each, how in zip(whole, placements, strict=True)
    ]

    x, w_gate, w_up, w_down = sharded
    hidden = tl_mma.gated_matmul(x, w_gate, w_up, target=target)  # each rank has some columns
    partial = tl_mma.matmul(hidden, w_down, target=target)  # each rank has a partial sum
    y = partial.full_tensor()  # the forward pass's one all-reduce
    y.square().sum().backward()

    exact = [each.double().requires_grad_() for each in whole]
    expected = (F.silu(exact[0] @ exact[1]) * (exact[0] @ exact[2])) @ exact[3]
    expected.square().sum().backward()
    pairs = [(y, expected), *((ours.grad.full_tensor(), each.grad) for ours, each in zip(sharded, exact, strict=True))]
    error = max(((actual - wanted).norm() / wanted.norm()).item() for actual, wanted in pairs)
    if dist.get_rank() == 0:
        print(
            f"hidden is {hidden.placements[0]}, the output {partial.placements[0]}; relative error {error:.4f}",
            flush=True,
        )
    dist.barrier()  # so that no rank leaves while a collective is still under way
    mesh._pg_registry.clear()  # DTensor caches the mesh; gloo's threads must end before the interpreter does
    dist.destroy_process_group()
    if not error < 0.02:
        raise SystemExit("The output or a gradient is wrong.")


if __name__ == "__main__":
    main()
