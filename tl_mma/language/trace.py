"""What the language remembers while one kernel is traced."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise
from typing import Any, Protocol

import tilelang.language as T
from tilelang import tvm
from tilelang.language.eager.builder import Builder, Frame
from tilelang.language.kernel import KernelLaunchFrame
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as build

from tl_mma.language.target import known_target
from tl_mma.layouts.checks import as_int, require_one_of
from tl_mma.lowering import ptx
from tl_mma.lowering.emitter import Expr, bind, when
from tl_mma.lowering.tmem_map import MemoryMap
from tl_mma.schedules import MmaTiling

tirx = tvm.tirx


class MultiplyWatcher(Protocol):
    """Something that holds memory until asynchronous multiplies have finished with it."""

    def on_issue(self) -> None: ...

    def on_wait(self, pending: int) -> None: ...


@dataclass
class Role:
    name: str
    threads: range
    leads_pair: bool = False  # it runs only in the first block of each pair
    depth: int = 0  # of the loops and branches around its body
    teams: int = 1  # of as many threads again, which run the same code under the numbers of `threads`
    team: Expr = 0
    ordered_by: str = ""  # the word that has the named barriers of its warpgroups
    at_exit: list[Callable[[], None]] = field(default_factory=list)


@dataclass
class LentStage:
    """Shared memory that stores may stage in."""

    address: Expr
    size_bytes: int
    shares: tuple[int, bool] | None = None

    def share_out(self, warp_bytes: int, by_warpgroup: bool) -> None:
        """A warp waits only for its own earlier stores, so each must give it the same part."""
        if self.shares not in (None, (warp_bytes, by_warpgroup)):
            raise ValueError(
                "stores in one lend() differ in tile size, type or storage order, so one could overwrite what the "
                "other has staged; give each its own lend()"
            )
        self.shares = warp_bytes, by_warpgroup


@dataclass
class Trace:
    launch: Any
    role: Role | None = None
    next_role_thread: int = 0
    spare_registers: int = 0  # given up by some roles and not taken by others
    tilings: dict[Any, MmaTiling] = field(default_factory=dict)  # by accumulator fragment
    holders: dict[Any, range] = field(default_factory=dict)  # the threads that multiply into each of those
    unfinished_operands: list[Any] = field(default_factory=list)  # shared buffers of multiplies not waited for
    idle_in: Any = None  # the scope of the last wait for all multiplies, if none has been issued since
    watchers: list[MultiplyWatcher] = field(default_factory=list)
    staging: dict[Any, Any] = field(default_factory=dict)
    lent: LentStage | None = None
    warps_apart: bool = False  # here only some warps of a warpgroup may be running
    tmem_tiles: list[Any] = field(default_factory=list)  # a view of each
    tmem_uses: list[Any] = field(default_factory=list)  # multiplies and moves
    memory: MemoryMap = field(default_factory=MemoryMap)  # as far as those uses settle it
    tiles_in_registers: set[Any] = field(default_factory=set)
    staged_operands: dict[Any, Any] = field(default_factory=dict)  # in tensor memory, for fragments as A and for scales


def current_trace(caller: str) -> Trace:
    builder, launch = Builder.current(), KernelLaunchFrame.Current()
    if builder is None or launch is None:
        raise ValueError(f"tl_mma.{caller} was called outside a kernel; call it inside `with T.Kernel(...)`")
    trace = getattr(builder, "tl_mma_trace", None)
    if trace is None or not trace.launch.same_as(launch):
        trace = builder.tl_mma_trace = Trace(launch)
    return trace


def scope(frame: Any) -> AbstractContextManager[Any]:
    """Open a TIR frame around user code, so that TileLang scopes that code's names and source lines to it."""
    return Builder.current().with_frame(frame)


def at_scope_exit(emit: Callable[[], None]) -> None:
    """Call `emit` as the last thing in the innermost open TIR scope."""

    class Closer(Frame):
        def __exit__(self, error_type: Any, *_: Any) -> None:
            if error_type is None:
                emit()

    Builder.current().enter_frame(Closer())


def caller_line() -> str:
    builder = Builder.current()
    return f"{builder.current_file}:{builder.current_line}"


def control_depth() -> int:
    """How many loops and branches are open inside the kernel."""
    kinds = (build.frame.ForFrame, build.frame.WhileFrame, build.frame.IfFrame)
    launch = KernelLaunchFrame.Current().frames
    return sum(isinstance(frame, kinds) and frame not in launch for frame in IRBuilder.current().frames)


