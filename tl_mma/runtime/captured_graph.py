"""The CUDA graph that a stream is being captured into. PyTorch does not expose its edges, so this asks the driver."""

import ctypes
from collections.abc import Collection
from ctypes import POINTER, byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

Node = int

_ACTIVE = 1  # a CUstreamCaptureStatus
_ADD = 0  # CU_STREAM_ADD_CAPTURE_DEPENDENCIES


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def has_edge_data() -> bool:
    """Whether the driver has the calls used here, which all came with CUDA 12.3."""
    return hasattr(_driver(), "cuStreamGetCaptureInfo_v3")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status} while a graph was being captured")


def _array(nodes: Collection[Node]) -> Any:
    return (c_void_p * len(nodes))(*nodes)


class CapturedGraph:
    """The capture on a stream as it stands now. `last` is the nodes that the stream's next work will wait for."""

    def __init__(self, stream: int) -> None:
        self._stream, self._graph = c_void_p(stream), c_void_p()
        self._read()

    def _read(self) -> None:
        status, number, nodes, edges, count = c_int(), c_uint64(), POINTER(c_void_p)(), c_void_p(), c_size_t()
        outputs = status, number, self._graph, nodes, edges, count
        _call("cuStreamGetCaptureInfo_v3", self._stream, *map(byref, outputs))
        self.number = number.value
        self.last: frozenset[Node] = frozenset(nodes[: count.value] if status.value == _ACTIVE else ())

    def parents(self, node: Node) -> dict[Node, int]:
        """What `node` waits for, with each edge's eight bytes. Those are zero unless it may start early."""
        count = c_size_t()
        _call("cuGraphNodeGetDependencies_v2", c_void_p(node), None, None, byref(count))
        nodes, edges = (c_void_p * count.value)(), (c_uint64 * count.value)()
        if count.value:
            _call("cuGraphNodeGetDependencies_v2", c_void_p(node), nodes, edges, byref(count))
        return dict(zip(nodes, edges, strict=True))

    def set_parents(self, node: Node, parents: frozenset[Node]) -> bool:
        """Have `node` wait until these have finished, and for nothing else. False if nothing could be changed.

        A graph's edges cannot be removed once any library has called `cudaMallocAsync` in it.
        """
        if old := self.parents(node):
            ends, edges = (_array(old), _array([node] * len(old))), (c_uint64 * len(old))(*old.values())
            if _driver().cuGraphRemoveDependencies_v2(self._graph, *ends, edges, c_size_t(len(old))):
                return False
        for parent in parents:
            _call("cuGraphAddDependencies_v2", self._graph, _array([parent]), _array([node]), None, c_size_t(1))
        return True

    def add_last(self, nodes: frozenset[Node]) -> None:
        """Have the stream's next work wait for these too."""
        _call("cuStreamUpdateCaptureDependencies_v2", self._stream, _array(nodes), None, c_size_t(len(nodes)), _ADD)
        self._read()
