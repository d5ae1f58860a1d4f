"""A Hopper GEMM at full speed: persistent, warp-specialised, with pairs of blocks that share their tile of B."""

import tilelang.language as T
import torch

import tl_mma


@tl_mma.jit
def gemm(A, B, BM=128, BN=256, BK=64):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.bfloat16)
    B: T.Tensor((N, K), T.bfloat16)
    C = T.empty((M, N), T.bfloat16)
    counts = T.ceildiv(M, BM), T.ceildiv(N, BN)
    with T.Kernel(*tl_mma.persistent_grid(*counts, cluster=(2, 1)), threads=384, cluster_dims=2):
        ring = tl_mma.Pipeline(4, a=tl_mma.Slot((BM, BK), A), b=tl_mma.Slot((BN, BK), B, shared_along=0))

        with tl_mma.role("load", threads=1, registers=40):
            for m, n in tl_mma.tiles(*counts):
                for k in T.serial(T.ceildiv(K, BK)):
                    with ring.produce() as stage:
                        stage.load(A[m * BM, k * BK], stage.a)
                        stage.load(B[n * BN, k * BK], stage.b)
            ring.drain()

        with tl_mma.role("multiply", threads=256, registers=232):
            acc = tl_mma.alloc_accumulator((BM, BN), T.float32)
            for m, n in tl_mma.tiles(*counts):
                for k in T.serial(T.ceildiv(K, BK)):
                    with ring.consume() as stage:
                        tl_mma.mma(stage.a, stage.b, acc, transpose_B=True, clear_accum=k == 0, wait=False)
                tl_mma.store(acc.read(), C[m * BM, n * BN])
    return C


if __name__ == "__main__":
    device, target = ("cuda", None) if torch.cuda.is_available() else ("cpu", "sm_90a")
    a, b = torch.randn(2, 512, 256, dtype=torch.bfloat16, device=device)
    c = gemm(a, b, target=target)
    torch.testing.assert_close(c, (a.double() @ b.double().T).bfloat16())
    print(f"Right, {'simulated as ' + target if target else 'on ' + torch.cuda.get_device_name()}.")
    print(*tl_mma.compile(gemm, "sm_90a", a, b).multiplies)
