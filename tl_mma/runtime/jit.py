"""Tracing a user's function for a chip: `jit`, `compile` and `simulate`."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial, update_wrapper
from typing import Any

import tilelang
from tilelang import tvm
from tilelang.jit import JITImpl
from tilelang.language.eager.ast import has_internal_prim_func

from tl_mma.language.target import known_target, tracing_for
from tl_mma.layouts.checks import as_int
from tl_mma.lowering.targets import tvm_target
from tl_mma.runtime.cache import tracing_lock
from tl_mma.runtime.devices import choose_chip, device_of
from tl_mma.runtime.kernel import Kernel, Recipe
from tl_mma.schedules import Chip, as_chip

# When tracing fails, TileLang logs the whole rewritten function above the error, which already has the user's line.
logging.getLogger("tilelang.language.eager.builder").addFilter(
    lambda record: known_target() is None or not record.getMessage().startswith("Failed to build prim_func")
)


class JitFunction:
    """A function under `@tl_mma.jit`. It is traced once for each chip and each set of compile-time arguments."""

    def __init__(self, function: Callable[..., Any], target: Any = None, **options: Any) -> None:
        inspect.signature(Kernel).bind(None, None, **options)
        if "target" in inspect.signature(function).parameters:
            raise ValueError(
                f"`{function.__name__}` has a parameter named `target`, which tl_mma.jit takes for itself; rename it, "
                "and read the chip with tl_mma.current_target()"
            )
        update_wrapper(self, function)
        self.function, self._options = function, options
        self.target = None if target is None else as_chip(target)
        self._tracers: dict[Chip, JITImpl] = {}  # TileLang's trace cache ignores the target
        self._kernels: dict[Any, Kernel] = {}

    def __call__(self, *arguments: Any, target: Any = None, **keywords: Any) -> Any:
        """Run the kernel or, if the function builds and returns a `@T.prim_func`, give that as a `Kernel`."""
        device = device_of((*arguments, *keywords.values()))
        chip = choose_chip(device, target or self.target)
        kernel, run_time_arguments = self.trace(chip, arguments, keywords)
        return kernel if run_time_arguments is None else kernel(*run_time_arguments)

    def trace(self, chip: Chip, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Kernel, Any]:
        """The kernel for this call, and the arguments to run it with; None if the function only builds a kernel."""
        if self._builds_ready_kernel:
            return self._ready_kernel(chip, arguments, keywords), None
        with tracing_lock:
            return self._trace_now(chip, arguments, keywords)

    @cached_property
    def _builds_ready_kernel(self) -> bool:
        """Our own functions depend only on their arguments and on source that the cache's keys cover."""
        return self.function.__module__.startswith("tl_mma.kernels.") and has_internal_prim_func(self.function)

    def _ready_kernel(self, chip: Chip, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Kernel:
        def trace() -> Any:
            with tracing_lock, tracing_for(chip):
                return self.function(*arguments, **keywords)

        key = chip, (arguments, *keywords.items())
        if key not in self._kernels:
            recipe = Recipe(self.function.__name__, repr((self.function.__module__, arguments, keywords)), trace)
            self._kernels[key] = Kernel(trace() if " at 0x" in recipe.arguments else recipe, chip, **self._options)
        return self._kernels[key]

    def _trace_now(self, chip: Chip, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Kernel, Any]:
        if chip not in self._tracers:
            self._tracers[chip] = tilelang.jit(self.function, target=tvm_target(chip.target))
        tracer = self._tracers[chip]
        with tracing_for(chip):
            mode = tracer.initialize_jit_mode(*arguments, **keywords)
            try:
                key, run_time_arguments = tracer.func.parse_args(*arguments, **keywords)
            except IndexError:  # TileLang reads each T.const from an axis that it takes to be there
                self._check_ranks(tracer, arguments, keywords)
                raise
            if (chip, key) not in self._kernels:
                self._kernels[chip, key] = Kernel(tracer.get_tir(*arguments, **keywords), chip, **self._options)
        return self._kernels[chip, key], run_time_arguments.values() if mode == "eager" else None

    def _check_ranks(self, tracer: JITImpl, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = tracer.func._argument_binder.bind(arguments, keywords)
        template = tracer.func.p1_cache.get(given.p1_key)
        for buffer in template.prim_func.buffer_map.values() if template else ():
            if (tensor := given.tensor_args.get(buffer.name)) is not None and tensor.ndim < len(buffer.shape):
                raise ValueError(
                    f"`{buffer.name}` has shape {tuple(tensor.shape)}, but `{self.function.__name__}` declares it with "
                    f"{len(buffer.shape)} axes; reshape it"
                ) from None


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`@tilelang.jit` with the target known while tracing. GPU tensors launch; CPU tensors with `target=` simulate.

    Options: `target`, and TileLang's `out_idx`, `pass_configs` and `compile_flags`. `lean=True` skips most of
    TileLang's simplifying passes.
    """
    return partial(jit, **options) if function is None else JitFunction(function, **options)


def _as_ours(kernel: Any) -> Any:
    """A function under `@tilelang.jit` as if it were under ours; anything else as it is."""
    if isinstance(kernel, JITImpl) and not hasattr(kernel, "tl_mma_function"):
        options = {name: getattr(kernel, name) for name in ("out_idx", "pass_configs", "compile_flags")}
        kernel.tl_mma_function = JitFunction(kernel.func.orig_func, **options)
    return kernel.tl_mma_function if isinstance(kernel, JITImpl) else kernel


def _trace(kernel: Any, chip: Chip, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Kernel, Any]:
    if isinstance(kernel, JitFunction):
        return kernel.trace(chip, arguments, keywords)
    if keywords:
        raise ValueError(
            f"{', '.join(keywords)} cannot be set on a kernel that is already traced; pass its jit function"
        )
    if isinstance(kernel, Kernel):
        if kernel.chip.target != chip.target:
            raise ValueError(f"{kernel} was traced for another target than {chip}; pass its jit function instead")
        return kernel, arguments
    if isinstance(kernel, tilelang.JITKernel):
        out_idx = None if "tilelang_out_idx" in kernel.prim_func.attrs else kernel.out_idx or None
        return Kernel(kernel.prim_func, chip, out_idx=out_idx, pass_configs=kernel.pass_configs), arguments
    if isinstance(kernel, tvm.tirx.PrimFunc):
        return Kernel(kernel, chip), arguments
    raise ValueError(
        f"{kernel!r} is not a kernel; pass a @T.prim_func, or a function under @tl_mma.jit or @tilelang.jit"
    )


def compile(kernel: Any, target: Any, *arguments: Any, **keywords: Any) -> Kernel:
    """Lower a prim_func, or a jit function with example arguments, for `target`. It needs no GPU."""
    compiled, _ = _trace(_as_ours(kernel), as_chip(target), arguments, keywords)
    compiled.source  # noqa: B018 - so that an illegal kernel is refused here
    return compiled


def simulate(kernel: Any, *arguments: Any, target: Any = None, num_sms: int | None = None, **keywords: Any) -> Any:
    """Run a kernel on CPU tensors as `target` would, with every check on. Raises `KernelFault`.

    Outputs are written in place, and `T.empty` outputs are returned. `num_sms` shrinks a persistent grid. For a jit
    function that builds a `@T.prim_func`, pass its own arguments by keyword, and the kernel's tensors by position.
    """
    device = device_of((*arguments, *keywords.values()))
    if device is not None and device.type != "cpu":
        raise ValueError(f"the tensors are on {device}, but the simulator runs on the CPU; pass tensor.cpu()")
    kernel = _as_ours(kernel)
    target = target or (kernel.chip if isinstance(kernel, Kernel) else getattr(kernel, "target", None))
    if target is None:
        raise ValueError('simulate needs the chip to model; pass target="sm_90a" or another')
    chip = as_chip(target)
    if num_sms is not None:
        if not isinstance(kernel, JitFunction):
            raise ValueError("num_sms cannot shrink a grid that is already traced; pass the kernel's jit function")
        chip = replace(chip, num_sms=as_int(num_sms, "num_sms"))
    builds = isinstance(kernel, JitFunction) and has_internal_prim_func(kernel.function)
    traced, run_time_arguments = _trace(kernel, chip, () if builds else arguments, keywords)
    return traced.simulate(*(arguments if run_time_arguments is None else run_time_arguments))
