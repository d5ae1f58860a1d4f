"""A thread's own asynchronous copy, which unlike TileLang's can tell L2 how long to keep the data."""

from typing import Any

import tilelang.language as T
from tilelang import tvm

from tl_mma.language.target import current_target
from tl_mma.language.tensors import strides
from tl_mma.language.tma import l2_policy
from tl_mma.lowering.emitter import Expr, Instruction

_BYTES = 16
_COPY = Instruction(
    "copy_hinted", "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;", "s,l,r,l"
)


def copy_async(source: Any, destination: Any, exists: Expr = True, *, evict: str = "normal") -> None:
    """Start to copy 16 bytes from an element of a global tensor to one of a shared buffer, or zeros unless it `exists`.

    It needs an NVIDIA chip. `T.ptx_commit_group` and `T.ptx_wait_group` wait for it.
    """
    if current_target().is_amd:
        raise ValueError(f"copy_async needs an NVIDIA chip, but the target is {current_target()}; use T.copy")
    for name, element in ("source", source), ("destination", destination):
        if not isinstance(element, tvm.tirx.BufferLoad):
            raise TypeError(f"copy_async's {name} is {element}, but must be the first element to copy, as in A[i, j]")
    elements = 8 * _BYTES // T.dtype(source.dtype).bits
    # By offset: given the element, TileLang would skip a copy from outside the tensor, and its zeros with it.
    axes = zip(source.indices, strides(source.buffer), strict=True)
    offset = sum(T.cast(index, "int64") * stride for index, stride in axes)
    address = source.buffer.access_ptr("r", offset=offset, extent=elements)
    _COPY.emit(T.access_ptr(destination, "w", elements), address, T.Select(exists, _BYTES, 0), l2_policy(evict))
