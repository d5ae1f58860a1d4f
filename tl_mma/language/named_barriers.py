"""The named barriers of a block's warpgroups. They count down from the last, as TileLang's count up from the first."""

import tilelang.language as T
from tvm.script.ir_builder import tirx as build

from tl_mma.language.trace import current_trace, warp_index
from tl_mma.lowering.emitter import Expr

WARPGROUP = 128
_MOST_WARPGROUPS = 4
_BARRIERS = 16


def barrier_of(warpgroup: Expr) -> Expr:
    """The one at which it waits for other warpgroups."""
    return _BARRIERS - 1 - warpgroup


def can_sync_warpgroups() -> bool:
    """Whether the block is small enough for each warpgroup to have a barrier beside that of its turn."""
    return bool(T.get_thread_extent() <= _MOST_WARPGROUPS * WARPGROUP)


def sync_warpgroup() -> None:
    """A barrier among the four warps of this thread's warpgroup."""
    role, group = current_trace("store").role, warp_index() // 4
    if role:
        group += role.team * (len(role.threads) // WARPGROUP)
    build.evaluate(T.sync_threads(barrier_of(_MOST_WARPGROUPS + group), WARPGROUP))
