"""A host function's allocations and launches, recorded once on tensors without data and then replayed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tl_mma.runtime.ahead import compile_side_by_side
from tl_mma.runtime.devices import intercepted_by
from tl_mma.runtime.graph_edges import with_better_edges
from tl_mma.runtime.kernel import Kernel

ALIGNMENT_BYTES = 16  # a plan holds for tensors whose addresses are the same modulo this

guards: Any = torch._C._dynamo.guards  # Inductor's code allocates and views by these, at a third of the usual cost
_aten = torch.ops.aten
_ALLOCATORS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}


@dataclass(frozen=True)
class Plan:
    """Straight-line Python: `lines` make `result` from the tensors named by `parameters`."""

    parameters: tuple[str, ...]
    lines: tuple[str, ...]
    result: str
    constants: dict[str, Any]
    kernels: dict[str, Kernel]
    device: torch.device

    def build(self) -> Callable[..., Any]:
        """The function that replays it. On a GPU, this compiles or loads the kernels."""
        on_gpu = self.device.type == "cuda"
        if on_gpu and len(self.kernels) > 1:
            compile_side_by_side(list(self.kernels.values()))
        namespace = self.constants | {
            name: (kernel.launch if kernel.output_buffers else kernel.function) if on_gpu else kernel.simulate
            for name, kernel in self.kernels.items()
        }
        namespace.update(
            view=guards._reinterpret_tensor, on_device=torch.cuda.device, current=torch.cuda.current_device
        )
        namespace["empty"] = guards._empty_strided_cuda if on_gpu else guards._empty_strided_cpu
        body = [*self.lines, f"return {self.result}"]
        if on_gpu and torch.cuda.device_count() > 1:
            index = self.device.index
            body = [f"if current() != {index}:", f" with on_device({index}):", *(f"  {line}" for line in body), *body]
        exec(_compiled("\n ".join([f"def replay({', '.join(self.parameters)}):", *body])), namespace)
        replay = namespace.pop("replay")
        return with_better_edges(replay) if on_gpu and not torch.version.hip and self._is_one_kernel else replay

    @property
    def _is_one_kernel(self) -> bool:
        """Whether it only allocates its result and launches one ready kernel, which then writes nothing else."""
        is_ready = [kernel.is_ready for kernel in self.kernels.values()] == [True]
        has_state = any(isinstance(each, torch.Tensor) for each in self.constants.values())
        return (
            is_ready and not has_state and len(self.lines) == 2 and self.lines[0].startswith(f"{self.result} = empty(")
        )


@lru_cache(maxsize=512)
def _compiled(source: str) -> CodeType:
    return compile(source, "<tl_mma plan>", "exec")


def span(tensor: torch.Tensor) -> int:
    """How many elements of memory lie from its first to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0


def laid_out_like(tensor: torch.Tensor, device: Any) -> torch.Tensor:
    """An uninitialised tensor with the same sizes, strides and alignment."""
    skipped = tensor.data_ptr() % ALIGNMENT_BYTES // tensor.element_size()
    memory = torch.empty(skipped + span(tensor), dtype=tensor.dtype, device=device)
    return memory.as_strided(tensor.shape, tensor.stride(), skipped)


class Recorder(TorchDispatchMode):
    """Sees every PyTorch op and kernel call. Views leave no line: each use is written as a view of its root."""

    chip = None

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.kernels: dict[str, Kernel] = {}
        self._roots: dict[tuple[int, torch.dtype], tuple[str, torch.Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds

    def root(self, tensor: torch.Tensor) -> str:
        """Name a tensor whose memory is new, or newly seen as its type."""
        name = f"t{len(self._roots)}"
        self._roots[_memory(tensor)] = name, tensor
        return name

    def text(self, value: Any) -> str:
        """The expression that gives `value` in a replay. Only names go into it, and never a caller's text."""
        if isinstance(value, list | tuple) and any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value)):
            return f"({''.join(f'{self.text(each)}, ' for each in value)})"
        if isinstance(value, torch.Tensor) and value.is_meta:
            name, root = self._roots[_memory(value)]
            layout = tuple(value.shape), value.stride(), value.storage_offset() - root.storage_offset()
            return name if layout == (root.shape, root.stride(), 0) else f"view({name}, {self._texts(layout)})"
        name = f"c{len(self.constants)}"
        self.constants[name] = self.device if isinstance(value, torch.device) and value.type == "meta" else value
        return name

    def _texts(self, values: Sequence[Any]) -> str:
        return ", ".join(map(self.text, values))

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = op(*arguments, **(keywords or {}))
        tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.is_meta]
        new = [each for each in tensors if _memory(each) not in self._roots]
        if op.overloadpacket in _ALLOCATORS and new:
            layout = self._texts([tuple(result.shape), result.stride(), result.dtype])
            self.lines.append(f"{self.root(result)} = empty({layout})")
        elif new or op._schema.is_mutable:
            named = "".join(f", {name}={self.text(value)}" for name, value in (keywords or {}).items())
            self._assign(result if new else None, f"{self.text(op)}({self._texts(arguments)}{named})")
        return result

    def launch(self, kernel: Kernel, arguments: Sequence[Any]) -> Any:
        name = f"kernel{len(self.kernels)}"
        self.kernels[name] = kernel
        call = f"{name}({self._texts(arguments)})"
        with torch._C._DisableTorchDispatch():
            result = kernel.empty_outputs(arguments)
        self._assign(result, call)
        return result

    def _assign(self, result: Any, call: str) -> None:
        names = ", ".join(self.root(each) for each in tree_leaves(result) if each is not None)
        self.lines.append(f"{names} = {call}" if names else call)


def _memory(tensor: torch.Tensor) -> tuple[int, torch.dtype]:
    return tensor.untyped_storage()._cdata, tensor.dtype


def record(function: Callable[..., Any], tensors: Sequence[torch.Tensor], device: torch.device) -> Plan:
    """What `function` does with a list of tensors like these on `device`. It may read layouts, but not values."""
    mode = Recorder(device)
    stand_ins = [laid_out_like(tensor, "meta") for tensor in tensors]
    parameters = tuple(map(mode.root, stand_ins))
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False), intercepted_by(mode), mode:
        result = function(stand_ins)
    returned = mode.text(result)
    return Plan(parameters, tuple(mode.lines), returned, mode.constants, mode.kernels, device)
