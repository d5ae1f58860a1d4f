"""mbarriers: phases, arrival counts and transaction bytes."""

from __future__ import annotations

import numpy as np

from ..faults import KernelFault
from .machine import Block
from .memory import OFFSET_MASK, RANK_SHIFT, check_alignment, own_offset, shared_address
from .ordering import Access, Plane, unstamp
from .threads import Group, operation
from .values import Array, Value

COUNT_LIMIT = 1 << 20  # of arrivals, and of bytes in flight


class MBarrier:
    def __init__(self, block: Block, name: str, agent: int, count: int, init_stamp: int) -> None:
        self.block = block
        self.name = name
        self.agent = agent
        self.count = count
        self.init_stamp = init_stamp
        self.phase = 0
        self.pending = count
        self.expected_bytes = self.landed_bytes = 0
        self.gathering = block.clocks.nothing()  # what this phase's arrivals knew
        self.completed = block.clocks.nothing()  # the same for the last phase
        self.causes: list[Array | None] = [None, None]  # of the last two phases, if arrivals alone completed them
        self.first_clock = 0
        self._weights: set[int] = set()  # how many arrivals a thread has made at once

    @property
    def clock(self) -> int:
        """What a warp knows of this agent once it has seen the current phase complete."""
        return self.first_clock + self.phase + 1

    def update(self, arrivals: int = 0, expect: int = 0, landed: int = 0, knowledge: Array | None = None) -> None:
        self.block.launch.changes += 1
        if arrivals > self.pending:
            raise KernelFault(
                "illegal instruction",
                f"{arrivals} arrivals at {self.name}, whose phase {self.phase} has room for {self.pending} of its "
                f"{self.count}{self._bytes_missing()}",
            )
        if knowledge is not None:
            np.maximum(self.gathering, knowledge, out=self.gathering)
        self.pending -= arrivals
        self.expected_bytes += expect
        self.landed_bytes += landed
        if abs(self.expected_bytes - self.landed_bytes) >= COUNT_LIMIT:
            raise KernelFault("illegal instruction", f"the byte count of {self.name} passes {COUNT_LIMIT - 1}")
        if self.pending == 0 and self.expected_bytes == self.landed_bytes:
            self.gathering[Plane.FINISHED, self.agent] = 0
            self.causes = [self.causes[1], None if self.landed_bytes else self.gathering[Plane.FINISHED].copy()]
            self.gathering[Plane.FINISHED, self.agent] = self.clock
            self.completed = self.gathering.copy()
            self.phase += 1
            self.pending, self.expected_bytes, self.landed_bytes = self.count, 0, 0

    def check_weight(self, weight: int, warps: Array) -> None:
        """An early arrival only takes the place of a late one, unless their weights differ and one finds no room."""
        self._weights.add(weight)
        if len(self._weights) > 1 and self.phase and not self._know(warps, self.clock - 1, self.causes[1]).all():
            raise KernelFault(
                "race",
                f"on {self.name}: nothing orders this arrival after phase {self.phase - 1}, and threads arrive "
                f"{' or '.join(map(str, sorted(self._weights)))} times at once, so a phase could get too many",
            )

    def _know(self, warps: Array, clock: int, causes: Array | None) -> Array:
        """Which warps can tell that a phase has completed."""
        finished = self.block.clocks.finished[warps]
        sure = finished[:, self.agent] >= clock
        return sure if sure.all() or causes is None else sure | (finished >= causes).all(axis=1)

    def observe(self, warps: Array) -> None:
        """These warps saw the last phase's parity.

        That is also the parity of the phase two before. A warp that cannot tell that the one between has completed
        might have passed then, so it learns nothing.
        """
        if self.phase > 1:
            warps = warps[self._know(warps, self.clock - 2, self.causes[0])]
        self.block.clocks.acquire(warps, self.completed)

    def _bytes_missing(self) -> str:
        if self.expected_bytes == self.landed_bytes:
            return ""
        return f"; it expects {self.expected_bytes} bytes and has received {self.landed_bytes}"

    def __str__(self) -> str:
        arrivals = f"{self.count - self.pending} of its {self.count} arrivals"
        return (
            f"phase {self.phase} (parity {self.phase % 2}) of {self.name}, which has {arrivals}{self._bytes_missing()}"
        )


