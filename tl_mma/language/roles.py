"""Warp specialisation: ranges of threads that run different code."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import tilelang.language as T
from tvm.script.ir_builder import tirx as build

from tl_mma.language.target import current_target
from tl_mma.language.tensor_memory import require_pairs
from tl_mma.language.trace import (
    Role,
    Trace,
    at_scope_exit,
    computed_once,
    control_depth,
    current_trace,
    scope,
    warp_index,
)
from tl_mma.layouts.checks import as_int, require_multiple, require_one_of
from tl_mma.lowering import ptx
from tl_mma.lowering.crews import leads_pair
from tl_mma.lowering.emitter import Expr
from tl_mma.lowering.teams import TEAMS

_WARPGROUP = 128
_REGISTERS_PER_SM = 65536


@contextmanager
def role(name: str, threads: int, registers: int | None = None, *, ctas: int = 1, teams: int = 1) -> Iterator[Expr]:
    """Run the body on the block's next `threads` threads. Roles take threads in the order in which they are written.

    `threads=1` elects one thread of a warp, which is all that TMA needs. `registers` sets each thread's budget, so that
    loading threads can give theirs to multiplying ones; such a role occupies whole warpgroups. With `ctas=2`
    the role's one thread runs only in the first block of each pair, and multiplies for both. Roles directly inside
    another share out its threads, and so its budget of registers.

    With `teams`, that many teams of `threads` each run one copy of the body, and it gives the number of the team. In
    it, all have the thread indices of the first, and their own fragments.
    """
    trace, chip = current_trace("role"), current_target()
    outer = trace.role
    if control_depth() != (outer.depth if outer else 0) or (outer and registers is not None):
        raise ValueError(
            f"role {name!r} is inside a loop, a branch or another role; put roles at the kernel's top level, or with "
            "no `registers` at the top of a role"
        )
    if outer and len(outer.threads) == threads == 1:
        yield 0
        return
    threads = as_int(threads, f"the number of threads in role {name!r}")
    if threads != 1:
        require_multiple(threads, chip.warp_threads, f"the number of threads in role {name!r}", "whole warps, or 1")
    if (teams := as_int(teams, f"teams of role {name!r}")) > 1:
        require_multiple(threads, _WARPGROUP, f"the number of threads in a team of role {name!r}", "whole warpgroups")
    if (outer and max(teams, outer.teams) > 1) or (teams > 1 and chip.target != "sm_90a"):
        raise ValueError(
            f"role {name!r} needs teams inside or around another role, or on {chip}; write a role for each"
        )
    require_one_of(ctas, (1, 2), f"ctas of role {name!r}")
    if ctas == 2:
        require_pairs(f"role {name!r}")
        require_one_of(threads, (1,), f"the number of threads in role {name!r}, which has ctas=2,")
    if not chip.has_clusters:
        registers = None  # only Hopper and Blackwell can move registers between warps
    unit = _WARPGROUP if registers is not None or threads % _WARPGROUP == 0 else chip.warp_threads
    start = T.ceildiv(trace.next_role_thread, unit).value * unit
    stop = start + T.ceildiv(threads, unit).value * unit * teams
    if outer and stop > outer.threads.stop:
        raise ValueError(f"role {name!r} needs threads up to {stop - 1}, but role {outer.name!r} has {outer.threads}")
    if stop > T.get_thread_extent():
        raise ValueError(
            f"role {name!r} needs threads {start} to {stop - 1}, but the block has {T.get_thread_extent()}; pass "
            f"threads={stop} to T.Kernel"
        )

    if start == 0 and not outer:
        at_scope_exit(lambda: _check_register_budget(trace))

    thread = T.get_thread_binding()
    with ExitStack() as scopes:

        def only_if(condition: object) -> None:
            scopes.enter_context(scope(build.If(condition)))
            scopes.enter_context(scope(build.Then()))

        scopes.enter_context(scope(T.attr(0, "warp_specialize", 1)))  # TileLang then leaves the roles to us
        only_if(T.And(thread >= start, thread < stop))
        if registers is not None:
            _set_registers(trace, name, registers, stop - start)
        if ctas == 2:
            only_if(leads_pair())
        team: Expr = 0
        if teams > 1:
            team = computed_once((warp_index() - start // 32) // (threads // 32), "team")
            scopes.enter_context(scope(T.attr(start, TEAMS, threads)))
        if threads == 1:
            only_if(warp_index() == start // chip.warp_threads)
            only_if(ptx.ELECT() if chip.has_clusters else thread == start)
        elif start + threads < stop:
            only_if(thread < start + threads)
        trace.role = Role(name, range(start, start + threads), leads_pair=ctas == 2, depth=control_depth())
        trace.role.teams, trace.role.team, trace.next_role_thread = teams, team, start
        yield team
        for emit in trace.role.at_exit:
            emit()
        trace.role, trace.next_role_thread = outer, stop
        trace.unfinished_operands.clear()


def _set_registers(trace: Trace, name: str, registers: int, threads: int) -> None:
    require_one_of(registers, range(24, 257, 8), f"registers of role {name!r}")
    at_launch = min(_REGISTERS_PER_SM // T.get_thread_extent() // 8 * 8, 248)
    trace.spare_registers += (at_launch - registers) * threads
    ptx.set_registers(registers, grow=registers > at_launch).emit()


def _check_register_budget(trace: Trace) -> None:
    if trace.spare_registers < 0:  # the threads that ask for more would wait for ever
        raise ValueError(
            f"the roles ask for {-trace.spare_registers} more registers than the block is launched with; lower some "
            "role's `registers` (40 and 232 suit one loading and two multiplying warpgroups)"
        )
