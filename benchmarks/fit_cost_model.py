"""Say how good the picks of Hopper's cost model are, and fit its rates again."""

import argparse
import json
import multiprocessing
import random
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from scipy.special import softmax

import tl_mma
from benchmarks.families.matmul import fresh_large, fresh_rows, product
from tl_mma.runtime.timing import race, rotated
from tl_mma.schedules import MatmulConfig, MatmulProblem, hopper_rates
from tl_mma.schedules.hopper_cost import estimate
from tl_mma.schedules.hopper_matmul import fits_twice, ring_stages


def fresh_misaligned(rng):
    m, n, k = fresh_rows(rng, 65, 2048)
    return m, n, k + rng.choice((8, 16, 24, 32))


DRAWS = (
    (partial(fresh_rows, low=1, high=64), 24),
    (partial(fresh_rows, low=65, high=2048), 400),
    (fresh_large, 100),
    (fresh_misaligned, 72),
)
LEADING = 16


def contenders(shape):
    return [config for _, config in MatmulConfig.rank(*shape)[:LEADING]]


def compile_config(config):
    tl_mma.matmul(*product((256, 256, 256)).inputs(), config=config)


def measure(shape):
    """A problem's fields, and those of each contender with its microseconds."""
    case, configs = product(shape), contenders(shape)
    ours = {config: partial(tl_mma.matmul, config=config) for config in configs}
    times = race(ours, rotated(case.inputs), 2 * case.floor_us, rounds=6)
    return dict(zip("mnk", shape, strict=True)), [(vars(each) | {"dtype": "bf16"}, times[each]) for each in configs]


def predicted(problem, configs, rates):
    return np.array([estimate(each, problem, fits_twice(each), ring_stages(each), rates).total_us for each in configs])


def loss_of_picks(rows, rates):
    return statistics.geometric_mean(us[predicted(*row, rates).argmin()] / us.min() for *row, us in rows)


def fit(rows, start):
    """Only differences between configs decide a pick, so most of each shape's common error is forgiven.

    Slow configs count for little, unless they are predicted to be faster than they are.
    """
    names = [name for name, value in vars(start).items() if value]

    def rates(logs):
        return replace(start, **{name: vars(start)[name] * np.exp(log) for name, log in zip(names, logs, strict=True)})

    def residuals(logs):
        errors, trial = [0.05 * logs], rates(logs)
        for problem, configs, times in rows:
            guesses = np.log(predicted(problem, configs, trial))
            error, weights = guesses - np.log(times), (min(times) / times) ** 5
            error -= 0.85 * np.average(error, weights=weights)
            errors.append(error * np.where(error < 0, np.sqrt(weights), weights) * np.sqrt(4 / weights.sum()))
            errors.append([2 * softmax(-guesses / 0.012) @ np.log(times / min(times))])  # what a near pick would lose
        return np.concatenate(errors)

    return rates(least_squares(residuals, np.zeros(len(names)), loss="soft_l1", f_scale=0.03, max_nfev=12).x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path, help="a JSON file, which is measured first if it does not exist")
    parser.add_argument("--seed", default="0")
    options = parser.parse_args()
    if not options.measurements.exists():
        rng = random.Random(options.seed)
        shapes = [draw(rng) for draw, count in DRAWS for _ in range(count)]
        with multiprocessing.get_context("spawn").Pool() as pool:
            pool.map(compile_config, {config.kernel for shape in shapes for config in contenders(shape)}, 1)
        options.measurements.write_text(json.dumps(list(map(measure, shapes))))
    rows = [
        (MatmulProblem(**problem), [MatmulConfig(**each) for each, _ in timed], np.array([us for _, us in timed]))
        for problem, timed in json.loads(options.measurements.read_text())
    ]
    for title, start in vars(hopper_rates).items():
        if own := [row for row in rows if hopper_rates.rates_for(row[0]) is start]:
            rates = fit(own, start)
            losses = " and ".join(f"{loss_of_picks(own, each):.3f}" for each in (start, rates))
            print(f"{title}: on {len(own)} shapes, old and new picks take {losses} times as long as the best")
            changed = {
                name: value for name, value in vars(rates).items() if abs(value - vars(start)[name]) > 1e-3 * value
            }
            print(*(f"    {name}={value:.3g}," for name, value in changed.items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
