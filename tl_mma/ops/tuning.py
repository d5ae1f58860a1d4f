"""`tune`: measuring the cost model's leading configs, and keeping the fastest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tl_mma.layouts.checks import as_int
from tl_mma.ops.planning import Call
from tl_mma.ops.selection import ranked_configs, remember, trying
from tl_mma.runtime.ahead import compile_all
from tl_mma.runtime.cache import logger
from tl_mma.runtime.devices import choose_chip, device_of
from tl_mma.runtime.plans import laid_out_like, record, span
from tl_mma.runtime.timing import race, rotated
from tl_mma.schedules import MatmulConfig, MatmulProblem

_NOISE = 0.01  # a config must beat the cost model's choice by this much to take its place


@dataclass(frozen=True)
class Tuning:
    problem: MatmulProblem
    config: MatmulConfig  # the winner
    times_us: dict[MatmulConfig, float]  # of the whole call, in the cost model's order
    path: Path
    others: tuple["Tuning", ...] = ()  # if the call launches more products than this one

    def __str__(self) -> str:
        rows = [f"{'*' if each == self.config else ' '}{us:9.1f} us  {each}" for each, us in self.times_us.items()]
        lines = [f"{self.problem}, in the predicted order", *rows, f"Stored in {self.path}"]
        return "\n".join([*lines, *(f"\n{each}" for each in self.others)])


def tune(
    op: Callable[..., Any], *arguments: Any, candidates: int = 16, fixed: dict[str, Any] | None = None, **keywords: Any
) -> Tuning:
    """Time `op(*arguments, **keywords)` under its leading configs, and use the fastest for such calls from now on.

    `op` is `matmul` or another op that takes a `MatmulConfig`. `fixed` sets fields of every candidate. A call that
    launches several products has them tuned in turn.
    """
    call = Call.of("tune", op, arguments, keywords)
    if keywords.get("config") or keywords.get("batch_invariant"):
        raise ValueError("calls with config= or batch_invariant= never use a tuned config; drop the option to tune")
    device = device_of(call.tensors)
    if device is None or device.type != "cuda":
        raise ValueError(f"the tensors are on {device}, but tuning needs a GPU; `tl-mma plan` predicts without one")
    choose_chip(device, keywords.get("target"))
    if not (problems := call.launches()[1]):
        raise ValueError("this call is empty, or runs no kernel that takes a MatmulConfig")
    with torch.no_grad(), torch.cuda.device(device):
        first, *others = (
            _tuned(call, problem, leading_configs(call, problem, candidates, fixed or {})) for problem in problems
        )
    return replace(first, others=tuple(others))


def _tuned(call: Call, problem: MatmulProblem, predicted_us: dict[MatmulConfig, float]) -> Tuning:
    device, contestants = call.tensors[0].device, {}
    for config in predicted_us:
        with trying({problem: config}):
            contestants[config] = record(call.run, call.tensors, device).build()
    times_us = race(contestants, rotated(lambda: _copies(call.tensors)), min(predicted_us.values()))
    default, fastest = next(iter(times_us)), min(times_us, key=times_us.__getitem__)
    winner = fastest if times_us[fastest] < (1 - _NOISE) * times_us[default] else default
    measured = {"gpu": torch.cuda.get_device_name(device), "microseconds": round(times_us[winner], 2)}
    return Tuning(problem, winner, times_us, remember(problem, winner, measured))


def leading_configs(call: Call, problem: MatmulProblem, count: int, fixed: dict[str, Any]) -> dict[MatmulConfig, float]:
    """The predicted times of the leading configs for one of the call's products. Their kernels are now compiled."""
    ranked = ranked_configs(problem, fixed)[: as_int(count, "candidates")]
    kernels = {config: call.launches({problem: config})[0] for _, config in ranked}
    errors = compile_all(list({kernel: None for each in kernels.values() for kernel in each}))
    usable = {config: us for us, config in ranked if errors.keys().isdisjoint(kernels[config])}
    for error in errors.values():
        if not usable:
            raise error
        logger.warning("tl_mma is leaving out a config that did not compile: %s", error)
    return usable


def _copies(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """With the same strides and alignment, so that they pose the same problem."""
    copies = tuple(laid_out_like(tensor, tensor.device) for tensor in tensors)
    for copy, tensor in zip(copies, tensors, strict=True):
        copy.as_strided((span(tensor),), (1,)).copy_(tensor.as_strided((span(tensor),), (1,)))
    return copies
