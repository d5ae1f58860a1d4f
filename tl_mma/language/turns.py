"""Making the warpgroups of a role take turns, or one of them wait for the rest."""

from collections.abc import Iterator

import tilelang.language as T
from tvm.script.ir_builder import tirx as build

from tl_mma.language.control import handshake
from tl_mma.language.pipeline import Pipeline
from tl_mma.language.trace import Role, active_threads, current_trace, warp_index
from tl_mma.layouts.checks import as_int
from tl_mma.lowering.emitter import Expr, bind, when

_WARPGROUP = 128
_MOST_WARPGROUPS = 4
_BARRIERS = 16  # TileLang takes named barriers from the first upwards, so these come from the last downwards


def _warpgroups_of_role(what: str) -> tuple[Role, range]:
    trace = current_trace(what)
    threads = active_threads(trace)
    if trace.role is None or threads != trace.role.threads or len(threads) % _WARPGROUP:
        raise ValueError(
            f"{what} was made on threads {threads.start} to {threads.stop - 1}, but orders the warpgroups of a "
            f"role; make it at the top of a role whose threads are a multiple of {_WARPGROUP}"
        )
    if trace.role.teams > 1 and len(threads) > _WARPGROUP:
        raise ValueError(f"{what} was made in a role with teams, which would share its barriers; write a role for each")
    if len(threads) > _WARPGROUP and trace.role.ordered_by not in ("", what):
        raise ValueError(f"{what} was made in a role with {trace.role.ordered_by}, whose barriers it needs; drop one")
    trace.role.ordered_by = what
    return trace.role, range(threads.start // _WARPGROUP, threads.stop // _WARPGROUP)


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
        self._own = _barrier(group)
        self._next = _barrier(T.Select(group == last, first, group + 1))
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
        build.evaluate(T.sync_threads(self._own, 2 * _WARPGROUP))

    def _pass_on(self) -> None:
        build.evaluate(T.named_barrier_arrive(self._next, 2 * _WARPGROUP))


class HeadStart:
    """Holds a role's last warpgroup back while the others make a tile's last `steps` steps of a ring.

    They then store their rows while it multiplies, and start their next tile while it stores.
    """

    def __init__(self, ring: Pipeline, steps: int) -> None:
        if not isinstance(ring, Pipeline):
            raise TypeError(f"ring is {ring!r}, but must be the Pipeline that is consumed, as in HeadStart(ring, 3)")
        self._groups, self._ring = _warpgroups_of_role("HeadStart")[1], ring
        self._steps = min(as_int(steps, "the steps of a head start", 0), ring.stages - 1)

    @handshake
    def at(self, step: Expr, count: Expr) -> Iterator[None]:
        """Around the `consume()` of each of a tile's `count` steps."""
        if len(self._groups) == 1 or not self._steps:
            yield
            return
        barrier, threads = _barrier(self._groups[0]), len(self._groups) * _WARPGROUP
        # The last warpgroup holds one stage as it waits. With a short tile, the others could arrive twice meanwhile.
        is_last, is_long = warp_index() // 4 == self._groups[-1], count >= self._ring.stages
        with when(step == T.Select(T.And(is_last, is_long), count - T.min(self._steps, self._ring.depth - 1), -1)):
            build.evaluate(T.sync_threads(barrier, threads))
        yield
        with when(step == T.Select(T.And(T.Not(is_last), is_long), count - 1, -1)):
            build.evaluate(T.named_barrier_arrive(barrier, threads))


def can_sync_warpgroups() -> bool:
    """Whether the block is small enough for each warpgroup to have a barrier beside that of its turn."""
    return bool(T.get_thread_extent() <= _MOST_WARPGROUPS * _WARPGROUP)


def sync_warpgroup() -> None:
    """A barrier among the four warps of this thread's warpgroup."""
    role, group = current_trace("store").role, warp_index() // 4
    if role:
        group += role.team * (len(role.threads) // _WARPGROUP)
    build.evaluate(T.sync_threads(_barrier(_MOST_WARPGROUPS + group), _WARPGROUP))


def _barrier(warpgroup: Expr) -> Expr:
    return _BARRIERS - 1 - warpgroup
