"""Where a matmul's time goes, from clocks read inside its kernel: `python -m benchmarks.timeline 512x4096x4096`."""

import argparse
import itertools
import math

import tilelang.language as T
import torch
from tvm.script.ir_builder import tirx as build

import tl_mma
from benchmarks.families.matmul import product
from tl_mma.kernels.epilogue import Epilogue
from tl_mma.kernels.matmul_parts import Matmul
from tl_mma.kernels.sums import Sums
from tl_mma.lowering.emitter import Instruction, when
from tl_mma.ops.matmul_launch import Options, Variation, launch_matrices
from tl_mma.ops.strided import Named
from tl_mma.runtime.timing import race, rotated
from tl_mma.schedules import MatmulConfig, as_chip

EVENTS = WAITED, FIRST_STAGE, MULTIPLIED, STORED = range(4)
CLOCKS = [Instruction(name, f" mov.u64 %out, %{name};", "", "uint64") for name in ("clock64", "globaltimer")]
CALLS, MOST_BLOCKS = 24, 264


class Stamped(Matmul):
    """Each block's first thread writes its cycles and nanoseconds to the extra "stamps". Later tiles overwrite them."""

    def stamp(self, event, condition=True):
        _, y, z = self.config.cluster_shape
        block = (T.get_block_binding(0) * y + T.get_block_binding(1)) * z + T.get_block_binding(2)
        with when(T.And(T.get_thread_binding() == 0, condition)):
            for index, clock in enumerate(CLOCKS):
                build.buffer_store(self.extras["stamps"].buffer, clock().astype("int64"), [block, event, index])

    def start(self, tile):
        self.stamp(WAITED)

    def sums(self, tiled=None, passes=1):
        return StampedSums(self, tiled, passes)


class StampedSums(Sums):
    def add(self, tiles, first, start):
        self._matmul.stamp(FIRST_STAGE, first)
        super().add(tiles, first, start)

    def finish(self, tile):
        self._matmul.stamp(MULTIPLIED)
        super().finish(tile)
        self._matmul.stamp(STORED)


def stamped_matmul(a, b, stamps, config):
    out = Named(a.new_empty(a.shape[0], b.shape[1]), ("m", "n"))
    options = Options(Epilogue(), config, False, Variation(parts=(Stamped,)))
    extras = {"stamps": Named(stamps, ("block", "event", "clock"))}
    launch_matrices([Named(a, ("m", "k")), Named(b, ("k", "n"))], out, [], options, as_chip("sm_90a"), extras)


def report(shape):
    case, config = product(shape), MatmulConfig.for_problem(*shape)
    stamps = torch.zeros(CALLS, MOST_BLOCKS, len(EVENTS), len(CLOCKS), dtype=torch.int64, device="cuda")
    slots = itertools.cycle(stamps)
    ours = {"tl_mma": lambda a, b: stamped_matmul(a, b, next(slots), config)}
    times_us = race(case.peers | ours, rotated(case.inputs), min(case.floor_us, 2000 / CALLS))
    stamps = stamps[:, stamps[0, :, STORED, 0] > 0]
    cycles, ns = stamps[stamps[:, 0, STORED, 1].argsort()].unbind(-1)
    since_last_us = (ns[1:] - ns[:-1, :, STORED].amax(1)[:, None, None]) / 1e3
    ghz = ((cycles[..., MULTIPLIED] - cycles[..., FIRST_STAGE]) / (ns[..., MULTIPLIED] - ns[..., FIRST_STAGE])).median()
    steps = -(-shape[2] // (config.k_step * config.k_splits))
    step_cycles = (cycles[..., MULTIPLIED] - cycles[..., FIRST_STAGE]).median() / (steps - 1)
    print(f"\n{case.name}: {config}\n{config.explain(*shape)}")
    print(", ".join(f"{name} {us:.1f} us" for name, us in times_us.items()), f"at {ghz:.2f} GHz")
    print(f"A step takes {step_cycles:.0f} cycles, of which tensor cores need {math.prod(config.used_tile) // 32}")
    print("In the last round, microseconds after the last store of the call before, for the median and last block:")
    for title, times in zip(("waited", "first stage", "multiplied", "stored"), since_last_us.unbind(-1), strict=True):
        print(f"{title:>14}{times.median(1).values.median():8.1f}{times.amax(1).median():8.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", metavar="MxNxK", type=lambda text: tuple(map(int, text.split("x"))))
    shapes = parser.parse_args().shapes
    with tl_mma.ahead_of_time():
        for shape in shapes:
            stamps = torch.empty(1, len(EVENTS), len(CLOCKS), dtype=torch.int64)
            stamped_matmul(*product(shape).inputs(), stamps, MatmulConfig.for_problem(*shape))
    for shape in shapes:
        report(shape)


if __name__ == "__main__":
    main()
