"""Making the warpgroups of a role take turns."""

from collections.abc import Iterator

import tilelang.language as T
from tvm.script.ir_builder import tirx as build

from tl_mma.language.control import handshake
from tl_mma.language.trace import active_threads, current_trace, warp_index
from tl_mma.lowering.emitter import Expr, bind, when

_WARPGROUP = 128
_MOST_WARPGROUPS = 4
_BARRIERS = 16  # TileLang takes named barriers from the first upwards, so these come from the last downwards


class Turns:
    """Lets the warpgroups of a role through `take()` one at a time, round and round, starting with the first.

    With the multiplies issued inside, one warpgroup has the tensor cores while the others work on their results.
    Every warpgroup must take the same number of turns.
    """

    def __init__(self) -> None:
        trace = current_trace("Turns")
        threads = active_threads(trace)
        if trace.role is None or threads != trace.role.threads or len(threads) % _WARPGROUP:
            raise ValueError(
                f"Turns was made on threads {threads.start} to {threads.stop - 1}, but orders the warpgroups of a "
                f"role; make it at the top of a role whose threads are a multiple of {_WARPGROUP}"
            )
        self._groups = len(threads) // _WARPGROUP
        if self._groups == 1:
            return
        if trace.role.teams > 1:
            raise ValueError(
                "Turns was made in a role with teams, which would share its barriers; write a role for each"
            )
        first, last = threads.start // _WARPGROUP, threads.stop // _WARPGROUP - 1
        group = bind(warp_index() // 4, "warpgroup")
        self._own = _barrier(group)
        self._next = _barrier(T.Select(group == last, first, group + 1))
        with when(group == last):
            self._pass_on()

        def collect_last_turn() -> None:
            with when(group == first):
                self._wait()

        trace.role.at_exit.append(collect_last_turn)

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
