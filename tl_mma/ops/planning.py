"""`plan`: what a call would launch, and why."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tl_mma.layouts.checks import as_int
from tl_mma.ops.selection import ranked_configs, trying, tuned_config
from tl_mma.runtime import Kernel
from tl_mma.runtime.ahead import Collector
from tl_mma.runtime.devices import chip_of_gpu, default_chip, device_of, intercepted_by
from tl_mma.runtime.plans import laid_out_like
from tl_mma.schedules import Chip, MatmulConfig, MatmulProblem, as_chip

Configs = dict[MatmulProblem, MatmulConfig]


@dataclass(frozen=True)
class Call:
    """A call of an op that can be made again on other tensors, or under other configs."""

    run: Callable[[Sequence[torch.Tensor]], Any]
    tensors: list[torch.Tensor]
    chip: Chip

    @classmethod
    def of(cls, caller: str, op: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> "Call":
        if not hasattr(op, "operator"):
            raise TypeError(
                f"{caller} takes the op first, as in {caller}(tl_mma.matmul, a, b), but got a {type(op).__name__}"
            )
        run, tensors = op.operator.apart((), op.operator.cast(op.operator.named(arguments, keywords)))
        device, target = device_of(tensors), keywords.get("target")
        if device is not None and device.type == "cuda":
            return cls(run, tensors, chip_of_gpu(device.index))
        return cls(run, tensors, default_chip() if target is None else as_chip(target))

    def launches(self, configs: Configs | None = None) -> tuple[list[Kernel], Configs]:
        """The kernels in order, and the config of each product, with `configs` in place of theirs. Nothing runs."""
        collector = Collector(self.chip)
        with intercepted_by(collector), trying(configs or {}) as trial:
            self.run([laid_out_like(tensor, "meta") for tensor in self.tensors])
        return collector.launches, trial.chosen


@dataclass(frozen=True)
class Product:
    problem: MatmulProblem
    config: MatmulConfig
    source: str  # "Given", "Tuned" or "Chosen"
    predicted_us: dict[MatmulConfig, float]  # of the leading candidates, fastest first

    def __str__(self) -> str:
        chip, reason = self.problem.chip, self.config.rules.explain(self.config, self.problem)
        title = "Predicted times" + ("" if chip.target == "sm_90a" else f", by a model that no {chip} has checked")
        rows = [f"{time_us:10.1f} us  {config}" for config, time_us in self.predicted_us.items()]
        return "\n".join([str(self.problem), f"{self.source}: {self.config}", reason, "", f"{title}:", *rows])


@dataclass(frozen=True)
class CallPlan:
    kernels: tuple[str, ...]  # one for each launch, in order
    products: tuple[Product, ...]  # those that take a MatmulConfig

    def __str__(self) -> str:
        return "\n\n".join([f"Launches {', '.join(self.kernels)}.", *map(str, self.products)])


def plan(
    op: Callable[..., Any], *arguments: Any, candidates: int = 5, fixed: dict[str, Any] | None = None, **keywords: Any
) -> CallPlan:
    """What `op(*arguments, **keywords)` would launch, and why each product gets its config. Print the result.

    It needs no GPU, and the tensors may be on the meta device. `fixed` sets fields of every candidate.
    """
    call, count = Call.of("plan", op, arguments, keywords), as_int(candidates, "candidates")
    ranked = {problem: ranked_configs(problem, fixed or {})[:count] for problem in call.launches()[1]}
    kernels, configs = call.launches({problem: each[0][1] for problem, each in ranked.items()} if fixed else None)
    if not kernels:
        raise ValueError("this call is empty, and launches nothing")

    def product(problem: MatmulProblem, config: MatmulConfig) -> Product:
        source = (
            "Chosen" if fixed else "Given" if keywords.get("config") else "Tuned" if tuned_config(problem) else "Chosen"
        )
        return Product(problem, config, source, {each: time_us for time_us, each in ranked[problem]})

    return CallPlan(tuple(kernel.name for kernel in kernels), tuple(map(product, configs, configs.values())))
