"""Barriers that count warps (named, cluster and grid), and fences."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from ..faults import KernelFault, spell_ranges
from .machine import Block, Cluster
from .threads import WARPGROUP_THREADS, Group, operation
from .values import Array, Value

NAMED_BARRIERS = 16
REGISTERS_PER_BLOCK = 65536


@dataclass
class Meeting:
    """One use of a barrier, from its first arrival to its last."""

    name: str
    expected_warps: int | None  # None: every warp that has not exited
    knowledge: Array
    arrived: list[int] = field(default_factory=list)
    done: bool = False


def _settle(block: Block, number: int) -> None:
    meeting = block.meetings[number]
    if len(meeting.arrived) >= (meeting.expected_warps or block.live_warps):
        meeting.done = True
        del block.meetings[number]


def _settle_cluster(cluster: Cluster) -> None:
    meeting = cluster.meeting
    if meeting and not _absent_from_cluster(cluster, meeting):
        meeting.done = True
        cluster.meeting = None


def _live_warps(block: Block) -> set[int]:
    return set((np.flatnonzero(block.alive) // block.chip.warp_size).tolist())


def _absent_from_cluster(cluster: Cluster, meeting: Meeting) -> dict[Block, list[int]]:
    absent = {b: [w for w in _live_warps(b) if w + b.first_warp not in meeting.arrived] for b in cluster.blocks}
    return {block: warps for block, warps in absent.items() if warps}


def exit_threads(group: Group) -> None:
    """Barriers that wait for everyone stop waiting for a warp that has exited."""
    block = group.block
    block.alive[group.threads.rows] = False
    block.live_warps = len(_live_warps(block))
    block.launch.changes += 1
    for number in list(block.meetings):
        _settle(block, number)
    _settle_cluster(block.cluster)


@operation(gathers="warp")
def arrive(group: Group, number: Value, thread_count: Value) -> None:
    """bar.arrive, and the first half of bar.sync. A count of None stands for the whole block."""
    block, warp_size = group.block, group.threads.warp_size
    for part, _, (barrier, count) in group.cases(number, -1 if thread_count is None else thread_count):
        if not 0 <= barrier < NAMED_BARRIERS or (thread_count is not None and (count <= 0 or count % warp_size)):
            rule = f"barriers are 0 to {NAMED_BARRIERS - 1}, and count whole warps"
            raise KernelFault("illegal instruction", f"barrier {barrier} for {count} threads: {rule}")
        expected = None if thread_count is None else count // warp_size
        warps = part.threads.warps.tolist()
        while warps:
            if barrier not in block.meetings:
                block.meetings[barrier] = Meeting(f"named barrier {barrier}", expected, block.clocks.nothing())
            meeting = block.meetings[barrier]
            wanted = meeting.expected_warps or block.live_warps
            if wanted != (expected or block.live_warps):
                counts = f"{wanted * warp_size} and {(expected or block.live_warps) * warp_size} threads"
                raise KernelFault("illegal instruction", f"{meeting.name} is in use for {counts} at once")
            room = wanted - len(meeting.arrived)
            admitted, warps = warps[:room], warps[room:]
            released = block.clocks.release(np.array(admitted) + block.first_warp)
            np.maximum(meeting.knowledge, released, out=meeting.knowledge)
            meeting.arrived += admitted
            block.tickets.update({("block", warp): meeting for warp in admitted})
            _settle(block, barrier)


@operation(gathers="warp", needs="clusters")
def arrive_cluster(group: Group, relaxed: bool) -> None:
    block, cluster = group.block, group.block.cluster
    meeting = cluster.meeting = cluster.meeting or Meeting("the cluster barrier", None, block.clocks.nothing())
    warps = group.threads.warps.tolist()
    if any(("cluster", warp) in block.tickets for warp in warps):
        raise KernelFault("illegal instruction", "a second barrier.cluster.arrive before barrier.cluster.wait")
    released = [block.clocks.release(block.warps(group))]
    if relaxed:  # orders no data, only what fence.mbarrier_init covered
        released = [block.init_fences[warp] for warp in warps if warp in block.init_fences]
    meeting.knowledge = np.maximum.reduce([meeting.knowledge, *released])
    meeting.arrived += block.warps(group).tolist()
    block.tickets.update({("cluster", warp): meeting for warp in warps})
    _settle_cluster(cluster)


def _explain(group: Group, scope: str) -> str:
    block = group.block
    meeting = block.tickets.get((scope, int(group.threads.warps[0])))
    if meeting is None:
        return "the cluster barrier, without having arrived at it"
    if scope == "cluster":
        absent = _absent_from_cluster(block.cluster, meeting)
        return f"{meeting.name}, missing " + "; ".join(f"{spell_ranges('warp', w)} of {b}" for b, w in absent.items())
    wanted, size = meeting.expected_warps or block.live_warps, block.chip.warp_size
    present = spell_ranges("warp", meeting.arrived)
    return f"{meeting.name}, which has {len(meeting.arrived) * size} of its {wanted * size} threads ({present})"


@operation(explain_wait=_explain)
def wait(group: Group, scope: str) -> Value:
    """Waits for the "block" or "cluster" barrier that each warp last arrived at."""
    block = group.block
    passed: dict[int, tuple[Meeting, list[int]]] = {}
    for warp in group.threads.warps.tolist():
        meeting = block.tickets.get((scope, warp))
        if meeting is not None and meeting.done:
            del block.tickets[scope, warp]
            passed.setdefault(id(meeting), (meeting, []))[1].append(warp)
    for meeting, warps in passed.values():
        block.clocks.acquire(np.array(warps) + block.first_warp, meeting.knowledge)
    released = [warp for _, warps in passed.values() for warp in warps]
    if len(released) in (0, len(group.threads.warps)):
        return bool(released)
    return np.isin(group.threads.warp_of_thread, released)


@operation()
def arrive_grid(group: Group) -> None:
    """Counts the block, whose threads have just met."""
    block = group.block
    block.grid_meetings[group.threads.rows] += 1
    if group.threads.ids[0] == 0:
        block.launch.grid_arrivals += 1
        block.launch.changes += 1


@operation(explain_wait=lambda group: "the grid barrier, which needs every block resident at once", polls=True)
def wait_grid(group: Group) -> Value:
    launch = group.block.launch
    return launch.grid_arrivals >= group.block.grid_meetings[group.threads.rows] * math.prod(launch.grid)


@operation(needs="TMA")
def fence_proxy_async(group: Group) -> None:
    group.block.clocks.fence_proxy(group.block.warps(group))


@operation(needs="clusters")
def fence_mbarrier_init(group: Group) -> None:
    block = group.block
    block.init_fences.update(dict.fromkeys(group.threads.warps.tolist(), block.clocks.release(block.warps(group))))


@operation(gathers="warpgroup", needs="clusters")
def set_register_budget(group: Group, registers: int) -> None:
    """setmaxnreg. An increase that the block's pool can never grant blocks for ever."""
    group.require_whole(WARPGROUP_THREADS, "setmaxnreg")
    if registers % 8 or not 24 <= registers <= 256:
        raise KernelFault("illegal instruction", f"setmaxnreg {registers}: it takes a multiple of 8 from 24 to 256")
    block = group.block
    block.register_budgets.update(dict.fromkeys(group.threads.warpgroups, registers))
    warpgroups = block.thread_count // WARPGROUP_THREADS
    pool = REGISTERS_PER_BLOCK // block.thread_count // 8 * 8 * warpgroups
    budgets = [block.register_budgets.get(warpgroup, 24) for warpgroup in range(warpgroups)]
    if sum(budgets) > pool:
        raise KernelFault("deadlock", f"setmaxnreg asks for {budgets} registers, but the sum may not exceed {pool}")
