"""One traced kernel for one chip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import tilelang
import torch
from tilelang import tvm
from tilelang.transform import PassConfigKey
from tvm.tirx.analysis import undefined_vars

from tl_mma.lowering import seam
from tl_mma.lowering.lean import LEAN
from tl_mma.lowering.multiply import Plan
from tl_mma.lowering.targets import architecture_of, tvm_target
from tl_mma.runtime import amd, cache, nvidia
from tl_mma.runtime.devices import choose_chip, device_of, interceptor
from tl_mma.schedules import Chip


@dataclass(frozen=True)
class Recipe:
    """A prim_func that is known by its maker and arguments, so that the cache can serve it without tracing."""

    name: str
    arguments: str
    trace: Callable[[], Any] = field(repr=False)


class Kernel:
    """Call it with GPU tensors to launch it, or with CPU tensors to simulate it. Each product is made on first use."""

    def __init__(
        self,
        program: Any,
        chip: Chip,
        *,
        out_idx: list[int] | int | None = None,
        pass_configs: dict[str, Any] | None = None,
        compile_flags: list[str] | str | None = None,
        lean: bool = False,
    ) -> None:
        """`program` is a prim_func, or a `Recipe` for one."""
        self._program, self.chip, self._is_lean = program, chip, lean
        self._out_idx = [out_idx] if isinstance(out_idx, int) else out_idx
        self._library: Path | None = None
        self._given_configs = pass_configs or {}
        self._compile_flags = [compile_flags] if isinstance(compile_flags, str) else list(compile_flags or ())

    @property
    def is_ready(self) -> bool:
        """Whether it is one of the library's own."""
        return isinstance(self._program, Recipe)

    @cached_property
    def prim_func(self) -> Any:
        traced = self._program.trace() if self.is_ready else self._program
        names = [traced.buffer_map.get(each, each).name for each in traced.params]
        for name in {name for name in names if names.count(name) > 1}:  # the launch would pass one for the other
            raise ValueError(
                f"{names.count(name)} of the kernel's parameters are named `{name}`; a traced loop or assignment such "
                f"as `for {name} in (A, B)` renames them, so move it into a plain Python function"
            )
        traced = traced.with_attr(LEAN, self.is_ready) if self._is_lean else traced
        return traced if self._out_idx is None else traced.with_attr("tilelang_out_idx", self._out_idx)

    @property
    def name(self) -> str:
        return self._program.name if self.is_ready else str(self.prim_func.attrs["global_symbol"])

    def __call__(self, *arguments: Any) -> Any:
        if taker := interceptor.get():
            return taker.launch(self, arguments)
        device = device_of(arguments)
        choose_chip(device, self.chip)
        return self.simulate(*arguments) if device is None or device.type == "cpu" else self.launch(*arguments)

    def simulate(self, *arguments: Any) -> Any:
        """Run it on CPU tensors. Returns its `T.empty` outputs as a launch would."""
        from tl_mma import simulator  # only those who simulate pay for the import

        outputs = simulator.run(self.prim_func, arguments, self.chip.target, pass_configs=self._pass_configs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    @property  # before Python 3.12, a cached_property lets only one thread compile at a time
    def library(self) -> Path:
        """The shared library that launches it, compiled now unless the cache has it. This needs no GPU."""
        self._library = self._library or self._find_library()
        return self._library

    def _find_library(self) -> Path:
        program = self._program if self.is_ready else self._program.script(show_meta=True)
        identity = program, self.chip, self._out_idx, self._given_configs, self._compile_flags, self._is_lean
        return cache.library(self.name, identity, self.chip.target, lambda: (self.prim_func, self._compiler_configs))

    @cached_property
    def function(self) -> Callable[..., Any]:
        """The library's entry point. It launches on the tensors' GPU and leaves that GPU current."""
        return tvm.runtime.load_module(str(self.library)).main

    @cached_property
    def launch(self) -> Callable[..., Any]:
        """What runs it on GPU tensors, on their device's current stream."""
        function, outputs = self.function, len(self.output_buffers)
        inputs = None if self.is_ready else len(self.inputs)

        def launch(*arguments: Any) -> Any:
            if inputs not in (None, len(arguments)):
                raise TypeError(f"{self} takes {inputs} arguments, but got {len(arguments)}")
            anchor = next((each for each in arguments if isinstance(each, torch.Tensor)), None)
            anchor = torch.empty(0, device="cuda") if anchor is None else anchor
            with torch.cuda.device_of(anchor):
                results = function(*arguments, *[anchor] * bool(outputs))  # `T.empty` outputs are made beside it
            return tuple(results) if outputs > 1 else results

        return launch

    @cached_property
    def output_buffers(self) -> list[Any]:
        """Those of its `T.empty` outputs. The ready kernels have none."""
        if self.is_ready:
            return []
        indices = self.prim_func.attrs.get("tilelang_out_idx", ())
        return [self.prim_func.buffer_map[self.prim_func.params[int(index)]] for index in indices]

    @cached_property
    def inputs(self) -> list[Any]:
        """The buffer or variable of each argument."""
        declared = [self.prim_func.buffer_map.get(each, each) for each in self.prim_func.params]
        return [each for each in declared if not any(each.same_as(output) for output in self.output_buffers)]

    def empty_outputs(self, arguments: Sequence[Any]) -> Any:
        """What a launch would return, uninitialised. Sizes may be symbolic."""
        if not self.output_buffers:
            return None
        values: dict[Any, Any] = {}
        for declared, argument in zip(self.inputs, arguments, strict=True):
            is_tensor = isinstance(declared, tvm.tirx.Buffer)
            values.update(zip(declared.shape, argument.shape, strict=False) if is_tensor else [(declared, argument)])

        def size(extent: Any) -> Any:
            if isinstance(extent, tvm.tirx.Var):
                return values[extent]
            known = {each: tvm.tirx.const(int(values[each]), each.dtype) for each in undefined_vars(extent)}
            return int(tvm.arith.Analyzer().simplify(tvm.tirx.stmt_functor.substitute(extent, known)))

        beside = next((each for each in arguments if isinstance(each, torch.Tensor)), torch.empty(0, device="meta"))
        made = [beside.new_empty([*map(size, each.shape)], dtype=each.dtype.as_torch()) for each in self.output_buffers]
        return made[0] if len(made) == 1 else tuple(made)

    @property
    def source(self) -> str:
        """The CUDA or HIP C++."""
        return self._lowered[0]

    @property
    def multiplies(self) -> tuple[Plan, ...]:
        """The instruction, tiling and layouts that each distinct `tl_mma.mma` got."""
        return self._lowered[1]

    @cached_property
    def assembly(self) -> str:
        """The PTX, or AMD's ISA text."""
        vendor = amd if self.chip.is_amd else nvidia
        return vendor.assembly(self.source, architecture_of(self.chip.target), self._compiler_configs)

    @cached_property
    def binary(self) -> bytes:
        """The cubin, or AMD's code object."""
        if self.chip.is_amd:
            return amd.binary(self.assembly, self.chip.target)
        return nvidia.binary(self.source, architecture_of(self.chip.target), self._compiler_configs)

    @cached_property
    def disassembly(self) -> str:
        """The machine code in `binary`, with its register and stack use. AMD's ISA text is that already."""
        return self.assembly if self.chip.is_amd else nvidia.disassembly(self.binary)

    @property
    def _pass_configs(self) -> dict[str, Any]:
        return dict(self.prim_func.attrs.get("tilelang_pass_configs", {})) | self._given_configs

    @property
    def _compiler_configs(self) -> dict[str, Any]:
        flags = [*self.prim_func.attrs.get("tilelang_compile_flags", ()), *self._compile_flags]
        return self._pass_configs | ({PassConfigKey.TL_DEVICE_COMPILE_FLAGS: flags} if flags else {})

    @cached_property
    def _lowered(self) -> tuple[str, tuple[Plan, ...]]:
        target = tvm_target(self.chip.target)
        with target, tvm.transform.PassContext(3, config=self._pass_configs), seam.recording_plans() as plans:
            return tilelang.lower(self.prim_func, target=target).kernel_source, tuple(plans)

    def __repr__(self) -> str:
        return f"<kernel {self.name} for {self.chip}>"
