"""Say how good the picks of Hopper's cost model are, and fit its rates again."""

import argparse
import json
import multiprocessing
import random
import statistics
from dataclasses import astuple, fields
from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import tl_mma
from benchmarks.families.matmul import fresh_large, fresh_rows, product
from tl_mma.runtime.timing import race, rotated
from tl_mma.schedules import MatmulConfig, MatmulProblem
from tl_mma.schedules.hopper_cost import estimate
from tl_mma.schedules.hopper_matmul import fits_twice, ring_stages
from tl_mma.schedules.hopper_rates import Rates, rates_for

DRAWS = {
    "decode": (partial(fresh_rows, low=1, high=64), 24),
    "mid": (partial(fresh_rows, low=65, high=1024), 160),
    "large": (fresh_large, 12),
}
LEADING = 16


def contenders(shape):
    return [config for _, config in MatmulConfig.rank(*shape)[:LEADING]]


def compile_config(config):
    tl_mma.matmul(*product((256, 256, 256)).inputs(), config=config)


def measure(shape):
    """Microseconds for cuBLAS, and for each contender in predicted order."""
    case = product(shape)
    ours = {config: partial(tl_mma.matmul, config=config) for config in contenders(shape)}
    return list(race(case.peers | ours, rotated(case.inputs), 2 * case.floor_us, rounds=6).values())


def fit(rows):
    """Only differences between configs decide a pick, so most of each shape's common error is forgiven.

    Slow configs count for little, unless they are predicted to be faster than they are.
    """
    rows = [(MatmulProblem(*row["shape"]), contenders(row["shape"]), row["us"][1:]) for row in rows]
    start = np.array(astuple(rates_for(rows[0][0])))

    def rates(logs):
        return Rates(*(start * np.exp(logs)))

    def residuals(logs):
        errors = [0.015 * logs]
        for problem, configs, times in rows:
            error = np.log(
                [estimate(each, problem, fits_twice(each), ring_stages(each), rates(logs)).total_us for each in configs]
            )
            error -= np.log(times)
            weights = (min(times) / np.array(times)) ** 4
            error -= 0.8 * np.average(error, weights=weights)
            errors.append(error * np.where(error < 0, np.sqrt(weights), weights))
        return np.concatenate(errors)

    return rates(least_squares(residuals, np.zeros(len(fields(Rates))), loss="soft_l1", f_scale=0.03, max_nfev=25).x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path, help="a JSON file, which is measured first if it does not exist")
    parser.add_argument("--seed", default="0")
    options = parser.parse_args()
    if not options.measurements.exists():
        rng = random.Random(options.seed)
        shapes = [(family, draw(rng)) for family, (draw, count) in DRAWS.items() for _ in range(count)]
        with multiprocessing.get_context("spawn").Pool() as pool:
            pool.map(compile_config, {config.kernel for _, shape in shapes for config in contenders(shape)}, 1)
        rows = [{"family": family, "shape": shape, "us": measure(shape)} for family, shape in shapes]
        options.measurements.write_text(json.dumps(rows))
    rows = json.loads(options.measurements.read_text())
    for family in DRAWS:
        loss = statistics.geometric_mean(row["us"][1] / min(row["us"][1:]) for row in rows if row["family"] == family)
        print(f"{family}: the default takes {loss:.3f} times as long as the best of the leading {LEADING}")
    for title, families in ("FEW_ROWS_OR_QUANTISED", {"decode"}), ("MANY_ROWS", {"mid", "large"}):
        rates = fit([row for row in rows if row["family"] in families])
        print(title, *(f"    {name}={value:.3g}," for name, value in vars(rates).items()), sep="\n")


if __name__ == "__main__":
    main()
