"""Freeing a ring's stage with one arrival for a warpgroup, whose four warps multiply as one."""

from collections.abc import Sequence

import tilelang.language as T

from tl_mma.language.cluster import peer_rank
from tl_mma.language.trace import lane_index
from tl_mma.lowering import ptx
from tl_mma.lowering.emitter import Expr, bind, unsigned

BARRIER_BYTES = 8
_WARPS = 4


class WarpgroupRelease:
    """A narrow tile's steps wait for this, so it has no branch, and all that it can is worked out beforehand.

    A ring that has it must free every stage by it. One block's arrival may overtake another's from the lap before, and
    a barrier faults if they stand for different numbers of warps.
    """

    def __init__(self, first_barrier: Expr, stages: int, sharing_axes: Sequence[int], peers: int) -> None:
        peer = lane_index() * _WARPS + T.get_thread_binding() // 32 % _WARPS
        self._first_stage = bind(ptx.KEEP(T.Select(peer < peers, 0, stages)).astype("int32"), "first_freed")
        self._first_barrier, self._arrive = first_barrier, ptx.ARRIVE
        if peers > 1:
            at_peer = ptx.PEER_ADDRESS(first_barrier, peer_rank(sharing_axes, peer))
            self._first_barrier, self._arrive = bind(ptx.KEEP(at_peer), "peer_barrier"), ptx.ARRIVE_AT_PEER

    def emit(self, stage: Expr) -> None:
        """In every block that shares the stage. A stage of -1 is none."""
        self._arrive.emit(self._first_barrier + unsigned(stage * BARRIER_BYTES), stage >= self._first_stage)