def find(group: Group, address: int, name: str) -> MBarrier:
    """The barrier at a cluster address. Its initialisation must be ordered before the group's use."""
    owner, offset = group.block.peer(address >> RANK_SHIFT), address & OFFSET_MASK
    barrier = owner.mbarriers.get(offset)
    if barrier is None:
        place = f"{owner.shared.name(offset)} in {owner}"
        raise KernelFault("uninitialised", f"{name} uses {place}, which no mbarrier.init is ordered before")
    agent, clock, _ = unstamp(barrier.init_stamp)
    if owner.clocks.finished[group.block.warps(group), agent].min() < clock:
        init = owner.cluster.describe(barrier.init_stamp)
        raise KernelFault("race", f"on {barrier.name}: nothing orders the {init} before this {name}")
    return barrier


def completion(group: Group, address: int, name: str) -> tuple[MBarrier, Access]:
    """The barrier that counts an asynchronous copy's bytes, and the access that the copy makes."""
    barrier = find(group, address, name)
    return barrier, group.block.issue(group, name, barrier.agent, barrier.clock)


@operation()
def init(group: Group, place: Value, count: Value) -> None:
    block = group.block
    for part, _, (offset, arrivals) in group.cases(own_offset(group, place, 8), count):
        holders = [b for b in block.shared.buffers if 0 <= offset - b.start <= b.size - 8]
        if not holders:
            raise KernelFault("out of bounds", f"mbarrier.init at {block.shared.name(offset)}")
        name = f"mbarrier `{holders[0].name}[{(offset - holders[0].start) // 8}]`"
        name += f" in {block}" if len(block.cluster.blocks) > 1 else ""
        check_alignment(name, offset, 8)
        if not 0 < arrivals < COUNT_LIMIT:
            raise KernelFault("illegal instruction", f"{name} is given a count of {arrivals}")
        old = block.mbarriers.get(offset)
        agent = old.agent if old else block.clocks.add_barrier(name)
        init_stamp = int(block.access(part, "mbarrier.init").stamps[0])
        block.mbarriers[offset] = MBarrier(block, name, agent, arrivals, init_stamp)
        block.mbarriers[offset].first_clock = old.clock if old else 0


def _addresses(group: Group, place: Value, remote: bool) -> Value:
    if remote:
        return shared_address(group, place, 8)
    return own_offset(group, place, 8) + (group.block.rank << RANK_SHIFT)


@operation()
def arrive(group: Group, place: Value, count: Value, expect_bytes: Value, remote: bool, releases: bool = True) -> Value:
    """Each thread arrives `count` times (perhaps none) and expects more bytes. Returns the phase, as a token."""
    block = group.block
    tokens = np.zeros(group.threads.count, np.int64)
    cases = list(group.cases(_addresses(group, place, remote), count, expect_bytes))
    for part, mask, (address, arrivals, size) in cases:
        barrier = find(part, address, "mbarrier.arrive" if arrivals else "mbarrier.expect_tx")
        if barrier.block is not block:
            block.peer(barrier.block.rank, block.access(part, "mbarrier.arrive"))
        tokens[slice(None) if mask is None else mask] = barrier.phase
        if arrivals:
            barrier.check_weight(arrivals, block.warps(part))
        knowledge = block.clocks.release(block.warps(part))
        if not (releases and arrivals):  # the waiter learns only of asynchronous work that had already finished
            knowledge[:, : block.clocks.warps] = 0
        barrier.update(arrivals * part.threads.count, size * part.threads.count, knowledge=knowledge)
    return tokens


@operation(polls=True)
def test(group: Group, place: Value, parity: Value) -> Value:
    """Whether the phase of this parity has completed. A token from `arrive` serves as a parity."""
    passed = np.zeros(group.threads.count, bool)
    for part, mask, (address, wanted) in group.cases(_addresses(group, place, False), parity & 1):
        barrier = find(part, address, "mbarrier wait")
        complete = barrier.phase % 2 != wanted
        if complete:
            barrier.observe(group.block.warps(part))
        if mask is None:
            return complete
        passed[mask] = complete
    return passed


def _explain(group: Group, place: Value, parity: Value) -> str:
    cases = group.cases(_addresses(group, place, False))
    return " and ".join(str(find(part, address, "mbarrier wait")) for part, _, (address,) in cases)


wait = test.but(explain_wait=_explain, polls=False)


@operation(needs="clusters")
def map_to_rank(group: Group, place: Value, rank: Value) -> Value:
    """mapa: the same offset in another block. A rank outside the cluster faults only when the address is used."""
    return shared_address(group, place) & OFFSET_MASK | (rank & 0xFF) << RANK_SHIFT
