"""Making the warpgroups of a role take turns, or one of them wait for the rest."""

from collections.abc import Iterator

import tilelang.language as T
from tilelang import tvm
from tvm.script.ir_builder import tirx as build

from tl_mma.language.control import handshake
from tl_mma.language.named_barriers import WARPGROUP, barrier_of
from tl_mma.language.pipeline import Pipeline
from tl_mma.language.trace import Role, active_threads, as_count, assign, current_trace, scope, variable, warp_index
from tl_mma.lowering.emitter import Expr, bind, when


def _warpgroups_of_role(what: str) -> tuple[Role, range]:
    trace = current_trace(what)
    threads = active_threads(trace)
    if trace.role is None or threads != trace.role.threads or len(threads) % WARPGROUP:
        raise ValueError(
            f"{what} was made on threads {threads.start} to {threads.stop - 1}, but orders the warpgroups of a "
            f"role; make it at the top of a role whose threads are a multiple of {WARPGROUP}"
        )
    if trace.role.teams > 1 and len(threads) > WARPGROUP:
        raise ValueError(f"{what} was made in a role with teams, which would share its barriers; write a role for each")
    if len(threads) > WARPGROUP and trace.role.ordered_by not in ("", what):
        raise ValueError(f"{what} was made in a role with {trace.role.ordered_by}, whose barriers it needs; drop one")
    trace.role.ordered_by = what
    return trace.role, range(threads.start // WARPGROUP, threads.stop // WARPGROUP)


class Turns:
    """Lets the warpgroups of a role through `take()` one at a time, round and round, starting with the first.

    With the multiplies issued inside, one warpgroup has the tensor cores while the others work on their results.
    Every warpgroup must take the same number of turns.
    """

    def __init__(self) -> None:
        role, groups = _warpgroups_of_role("Turns")
        self._groups, first, last = len(groups), groups[0], groups[-1]
        if self._groups == 1:
            return
        group = bind(warp_index() // 4, "warpgroup")
        self._own = barrier_of(group)
        self._next = barrier_of(T.Select(group == last, first, group + 1))
        with when(group == last):
            self._pass_on()

        def collect_last_turn() -> None:
            with when(group == first):
                self._wait()

        role.at_exit.append(collect_last_turn)

    @handshake
    def take(self) -> Iterator[None]:
        """Wait until the warpgroup before has left its turn."""
        if self._groups > 1:
            self._wait()
        yield
        if self._groups > 1:
            self._pass_on()

    def _wait(self) -> None:
        build.evaluate(T.sync_threads(self._own, 2 * WARPGROUP))

    def _pass_on(self) -> None:
        build.evaluate(T.named_barrier_arrive(self._next, 2 * WARPGROUP))


class HeadStart:
    """Holds a role's last warpgroup back while the others make a tile's last `steps` steps of a ring.

    They then store their rows while it multiplies, and start their next tile while it stores.
    """

    def __init__(self, ring: Pipeline, steps: Expr) -> None:
        if not isinstance(ring, Pipeline):
            raise TypeError(f"ring is {ring!r}, but must be the Pipeline that is consumed, as in HeadStart(ring, 3)")
        self._groups, self._ring = _warpgroups_of_role("HeadStart")[1], ring
        self._steps = as_count(steps, "the steps of a head start", 0)

    def runs(self, count: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Around the loop over a tile's `count` steps. Gives the first and the end of each run of them.

        The last warpgroup waits between its two runs, so no step has to ask whether it should.
        """
        if len(self._groups) == 1 or self._ring.stages == 1 or tvm.ir.structural_equal(self._steps, T.int32(0)):
            yield 0, count
            return
        barrier, threads = barrier_of(self._groups[0]), len(self._groups) * WARPGROUP
        # The last warpgroup holds one stage as it waits. With a short tile, the others could arrive twice meanwhile.
        steps = T.min(self._steps, self._ring.depth - 1)
        is_last, is_long = warp_index() // 4 == self._groups[-1], T.And(count >= self._ring.stages, steps > 0)
        held_back = T.Select(T.And(is_last, is_long), steps, 0)
        first, end = variable("first_step", 0), variable("end_step", count - held_back)
        with scope(build.While(first[0] < count)):
            yield bind(first[0], "first"), bind(end[0], "end")
            with when(end[0] < count):
                build.evaluate(T.sync_threads(barrier, threads))
            assign(first, end[0])
            assign(end, count)
        with when(T.And(T.Not(is_last), is_long)):
            build.evaluate(T.named_barrier_arrive(barrier, threads))