def resolved(expr: Expr) -> Expr:
    """`expr` with the names that the kernel bound replaced by their values."""
    if not isinstance(expr, tirx.PrimExpr):
        return tirx.const(expr, "int32")
    values = {var: resolved(T.get_let_value(var)) for var in tirx.analysis.undefined_vars(expr) if T.has_let_value(var)}
    return tirx.stmt_functor.substitute(expr, values) if values else expr


def alignment(expr: Expr) -> int:
    """The largest number that `expr` is provably a multiple of; 0 if it is 0."""
    residues = tvm.arith.Analyzer().modular_set(resolved(expr))
    return math.gcd(residues.coeff, residues.base)


def is_multiple(expr: Expr, unit: Expr) -> bool:
    """Whether that can be proved. Of a run-time `unit`, `expr` must be written as a product with it."""
    if isinstance(unit, int):
        return alignment(expr) % unit == 0
    expr = resolved(expr)
    factors = (expr.a, expr.b) if isinstance(expr, tirx.Mul) else (expr,)
    return any(tvm.ir.structural_equal(factor, resolved(unit)) for factor in factors)


def open_conditions() -> Iterator[Expr]:
    """What each branch around this point says is true."""
    for frame, inner in pairwise(IRBuilder.current().frames):
        if isinstance(frame, build.frame.IfFrame):
            test = resolved(frame.condition)
            yield tirx.Not(test) if isinstance(inner, build.frame.ElseFrame) else test


def active_threads(trace: Trace) -> range:
    """The values of threadIdx.x that reach this point, as far as the open branches tell."""
    if trace.role and len(trace.role.threads) == 1:
        return trace.role.threads
    thread = T.get_thread_binding()
    analyzer = tvm.arith.Analyzer()
    analyzer.bind(thread, tvm.ir.Range(0, T.get_thread_extent()))
    condition = reduce(tirx.And, open_conditions(), tirx.const(True))
    with analyzer.constraint_scope(analyzer.simplify(condition)):
        bound = analyzer.const_int_bound(thread)
    return range(bound.min_value, bound.max_value + 1)


def running_team(trace: Trace) -> tuple[Expr, int]:
    """Which of the open role's teams this thread is in, and how many there are."""
    return (trace.role.team, trace.role.teams) if trace.role else (0, 1)


def as_count(value: Any, what: str, minimum: int = 1) -> Expr:
    """An integer that may be a run-time value. Only one that is not can be held to its `minimum`."""
    is_run_time = isinstance(value, tirx.PrimExpr) and not isinstance(value, tirx.IntImm) and "int" in str(value.dtype)
    return value if is_run_time else tirx.const(as_int(value, what, minimum), "int32")


def as_team(team: Expr, teams: int) -> Expr:
    if not isinstance(team, tirx.PrimExpr):
        require_one_of(team, range(teams), "the team")
    return team


def annotated_layout(trace: Trace, buffer: Any) -> Any:
    return (trace.launch.frames[-1].annotations or {}).get("layout_map", {}).get(buffer.data)


def warp_threads() -> int:
    chip = known_target()
    return chip.warp_threads if chip else 32


def warp_index() -> Expr:
    """The index of this thread's warp in the block."""
    thread, chip = T.get_thread_binding(), known_target()
    return thread // chip.warp_threads if chip and chip.is_amd else bind(ptx.WARP_INDEX(thread // 32), "warp")


def lane_index() -> Expr:
    return T.get_thread_binding() % warp_threads()


def variable(name: str, initial: Expr, dtype: str = "int32") -> Any:
    """A mutable scalar in each thread: read `v[0]`, and write with `assign`."""
    return IRBuilder.name(name, T.alloc_var(dtype, init=initial))


def computed_once(value: Expr, name: str) -> Expr:
    """`value` under a name. TileLang would otherwise copy the whole expression into every use."""
    return bind(variable(f"{name}_value", value, value.dtype)[0], name)


def when_unproved(condition: Expr) -> AbstractContextManager[None]:
    """`when`, for a condition that only the run decides. Pass after pass would otherwise try to prove it, with Z3."""
    return when(computed_once(condition, "holds"))


def assign(buffer: Any, value: Expr) -> None:
    build.buffer_store(buffer, value, [0])
