"""A thread's own asynchronous copy, which unlike TileLang's can tell L2 how long to keep the data."""

from typing import Any

import tilelang.language as T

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
    elements = 8 * _BYTES // T.dtype(source.dtype).bits
    pointers = T.access_ptr(destination, "w", elements), T.access_ptr(source, "r", elements)
    _COPY.emit(*pointers, T.Select(exists, _BYTES, 0), l2_policy(evict))
