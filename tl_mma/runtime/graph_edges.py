"""Better edges for short kernels in a CUDA graph, where it is known exactly what runs before each.

A stream chains its kernels, and ours ask to start early. Both cost a decoding step time:

- Projections of one input, such as queries, keys and values, need not wait for each other. Each wait is about 2 us.
- Behind a kernel that never lets the next one start early, asking to costs 0.5 us.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from tl_mma.runtime.captured_graph import CapturedGraph, Node, has_edge_data

_MAX_RESULT_BYTES = 1 << 20  # a larger product fills the GPU by itself
_MAX_SIBLINGS = 8  # so do this many, and each new one is compared with them all


@dataclass(frozen=True)
class _Siblings:
    """Kernels that run side by side. Memory is by address, since a tensor that has been freed lends its to the next."""

    capture: int
    parents: frozenset[Node]
    nodes: frozenset[Node]
    read: tuple[range, ...]  # the first is the input that they share
    written: tuple[range, ...]

    def can_run_beside(self, other: "_Siblings") -> bool:
        pairs = *product(self.written, other.read + other.written), *product(self.read, other.written)
        return self.read[0] == other.read[0] and all(a.stop <= b.start or b.stop <= a.start for a, b in pairs)


_latest: ContextVar[_Siblings | None] = ContextVar("latest", default=None)


def with_better_edges(launch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`launch` must read only its arguments, and write only the tensor that it allocates and returns."""
    if not has_edge_data():
        return launch
    is_capturing = torch._C._cuda_isCurrentStreamCapturing
    return lambda *tensors: _captured(launch, tensors) if is_capturing() else launch(*tensors)


def _captured(launch: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
    stream = torch.cuda.current_stream(tensors[0].device).cuda_stream
    before = CapturedGraph(stream).last
    result = launch(*tensors)
    graph = CapturedGraph(stream)
    if result.nbytes <= _MAX_RESULT_BYTES and len(graph.last) == 1 and graph.parents(*graph.last).keys() == before:
        new = _Siblings(graph.number, before, graph.last, tuple(map(_memory, tensors)), (_memory(result),))
        _latest.set(_placed(graph, new, _latest.get()))
    return result


def _placed(graph: CapturedGraph, new: _Siblings, latest: _Siblings | None) -> _Siblings:
    """Give one new kernel its edges. Returns it with its siblings."""
    (node,) = new.nodes
    if latest and (latest.capture, latest.nodes) == (new.capture, new.parents):  # nothing has come between
        may_join = len(latest.nodes) < _MAX_SIBLINGS and new.can_run_beside(latest)
        if not may_join or not graph.set_parents(node, latest.parents):
            return new
        graph.add_last(latest.nodes)
        if graph.last != latest.nodes | new.nodes:  # another thread's kernel now waits for them only through this one
            graph.set_parents(node, latest.parents | new.parents)
            return new
        return replace(latest, nodes=graph.last, read=latest.read + new.read, written=latest.written + new.written)
    # A kernel that starts early itself is taken to let others do so too.
    if not any(edge for parent in new.parents for edge in graph.parents(parent).values()):
        graph.set_parents(node, new.parents)
    return new


def _memory(tensor: Tensor) -> range:
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
