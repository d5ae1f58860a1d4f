"""Race families of shapes against their peers: `python -m benchmarks large mid`."""

import argparse
import importlib
import multiprocessing
import os
import pkgutil
import random
import statistics
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch

import tl_mma
from benchmarks import families
from benchmarks.case import FRESH_SHAPES
from tl_mma.runtime.timing import race, rotated

NEAR_FLOOR = 1.1
FAMILIES = {
    name: family
    for module in pkgutil.iter_modules(families.__path__)
    for name, family in importlib.import_module(f"{families.__name__}.{module.name}").FAMILIES.items()
}


def cases(name, shapes, seed):
    family, rng = FAMILIES[name], random.Random(f"{name} {seed}")
    if shapes == "listed":
        return family.listed()
    return [family.fresh(rng) for _ in range(FRESH_SHAPES)] if family.fresh else []


def build_peers(job):
    """Fill Triton's cache. What torch.compile picks on a busy GPU is thrown away, and picked again later."""
    *selection, index = job
    case = cases(*selection)[index]
    with tempfile.TemporaryDirectory() as choices:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=choices, TORCHINDUCTOR_COMPILE_THREADS="1")
        torch.compiler.reset()
        for peer in case.peers.values():
            peer(*case.inputs())
    torch.cuda.empty_cache()


def build(selected):
    """Compile everything in parallel."""
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.expanduser("~/.triton/cache"))  # shared with the workers
    numbered = [((*selection, index), case) for selection, each in selected.items() for index, case in enumerate(each)]
    with ProcessPoolExecutor(min(16, os.cpu_count()), multiprocessing.get_context("spawn")) as pool:
        peers = pool.map(build_peers, [job for job, case in numbered if case.has_compiled_peer])
        with tl_mma.ahead_of_time():
            for _, case in numbered:
                case.ours(*case.inputs())
        torch.cuda.empty_cache()
        list(peers)


def measure(case):
    """Microseconds for us and for each peer, and how far from 1 the fastest peer's ratio to itself is."""
    if case.has_compiled_peer:
        torch.compiler.reset()
    input_sets = rotated(case.inputs, case.read_bytes)
    exact = case.exact(*input_sets[0])
    ours, theirs = ((each(*input_sets[0]) - exact).norm() for each in (case.ours, next(iter(case.peers.values()))))
    if not ours <= 2 * theirs:
        raise SystemExit(f"{case.name}: our error is {ours:.3g}, against the peer's {theirs:.3g}")
    del exact
    times = race({None: case.ours} | case.peers, input_sets, case.floor_us)
    ours = times.pop(None)
    twice = race(dict.fromkeys((0, 1), case.peers[min(times, key=times.get)]), input_sets, case.floor_us)
    return ours, times, abs(twice[0] / twice[1] - 1)


def report(title, selected):
    print(f"\n{title:<34}{'floor':>9}{'tl_mma':>9}{'ratio':>7}{'noise':>7}  peers (microseconds)")
    ratios, near_floor = [], []
    for case in selected:
        ours, peers, noise = measure(case)
        ratios.append(min(peers.values()) / ours)
        near_floor.append(ours <= NEAR_FLOOR * case.floor_us)
        others = ", ".join(f"{name} {time:.1f}" for name, time in peers.items())
        print(f"{case.name:<34}{case.floor_us:9.1f}{ours:9.1f}{ratios[-1]:7.3f}{noise:7.3f}  {others}", flush=True)
    print(f"{title}: geometric mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f}", end="")
    print(f"; {sum(near_floor)} of {len(ratios)} within {NEAR_FLOOR - 1:.0%} of the floor")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("families", nargs="+", choices=FAMILIES)
    parser.add_argument("--shapes", nargs="+", choices=("listed", "fresh"), default=("listed", "fresh"))
    parser.add_argument("--seed", help="of the fresh shapes; by default, the commit")
    options = parser.parse_args()
    seed = options.seed or subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], text=True).strip()
    selections = [(name, shapes, seed) for name in options.families for shapes in options.shapes]
    selected = {selection: cases(*selection) for selection in selections}
    build(selected)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, seed {seed}")
    for selection, each in selected.items():
        if each:
            report(" ".join(selection[:2]), each)
