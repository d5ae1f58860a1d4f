"""What our instructions need from the whole kernel, once TileLang has lowered it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import tilelang.language as T
from tilelang import tvm
from tilelang.ir import get_stmt_span
from tilelang.transform import MergeIfStmt
from tvm.tirx.stmt_functor import ir_transform

from tl_mma.lowering import ptx
from tl_mma.lowering.emitter import Instruction, wrappers

tirx = tvm.tirx

_SWIZZLE_PERIOD_BYTES = 1024
_ROLE = "warp_specialize"
_ALIGNMENTS = "tl.smem_alignment_map"
_FINISHED = "tl_mma.finished"
_PREFETCH_MAP = "tl.prefetch_tma_descriptor"
_TMA_LOADS = ("tl.tma_load", "tl.tma_load_multicast", "tl.tma_load_im2col", "tl.tma_load_gather4")


@dataclass
class Survey:
    """What one kernel does with our instructions and with shared memory."""

    instructions: dict[Instruction, None] = field(default_factory=dict)
    addressed: set[str] = field(default_factory=set)  # names of the buffers that may hold swizzled tiles
    thread_writes: Counter[Any] = field(default_factory=Counter)  # by buffer variable
    has_roles: bool = False
    waits_for_previous_grid: bool = False

    @classmethod
    def of(cls, function: Any) -> "Survey":
        survey = cls()
        ir_transform(function.body, None, survey._note, ["tirx.Call", "tirx.BufferStore", "tirx.AttrStmt"])
        return survey

    @property
    def orders_its_own_memory(self) -> bool:
        """TileLang overlays buffers whose uses do not overlap in the text, but these overlap in time."""
        return self.has_roles or ptx.SHARED_ADDRESS in self.instructions

    def _note(self, node: Any) -> None:
        if isinstance(node, tirx.BufferStore):
            self.thread_writes[node.buffer.data] += 1
        elif isinstance(node, tirx.AttrStmt):
            self.has_roles |= node.attr_key == _ROLE
        elif instruction := Instruction.of_call(node):
            self.instructions[instruction] = None
            if instruction in (ptx.SHARED_ADDRESS, ptx.OPERAND_ADDRESS):
                buffer = _pointee(node.args[3])
                if instruction == ptx.OPERAND_ADDRESS or buffer.type_annotation.storage_scope == "shared.dyn":
                    self.addressed.add(buffer.name)
                self.thread_writes[_written_through(node.args[3])] -= 1
        elif (name := getattr(node.op, "name", "")) in _TMA_LOADS:
            self.thread_writes.subtract(map(_written_through, node.args))
        elif name == "tl.pdl_sync":
            self.waits_for_previous_grid = True
        else:
            self.thread_writes[_written_through(node)] += 1


def _pointee(pointer: Any) -> Any:
    return pointer.args[1]


def _written_through(node: Any) -> Any:
    """The variable of the buffer that this node is a writable pointer into, or None."""
    name = getattr(getattr(node, "op", None), "name", "")
    if name == "tirx.tvm_access_ptr" and int(node.args[4]) & 2:
        return _pointee(node)
    return _element_at(node).buffer.data if name == "tirx.address_of" else None


def _element_at(address: Any) -> Any:
    """TileLang takes the element of an `address_of` for a load, and guards it unless it is provably in its tensor."""
    element = address.args[0]
    while isinstance(element, tirx.Call):
        element = element.args[1]
    return element


def finish_kernel(function: Any, survey: Survey) -> Any:
    """Add fences, alignment and the instructions' wrappers to a device function."""
    has_wgmma = any(instruction.name == "wgmma" for instruction in survey.instructions)
    warp = tirx.Var("warp", "int32")

    def prologue(thread_index: Any) -> Iterator[Any]:
        if ptx.WARP_INDEX in survey.instructions:  # one shuffle for the kernel, not one in every loop
            yield tirx.Bind(warp, ptx.WARP_INDEX(thread_index // 32))
        if "cluster_dims" in function.attrs and not survey.waits_for_previous_grid:
            yield tirx.Evaluate(T.pdl_sync())  # TileLang starts every cluster launch before the last kernel ends

    def rewrite(node: Any) -> Any:
        if isinstance(node, tirx.Call):
            if getattr(node.op, "name", "") == "tirx.address_of" and isinstance(node.args[0], tirx.Call):
                return tirx.Call(node.dtype, node.op, [_element_at(node)])
            instruction = Instruction.of_call(node)
            if instruction == ptx.SHARED_ADDRESS:  # neither a read nor a write, to the pass that adds barriers
                return instruction(tirx.Call("handle", node.args[3].op, [*list(node.args[3].args)[:4], 0]))
            if instruction != ptx.WARP_INDEX:
                return None
            return warp if survey.has_roles else _in_warps(node.args[3], warp)
        if isinstance(node, tirx.SeqStmt):
            return _chain_roles(node) if survey.has_roles else None
        if isinstance(node, tirx.AttrStmt):
            if getattr(node.node, "thread_tag", "") != "threadIdx.x":
                return None
            body = _sequence(*prologue(node.node.var), node.body)
            return tirx.AttrStmt(node.node, node.attr_key, node.value, body, get_stmt_span(node))
        instruction = Instruction.of_call(getattr(node, "value", None))  # a sequence of one comes as that statement
        if instruction == ptx.OPERAND_ADDRESS and survey.thread_writes[_pointee(node.value.args[3])] > 0:
            # Threads write through the generic proxy, and tensor cores read through the asynchronous one.
            return _sequence(tirx.Evaluate(ptx.FENCE_ASYNC(), get_stmt_span(node)), node)
        if instruction and instruction.name in ("wgmma_wait", "wgmma_commit", "pin") and not has_wgmma:
            return tirx.Evaluate(0)  # a wait that was traced before the family was known
        return None

    if survey.has_roles:  # TileLang has given each statement of a role its own copy of the role's condition
        function = MergeIfStmt()(tvm.IRModule({"kernel": function}))["kernel"]
    kinds = ["tirx.Call", "tirx.Bind", "tirx.Evaluate", "tirx.AttrStmt", "tirx.SeqStmt"]
    body = ir_transform(function.body, None, rewrite, kinds)
    function = function.with_body(body)
    source = wrappers(Survey.of(function).instructions)
    alignments = dict(function.attrs.get(_ALIGNMENTS, {}))
    alignments |= {name: tirx.IntImm("int32", _SWIZZLE_PERIOD_BYTES) for name in sorted(survey.addressed)}
    body = tirx.AttrStmt(0, "pragma_import_c", tirx.StringImm(source), body)
    return function.with_body(body).with_attr({_ALIGNMENTS: alignments, _FINISHED: True})


def relax_first_cluster_sync(function: Any) -> Any:
    """Drop the GPU-wide fence from the sync after barriers are initialised, which have a fence of their own.

    TileLang's passes know only their own sync, so this must come after them.
    """

    def rewrite(sequence: Any) -> Any:
        statements = tirx.stmt_list(sequence)
        for index, (fence, sync) in enumerate(pairwise(statements), 1):
            is_pair = (_called(fence), _called(sync)) == ("tl.ptx_fence_barrier_init", "tirx.tvm_storage_sync")
            if is_pair and sync.value.args[0].value == "cluster":
                calls = T.sync_threads(), T.cluster_arrive_relaxed(), T.cluster_wait()
                relaxed = [tirx.Evaluate(call, get_stmt_span(sync)) for call in calls]
                return _sequence(*statements[:index], *relaxed, *statements[index + 1 :])
        return None

    if _FINISHED not in function.attrs or "cluster_dims" not in function.attrs:
        return function
    return function.with_body(ir_transform(function.body, None, rewrite, ["tirx.SeqStmt"]))


def prefetch_maps_apart(function: Any) -> Any:
    """Have the last warp prefetch the tensor maps. The first would do so before the barriers that all wait for."""
    threads = []

    def note(node: Any) -> None:
        if getattr(node, "attr_key", "") == "thread_extent" and node.node.thread_tag == "threadIdx.x":
            threads.append(node.node.var == node.value - 1)

    def rewrite(node: Any) -> Any:
        if isinstance(node, tirx.IfThenElse) and _called(tirx.stmt_list(node.then_case)[0]) == _PREFETCH_MAP:
            return tirx.IfThenElse(tvm.runtime.convert(threads[0]), node.then_case, None, get_stmt_span(node))
        return None

    if _FINISHED not in function.attrs:
        return function
    return function.with_body(ir_transform(function.body, note, rewrite, ["tirx.AttrStmt", "tirx.IfThenElse"]))


def _called(statement: Any) -> str:
    return getattr(getattr(getattr(statement, "value", None), "op", None), "name", "")


def _chain_roles(sequence: Any) -> Any:
    """Adjacent roles as one if-else. As separate statements they could get a block-wide barrier between them."""

    def is_role(node: Any) -> bool:
        return getattr(node, "attr_key", "") == _ROLE and isinstance(node.body, tirx.IfThenElse)

    statements: list[Any] = []
    for node in reversed(sequence.seq):
        if statements and is_role(node) and is_role(statements[-1]) and node.body.else_case is None:
            branch = tirx.IfThenElse(node.body.condition, node.body.then_case, statements.pop().body)
            node = tirx.AttrStmt(node.node, _ROLE, node.value, branch, get_stmt_span(node))
        statements.append(node)
    return _sequence(*reversed(statements))


def _in_warps(index: Any, warp: Any) -> Any:
    """A warp's index in terms of `warp`. TileLang renumbers the threads of a kernel that it adds loading threads to."""
    threads = dict.fromkeys(tirx.analysis.undefined_vars(index), warp * 32)
    return tvm.arith.Analyzer().simplify(tirx.stmt_functor.substitute(index, threads))


def _sequence(*statements: Any) -> Any:
    return tirx.stmt_seq(*(each for part in statements for each in tirx.stmt_list(part)))
