"""What tl_mma costs the host: `python -m benchmarks.host`. Warm calls, cold compiles, cached loads and leaks."""

import gc
import itertools
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import tilelang
import tilelang.language as T
import torch
import torch.nn.functional as F

import tl_mma

CALLS = 200  # few enough that the GPU's queue never fills
DTYPES = torch.bfloat16, torch.float16
COMPILED = {  # M, N, K and whether B is stored (N, K). Each has a kernel of its own.
    "one width": (4096, 4096, 4096, False),
    "few rows": (16, 4096, 4096, True),
    "16 widths": (600, 4096, 4096, True),
    "256 rows": (440, 6528, 3392, True),
    "ping-pong": (8192, 8192, 1024, True),
    "K partitions, two kernels": (923, 320, 11584, True),
}


def host_us(contestants, rounds=60):
    laps = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, call in contestants.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in itertools.repeat(None, CALLS):
                call()
            laps[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(times) for name, times in laps.items()}


def warm_calls():
    a, b, x, bias = (
        torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in [(256, 256), (256, 256), (16, 1, 256), 256]
    )
    out, theirs, ours = torch.empty_like(a), torch.nn.Linear(256, 256), tl_mma.nn.Linear(256, 256)
    theirs.to(a), ours.to(a)
    pairs = {
        "matmul": (lambda: tl_mma.matmul(a, b), lambda: torch.mm(a, b)),
        "with out=": (lambda: tl_mma.matmul(a, b, out=out), lambda: torch.mm(a, b, out=out)),
        "bias, GELU": (lambda: tl_mma.matmul(a, b, bias=bias, activation="gelu"), lambda: F.gelu(bias.addmm(a, b))),
        "nn.Linear": (lambda: ours(x), lambda: theirs(x)),
    }
    with torch.no_grad():
        for name, pair in pairs.items():
            us, torch_us = host_us(dict(enumerate(pair))).values()
            print(f"{name:<12}{us:6.2f} us against PyTorch's {torch_us:6.2f}: {us / torch_us:.2f}", flush=True)


@tilelang.jit
def stock_gemm(A, B, dtype):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), dtype)
    B: T.Tensor((K, N), dtype)
    C = T.empty((M, N), dtype)
    with T.Kernel(T.ceildiv(N, 256), T.ceildiv(M, 128), threads=256) as (bx, by):
        a, b = T.alloc_shared((128, 64), dtype), T.alloc_shared((64, 256), dtype)
        sums = T.alloc_fragment((128, 256), T.float32)
        T.clear(sums)
        for k in T.Pipelined(T.ceildiv(K, 64), num_stages=3):
            T.copy(A[by * 128, k * 64], a)
            T.copy(B[k * 64, bx * 256], b)
            T.gemm(a, b, sums)
        T.copy(sums, C[by * 128, bx * 256])
    return C


def first_calls(with_stock):
    """The seconds that each kernel's first call takes in this process."""
    seconds = defaultdict(list)
    for dtype in DTYPES:
        ones = partial(torch.ones, dtype=dtype, device="cuda")
        square = ones(4096, 4096)
        calls = {"stock": (stock_gemm, square, square, str(dtype).removeprefix("torch."))} if with_stock else {}
        for name, (m, n, k, is_stored_nk) in COMPILED.items():
            calls[f"{m}x{n}x{k} ({name})"] = tl_mma.matmul, ones(m, k), ones(n, k).T if is_stored_nk else ones(k, n)
        for name, (function, *arguments) in calls.items():
            gc.collect()  # or the sweep of all that was imported would land on one contestant
            torch.cuda.synchronize()
            start = time.perf_counter()
            function(*arguments)
            seconds[name].append(time.perf_counter() - start)
    return seconds


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def leaks(calls=100_000, shapes=3000):
    rng, memory = random.Random(0), torch.ones(512, 512, dtype=torch.bfloat16, device="cuda")
    sizes = [[rng.randint(1, 256), 8 * rng.randint(1, 32), 8 * rng.randint(1, 32)] for _ in range(shapes)]
    pairs = [(memory[:m, :k], memory[:n, :k].T) for m, n, k in sizes]
    with tl_mma.ahead_of_time() as kernels:
        for pair in pairs:
            tl_mma.matmul(*pair)
    used = []
    for selection in pairs, rng.choices(pairs, k=calls):
        for pair in selection:
            tl_mma.matmul(*pair)
        torch.cuda.synchronize()
        used.append((resident_bytes(), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    host, allocated, reserved = ((after - before) / 1024 for before, after in zip(*used, strict=True))
    print(f"{calls} calls of {shapes} shapes on {len(kernels)} kernels added {host:.0f} KiB on the host, ", end="")
    print(f"and on the GPU {allocated:.0f} KiB allocated and {reserved:.0f} KiB reserved")


def main():
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILELANG_CACHE_DIR"] = cache
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as later_process:
            later_process.submit(int)  # it starts up meanwhile
            cold = first_calls(with_stock=True)
            for name, seconds in cold.items():
                ratios = ", ".join(f"{each / min(cold['stock']):.2f}" for each in seconds)
                times = ", ".join(f"{each:.2f}" for each in seconds)
                print(f"cold {name}: {times} s, {ratios} of stock's quicker one", flush=True)
            cached = later_process.submit(first_calls, with_stock=False).result()
        for name, seconds in cached.items():
            print(f"cached {name}: {', '.join(f'{each * 1e3:.1f}' for each in seconds)} ms", flush=True)
        warm_calls()
        leaks()


if __name__ == "__main__":
    main()
