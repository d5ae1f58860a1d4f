"""Adding up the accumulators of blocks that split K, through each other's shared memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tilelang.language as T
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as build

from tl_mma.language.cluster import cluster_position, peer_rank
from tl_mma.language.trace import active_threads, assign, current_trace, lane_index, scope, variable, warp_index
from tl_mma.lowering import ptx
from tl_mma.lowering.buffers import pointer, shared_address
from tl_mma.lowering.emitter import Expr, Instruction, bind, unsigned, when
from tl_mma.schedules import MmaTiling

_SEND = Instruction(
    "send", "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1}, [%2];", "r,f*4,r"
)
_RECEIVE = Instruction("receive", "ld.shared.v4.f32 {%0}, [%1];", "=f*4,r")
_ADD = Instruction("add", "add.f32 %0, %0, %1;", "+f*1,f")
_EXPECT = Instruction("expect", "@%2 mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r,r,p")
_WAIT = Instruction(
    "wait", "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 %out, [%0], %1; // until true", "r,r"
)
_WARP_VECTOR_BYTES = 32 * 16  # four floats in each lane
_AXIS = 2


class ClusterSum:
    """Sums f32 fragments over the cluster's third axis, always in the same order. Make it before the tile loop.

    Warp w's rows are summed in block w mod the number of blocks, so that the blocks share the work that follows.
    """

    def __init__(self) -> None:
        self._trace = current_trace("ClusterSum")
        self._blocks = T.get_cluster_dims()[_AXIS]
        if self._blocks > 1:
            if self._trace.role and self._trace.role.teams > 1:
                raise ValueError("a ClusterSum serves one range of threads, not teams; write a role for each")
            self._threads = active_threads(self._trace)
            # In a warp's owner, its barrier says that the parts have come; in the others, that theirs has been read.
            self._barriers = IRBuilder.name("sum_barriers", T.alloc_cluster_barrier([1] * (len(self._threads) // 32)))
            self._parity = variable("sum_parity", 0)

    @contextmanager
    def owned(self, *fragments: Any, columns: Expr | None = None) -> Iterator[None]:
        """Sum accumulators' fragments in place, or their first `columns`. The body runs in the warps with the sums."""
        if self._blocks == 1:
            yield
            return
        vectors = [(fragment, place) for fragment in fragments for place in self._vectors(fragment)]
        if self._trace.tilings[fragments[0]].waves[1] > 1:
            columns = None  # the warps' columns differ
        blocks, warps, part_bytes = self._blocks, len(self._threads) // 32, len(vectors) * _WARP_VECTOR_BYTES
        parts = T.alloc_shared((T.ceildiv(warps, blocks) * (blocks - 1) * part_bytes,), "uint8")
        IRBuilder.name(f"parts_{self._threads.start}", parts)
        warp, lane = unsigned(warp_index() - self._threads.start // 32), lane_index()
        owner, position = warp % blocks, unsigned(cluster_position(_AXIS))
        barrier = bind(shared_address(self._barriers) + warp * 8, "sum_barrier")
        inbox = bind(shared_address(parts) + warp // blocks * (blocks - 1) * part_bytes + unsigned(lane * 16), "inbox")
        parity = bind(self._parity[0], "parity")
        assign(self._parity, parity ^ 1)

        with when(position != owner):
            rank = bind(peer_rank([_AXIS], owner.astype("int32")), "owner")
            part = (position + blocks - 1 - owner) % blocks
            to = bind(ptx.PEER_ADDRESS(inbox + part * part_bytes, rank), "outbox")
            to_barrier = bind(ptx.PEER_ADDRESS(barrier, rank), "owner_barrier")
            for number, (fragment, place) in enumerate(vectors):
                with when(columns is None or place[1] < columns):
                    _SEND.emit(to + number * _WARP_VECTOR_BYTES, pointer(fragment, place, 4), to_barrier)
            ptx.WAIT.emit(barrier, parity)

        with scope(build.If(position == owner)), scope(build.Then()):
            width = int(fragments[0].shape[1])
            sent_bytes = part_bytes if columns is None else part_bytes // width * T.min(width, (columns + 7) // 8 * 8)
            _EXPECT.emit(barrier, (blocks - 1) * sent_bytes, lane == 0)
            _WAIT.emit(barrier, parity)
            self._add_parts(vectors, inbox, part_bytes)
            ptx.SYNC_WARP.emit()
            at_sender = ptx.PEER_ADDRESS(barrier, peer_rank([_AXIS], lane))
            ptx.ARRIVE_AT_PEER.emit(at_sender, T.And(lane < blocks, unsigned(lane) != owner))
            self._trace.warps_apart = True
            yield
            self._trace.warps_apart = False

    def _vectors(self, fragment: Any) -> list[tuple[int, int]]:
        """Where each run of four registers starts, in the first thread's share of the fragment."""
        tiling: MmaTiling | None = self._trace.tilings.get(fragment)
        if tiling is None or fragment.dtype != T.float32:
            raise ValueError(f"{fragment} is not the f32 C of an earlier tl_mma.mma; pass acc.read()")
        rows, columns = tiling.wave_shape
        return [(row, column) for row in range(0, rows, tiling.atom.m) for column in range(0, columns, 8)]

    def _add_parts(self, vectors: list[tuple[Any, tuple[int, int]]], inbox: Expr, part_bytes: int) -> None:
        batch = min(len(vectors), 8)  # loads in flight
        incoming = IRBuilder.name("incoming", T.alloc_local((4 * batch,), "float32"))
        with build.serial(0, self._blocks - 1) as part:
            for first in range(0, len(vectors), batch):
                chosen = vectors[first : first + batch]
                for index in range(len(chosen)):
                    address = inbox + unsigned(part * part_bytes + (first + index) * _WARP_VECTOR_BYTES)
                    _RECEIVE.emit(pointer(incoming, (4 * index,), 4, "w"), address)
                for index, (fragment, (row, column)) in enumerate(chosen):
                    for value in range(4):
                        register = pointer(fragment, (row + value // 2 * 8, column + value % 2), 1, "rw")
                        _ADD.emit(register, incoming[4 * index + value])
