"""The state that a kernel keeps for tensor memory: its allocation, and the barriers at which crews meet.

Multiplies and moves are lowered one at a time, and TileLang may yet add threads and move code between them. So they
name this state with the placeholders here, and one pass over the finished kernel supplies it.
"""

from collections.abc import Callable
from typing import Any

import tilelang.language as T
from tilelang import tvm
from tilelang.ir import get_stmt_span, set_stmt_span
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as build
from tvm.tirx.stmt_functor import ir_transform, post_order_visit

from tl_mma.lowering import ptx, tcgen05_ptx
from tl_mma.lowering.buffers import shared_address
from tl_mma.lowering.emitter import Expr, Instruction, bind, unsigned, when

tirx = tvm.tirx

# The address of the kernel's allocation. Operands: its columns and its CTA group.
BASE = Instruction("tmem_base", "", "n,n", "uint32")
# A barrier's address, and a wait for its next phase. Operands: a number that tells it from others, and its count.
BARRIER = Instruction("crew_barrier", "", "n,n", "uint32")
NEXT_PHASE = Instruction("crew_wait", "", "n,n")
# This thread has issued multiplies that nothing may wait for. Operands: those of a barrier that is its own.
LEFT_RUNNING = Instruction("left_running", "", "n,n")
_BARRIER_BYTES = 8


class _State:
    def __init__(self, columns: int, ctas: int, keys: list[tuple[int, ...]], drains: bool, in_cluster: bool) -> None:
        self.columns, self.ctas, self.keys, self.drains, self.in_cluster = columns, ctas, keys, drains, in_cluster
        self.base = tirx.Var("tmem_base", "uint32")
        # The word after the barriers receives the allocation's address.
        self.barriers = tirx.decl_buffer((len(keys) + 1,), "uint64", "crew_barriers", scope="shared.barrier")
        self.parities = tirx.decl_buffer((max(1, len(keys)),), "int32", "crew_parities", scope="local")
        self.last_barrier = tirx.decl_buffer((1,), "int32", "drain_barrier", scope="local")

    def address(self, index: Expr) -> Expr:
        return shared_address(self.barriers) + unsigned(index * _BARRIER_BYTES)

    def index(self, call: Any) -> int:
        return self.keys.index(_constants(call))

    def wait(self, index: int) -> None:
        wait = tcgen05_ptx.ACQUIRE_FROM_PEER if self.ctas == 2 else ptx.WAIT
        wait.emit(self.address(index), self.parities[index])
        build.buffer_store(self.parities, self.parities[index] ^ 1, [index])

    def synchronise(self, cluster: bool) -> None:
        tcgen05_ptx.FENCE_BEFORE_SYNC.emit()
        build.evaluate(T.cluster_sync() if cluster else T.sync_threads())
        tcgen05_ptx.FENCE_AFTER_SYNC.emit()

    def open(self, thread: Expr) -> None:
        build.buffer_store(self.last_barrier, -1, [0])
        for index, (_, count) in enumerate(self.keys):
            build.buffer_store(self.parities, 0, [index])
            with when(thread == 0):
                build.evaluate(tirx.ptx_init_barrier_thread_count(self.barriers[index], count))
        if self.ctas == 2:  # the pair allocates together, so both blocks must have started
            build.evaluate(tirx.call_intrin("handle", tirx.op.Op.get("tl.ptx_fence_barrier_init")))
            build.evaluate(T.cluster_sync())
        with when(bind(ptx.WARP_INDEX(thread // 32), "warp") == 0):
            tcgen05_ptx.allocate(self.ctas, self.columns).emit(self.address(len(self.keys)))
            tcgen05_ptx.relinquish(self.ctas).emit()  # other blocks on this SM may now allocate
        self.synchronise(cluster=self.ctas == 2)
        build.bind(unsigned(ptx.LOAD_WORD(self.address(len(self.keys)))), var=self.base)

    def close(self, thread: Expr) -> None:
        if self.drains:
            with when(self.last_barrier[0] >= 0):
                tcgen05_ptx.commit(self.ctas, multicast=False).emit(self.address(self.last_barrier[0]))
                ptx.WAIT.emit(self.address(self.last_barrier[0]), 0)
        ptx.SYNC_WARP.emit()
        self.synchronise(self.in_cluster)  # commits may arrive at other blocks' barriers
        with when(bind(ptx.WARP_INDEX(thread // 32), "warp") == 0):
            tcgen05_ptx.deallocate(self.ctas, self.columns).emit(self.base)


def _constants(call: Any) -> tuple[int, ...]:
    return tuple(int(operand) for operand in list(call.args)[3:])


def _statements(emit: Callable[[], None], span: Any = None) -> list[Any]:
    with IRBuilder() as builder, build.prim_func():
        emit()
    body = builder.get().body
    post_order_visit(body, lambda node: set_stmt_span(node, span) if isinstance(node, tirx.Stmt) else None)
    return tirx.stmt_list(body)


def supply_state(function: Any) -> Any:
    """Allocate tensor memory as a device function begins, free it as it ends, and fill in the placeholders."""
    found: dict[Instruction | None, dict[tuple[int, ...], None]] = {BASE: {}, BARRIER: {}, LEFT_RUNNING: {}}

    def note(call: Any) -> None:
        if (instruction := Instruction.of_call(call)) in found:
            found[instruction][_constants(call)] = None

    ir_transform(function.body, None, note, ["tirx.Call"])
    ((columns, ctas),) = found[BASE]
    keys = [*found[BARRIER], *found[LEFT_RUNNING]]
    state = _State(columns, ctas, keys, bool(found[LEFT_RUNNING]), "cluster_dims" in function.attrs)

    def rewrite(node: Any) -> Any:
        if isinstance(node, tirx.Call):
            instruction = Instruction.of_call(node)
            if instruction == BARRIER:
                return state.address(state.index(node))
            return state.base if instruction == BASE else None
        span = get_stmt_span(node)
        if isinstance(node, tirx.Evaluate):
            instruction = Instruction.of_call(node.value)
            if instruction == NEXT_PHASE:
                return tirx.SeqStmt(_statements(lambda: state.wait(state.index(node.value)), span))
            if instruction == LEFT_RUNNING:
                return tirx.BufferStore(state.last_barrier, state.index(node.value), [0])
        elif getattr(node.node, "thread_tag", "") == "threadIdx.x":
            thread = node.node.var
            body = [
                *map(tirx.AllocBuffer, (state.barriers, state.parities, state.last_barrier)),
                *_statements(lambda: state.open(thread), span),
                *tirx.stmt_list(node.body),
                *_statements(lambda: state.close(thread), span),
            ]
            return tirx.AttrStmt(node.node, node.attr_key, node.value, tirx.SeqStmt(body), span)
        return None

    return function.with_body(
        ir_transform(function.body, None, rewrite, ["tirx.Call", "tirx.Evaluate", "tirx.AttrStmt"])
    )
