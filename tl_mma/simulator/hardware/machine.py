"""The state of a launch, its clusters and their blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ..faults import KernelFault
from .chips import Chip
from .memory import GlobalBuffer, SharedBuffer, SharedMemory
from .ordering import Access, Clocks, Conflict, Unit, stamp, unstamp
from .threads import Group
from .values import Array

if TYPE_CHECKING:
    from .barriers import Meeting
    from .mbarriers import MBarrier
    from .registers import LocalBuffer, RegisterState
    from .tensor_memory import TensorMemory

Dim3 = tuple[int, int, int]
UNWRITTEN_OUTPUT = 1  # the first of all origins
SPARE_MBARRIERS = 64  # for each block, beyond those that it declares as barriers

_AWAITED_BY = {
    Unit.CP_ASYNC: "a cp.async is finished only after cp.async.wait_group, and for other warps a barrier after that",
    Unit.BULK_STORE: "a bulk store reads until cp.async.bulk.wait_group, and for other warps a barrier after that",
    Unit.TENSOR_CORE: "a multiply runs until its wgmma.wait_group, or until the mbarrier of its tcgen05.commit flips",
    Unit.TMEM_LOAD: "a tcgen05.ld is finished only after tcgen05.wait::ld, and for other warps a barrier after that",
    Unit.TMEM_STORE: "a tcgen05.st is finished only after tcgen05.wait::st, and for other warps a barrier after that",
}


class Origins(list[str]):
    """The buffers that uninitialised data can come from. A taint byte is an index here, plus one."""

    def __init__(self) -> None:
        super().__init__(["an output made by T.empty"])

    def number(self, description: str) -> int:
        if description not in self and len(self) < 255:
            self.append(description if len(self) < 254 else "a buffer")
        return self.index(description) + 1 if description in self else 255


@dataclass
class Kernel:
    """What the machine needs to know of a compiled kernel."""

    name: str
    chip: Chip
    origins: Origins
    shared_buffers: list[SharedBuffer] = field(default_factory=list)
    mbarriers: int = 0


@dataclass
class Launch:
    kernel: Kernel
    grid: Dim3
    block_shape: Dim3
    cluster_shape: Dim3
    tensors: list[GlobalBuffer]
    changes: int = 0  # counts writes and arrivals: a spinning loop can end only if this moves
    steps: int = 0
    grid_arrivals: int = 0
    actions: dict[tuple[str, str], int] = field(default_factory=dict)

    def action(self, name: str, line: str) -> int:
        return self.actions.setdefault((name, line), len(self.actions))

    def uninitialised(self, taint: Array, use: str) -> KernelFault:
        return KernelFault("uninitialised", f"data from {self.kernel.origins[taint.max() - 1]}, never written, {use}")


class Cluster:
    def __init__(self, launch: Launch, indices: list[Dim3]) -> None:
        self.launch = launch
        self.warps_per_block = -(-math.prod(launch.block_shape) // launch.kernel.chip.warp_size)
        barriers = launch.kernel.mbarriers + SPARE_MBARRIERS
        self.clocks = Clocks(len(indices) * self.warps_per_block, len(indices) * barriers)
        self.blocks = [Block(self, rank, index) for rank, index in enumerate(indices)]
        self.meeting: Meeting | None = None

    def describe(self, access_stamp: int) -> str:
        agent, clock, action = unstamp(access_stamp)
        name, line = list(self.launch.actions)[action]
        unit, warp = divmod(agent, self.clocks.warps)
        if unit >= len(Unit):
            barrier = self.clocks.barrier_names[agent - len(Unit) * self.clocks.warps]
            return f"{name} at {line} (completing phase {clock - 1} of {barrier})"
        rank, warp = divmod(warp, self.warps_per_block)
        issuer = f"warpgroup {warp // 4}" if name.startswith("wgmma") else f"warp {warp}"
        return f"{name} by {issuer}{f' of {self.blocks[rank]}' if len(self.blocks) > 1 else ''} at {line}"

    def race(self, place: str, conflict: Conflict) -> KernelFault:
        unit = unstamp(conflict.earlier_stamp)[0] // self.clocks.warps
        rule = _AWAITED_BY.get(unit, "a copy is finished only for those who waited for that phase")
        return KernelFault(
            "race",
            f"on {place}: nothing orders the {self.describe(conflict.earlier_stamp)} before the "
            f"{self.describe(conflict.later_stamp)}" + ("" if unit == Unit.THREADS else f"; {rule}"),
        )

    def finish(self) -> None:
        for block in self.blocks:
            known = self.clocks.finished[block.first_warp : block.first_warp + self.warps_per_block].max(axis=0)
            for visit in (visit for agent, visit in block.visits.items() if unstamp(visit)[1] > known[agent]):
                raise KernelFault(
                    "race",
                    f"{block} may exit before the {self.describe(visit)} reaches its shared memory; "
                    "end the kernel with a cluster barrier that is not relaxed",
                )
            if block.tensor_memory is not None:
                block.tensor_memory.finish()
        for owner in (*self.blocks, self):  # frees their memory now, without waiting for the cycle collector
            vars(owner).clear()


class Block:
    def __init__(self, cluster: Cluster, rank: int, index: Dim3) -> None:
        self.cluster = cluster
        self.launch = cluster.launch
        self.chip = self.launch.kernel.chip
        self.clocks = cluster.clocks
        self.rank = rank
        self.index = index
        self.thread_count = math.prod(self.launch.block_shape)
        self.first_warp = rank * cluster.warps_per_block
        self.alive = np.ones(self.thread_count, bool)
        self.live_warps = cluster.warps_per_block
        self.shared = SharedMemory(self)
        self.registers: dict[LocalBuffer, RegisterState] = {}
        self.register_budgets: dict[int, int] = {}  # by warpgroup, from setmaxnreg
        self.mbarriers: dict[int, MBarrier] = {}  # by offset
        self.meetings: dict[int, Meeting] = {}  # by named barrier
        self.tickets: dict[tuple[str, int], Meeting] = {}  # what each warp last arrived at, by scope and warp
        self.grid_meetings = np.zeros(self.thread_count, int)
        self.init_fences: dict[int, Array] = {}  # what each warp knew at its fence.mbarrier_init
        self.visits: dict[int, int] = {}  # the stamp of each agent's last access from another block
        self.tensor_memory: TensorMemory | None = None

    def __str__(self) -> str:
        return f"block {self.index}"

    def warps(self, group: Group) -> Array:
        """The group's warps, numbered across the cluster."""
        return group.threads.warps + self.first_warp

    def access(self, group: Group, name: str, unit: Unit = Unit.THREADS) -> Access:
        """An access that each thread makes for itself, at once or through its warp's queue."""
        clocks, warps = self.clocks, group.threads.warp_of_thread + self.first_warp
        if unit == Unit.THREADS:
            clock = clocks.finished[warps, warps]
        else:
            clock = np.array([clocks.queue(unit, warp).clock for warp in range(warps[0], warps[-1] + 1)])
            clock = clock[warps - warps[0]]
        agents = clocks.agent(unit, warps)
        stamps = stamp(agents, clock, self.launch.action(name, group.line))
        return Access(agents, stamps, clocks.finished[self.warps(group)].min(axis=0), warps)

    def issue(self, group: Group, name: str, agent: int, clock: int) -> Access:
        """One asynchronous access that the group starts together."""
        before = self.clocks.finished[self.warps(group)].min(axis=0)
        return Access(agent, stamp(agent, clock, self.launch.action(name, group.line)), before)

    def peer(self, rank: int, access: Access | None = None) -> Block:
        """A block of this cluster, which must outlive `access`."""
        if not 0 <= rank < len(self.cluster.blocks):
            raise KernelFault("out of bounds", f"block rank {rank} in a cluster of {len(self.cluster.blocks)}")
        peer = self.cluster.blocks[rank]
        if peer is not self and access is not None:
            peer.visits.update(zip(np.ravel(access.agent).tolist(), np.ravel(access.stamps).tolist(), strict=True))
        return peer

    def ranks(self, mask: int) -> list[int]:
        """The blocks that a multicast mask selects."""
        if not 0 < mask < 1 << len(self.cluster.blocks):
            size = len(self.cluster.blocks)
            raise KernelFault("illegal instruction", f"multicast mask {mask:#b} in a cluster of {size}")
        return [rank for rank in range(mask.bit_length()) if mask >> rank & 1]
