"""Quantised operands whose products are exact, and float64 references that know nothing of the kernels."""

import itertools
from dataclasses import replace

import torch

from tl_mma.schedules import as_chip

OTHER_TARGETS = ["sm_80", "sm_89", "sm_100a", "sm_120", "gfx90a", "gfx942", "gfx950"]
FP8_TARGETS = [target for target in OTHER_TARGETS if target not in ("sm_80", "gfx90a")]


def few_sms(machine):
    """So that a simulated block has several tiles."""
    return replace(as_chip(machine.target), num_sms=4)


def fp8_types(machine):
    return ("e4m3fnuz", "e5m2fnuz") if machine.target == "gfx942" else ("e4m3", "e5m2")


def powers_of_two(machine, *shape):
    return (2.0 ** torch.randint(-2, 3, shape, generator=machine.generator)).to(machine.device)


def scales_for(machine, scaling, m, n, k, groups=()):
    shapes = {
        "tensor": ((), groups),
        "row": ((m, 1), (*groups, 1, n)),
        "block": ((m, -(-k // 128)), (*groups, -(-k // 128), -(-n // 128))),
    }
    return [powers_of_two(machine, *shape) for shape in shapes[scaling]]


def dequantised(scaling, a, b, scale_a, scale_b):
    a, b, scale_a, scale_b = (each.cpu().double() for each in (a, b, scale_a, scale_b))
    if scaling == "block":
        k, n = b.shape[-2:]
        scale_a = scale_a.repeat_interleave(128, -1)[:, :k]
        scale_b = scale_b.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :k, :n]
    return a * scale_a, b * (scale_b[..., None, None] if scaling == "tensor" else scale_b)


def grouped_product(a, b, ends, finish=lambda sums, group: sums):
    result = torch.zeros(a.shape[0], b.shape[2], dtype=torch.float64)
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        result[start:end] = finish(a[start:end].cpu().double() @ b[group].cpu().double(), group)
    return result
