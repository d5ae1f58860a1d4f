"""A ring of shared-memory stages between the threads that load and the threads that multiply."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import tilelang.language as T
from tilelang import tvm
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as build

from tl_mma.language.cluster import multicast_mask, peer_rank
from tl_mma.language.control import handshake, working_threads
from tl_mma.language.named_barriers import WARPGROUP, can_sync_warpgroups, sync_warpgroup
from tl_mma.language.shifted import ShiftedBuffer
from tl_mma.language.slots import GatheredSlot, ScaleBuffer, Slot, SlotBuffer, TmemSlot
from tl_mma.language.stage import Stage
from tl_mma.language.stage_pool import StagePool
from tl_mma.language.target import current_target
from tl_mma.language.tensor_memory import current_crew, has_tensor_memory, multiplying_crew, require_pairs
from tl_mma.language.trace import (
    LentStage,
    active_threads,
    as_team,
    assign,
    at_scope_exit,
    control_depth,
    current_trace,
    lane_index,
    running_team,
    variable,
)
from tl_mma.language.warpgroup_release import BARRIER_BYTES, WarpgroupRelease
from tl_mma.layouts.checks import as_int, require_one_of
from tl_mma.lowering import ptx, tcgen05_ptx, wgmma
from tl_mma.lowering.buffers import kept_address, shared_address
from tl_mma.lowering.crews import pair_leader
from tl_mma.lowering.emitter import Expr, bind, unsigned, when
from tl_mma.schedules.hopper_matmul import SLICE_BYTES


class _Cursor:
    """A position in the ring: a stage, and the parity of the lap."""

    def __init__(self, name: str, stages: Expr, parity: int) -> None:
        self._stages = stages
        self.stage, self.parity = variable(f"{name}_stage", 0), variable(f"{name}_parity", parity)

    def step(self) -> None:
        assign(self.stage, self.stage[0] + 1)
        with when(self.stage[0] == self._stages):
            assign(self.stage, 0)
            assign(self.parity, self.parity[0] ^ 1)


class Pipeline:
    """A ring of `stages` stages, each with one tile for every named `Slot`.

    Producers fill stages in order inside `produce()`, and consumers use them in order inside `consume()`. The barriers'
    counts and phases follow from the threads that do so. Every consuming role uses every stage, unless they are
    `teams` that take turns.

    With `ctas=2` the ring spans a pair of blocks. A role that has `ctas=2` is on one side, and the same role of both
    blocks on the other.

    With `size_bytes` the ring takes that much shared memory, and has as many stages as fit there, up to `stages`: more,
    the fewer `columns` its slots have at run time. Each is at least `lends_bytes` long, for `lend()`. A multiply
    must then have those columns among its `widths`, since the next stage follows them at once.

    `only_wgmma_reads` promises that nothing else reads a stage inside `consume()`. One warp then frees it for its
    whole warpgroup: in a cluster of eight, an arrival from every warp would slow the loads by a fifth.
    """

    def __init__(
        self,
        stages: int,
        *,
        teams: Any = 1,
        ctas: Any = 1,
        size_bytes: Any = 0,
        lends_bytes: Any = 0,
        only_wgmma_reads: Any = False,
        **slots: Slot,
    ) -> None:
        self._trace, chip = current_trace("Pipeline"), current_target()
        if not chip.has_clusters:
            raise ValueError(f"a Pipeline needs TMA and mbarriers, which {chip} lacks; use T.Pipelined with T.copy")
        if control_depth():
            raise ValueError("a Pipeline was made inside a role, loop or branch; make it at the kernel's top level")
        for name in slots.keys() & {"index", *vars(Stage)}:
            raise ValueError(f"a stage has its own `{name}`, so a tile cannot take that name; choose another")
        self.stages, self._teams = as_int(stages, "the number of stages"), as_int(teams, "the number of teams")
        require_one_of(ctas, (1, 2), "ctas of a Pipeline")
        self._ctas = int(ctas)
        if self._ctas == 2:
            require_pairs("the Pipeline")
        for name, slot in slots.items():
            if not isinstance(slot, Slot):
                raise ValueError(f"{name}={slot!r}, but a pipeline's tiles are given as tl_mma.Slot(shape, tensor)")
            if self._ctas == 2 and slot.shared_along == 0:
                raise ValueError(f"`{name}` has shared_along=0, but each block of a pair has its own tiles; drop it")
        self._lends_bytes, size_bytes = as_int(lends_bytes, "lends_bytes", 0), as_int(size_bytes, "size_bytes", 0)
        self._pool = StagePool(size_bytes) if size_bytes else None
        kinds: Any = {"shared": partial(SlotBuffer, pool=self._pool), "scales": ScaleBuffer, "gathered": GatheredSlot}
        kinds["shifted"] = partial(ShiftedBuffer, pool=self._pool)
        held: dict[str, Any] = {
            name: kinds.get(slot.holds, TmemSlot)(name, slot, self.stages) for name, slot in slots.items()
        }
        self._slots = {name: each for name, each in held.items() if isinstance(each, SlotBuffer | ScaleBuffer)}
        self._gathered = {name: each for name, each in held.items() if isinstance(each, GatheredSlot)}
        self._tmem_slots = {name: each for name, each in held.items() if isinstance(each, TmemSlot)}
        stage_bytes = sum(slot.size_bytes for slot in self._slots.values())
        self.depth = self._pool.close(self.stages, self._lends_bytes) if self._pool else self.stages  # at run time
        if not self._pool and self.stages * stage_bytes > chip.shared_bytes_per_block:
            raise ValueError(
                f"{self.stages} stages of {stage_bytes} bytes do not fit in {chip}'s {chip.shared_bytes_per_block} "
                f"bytes of shared memory; use at most {chip.shared_bytes_per_block // stage_bytes}, or smaller tiles"
            )
        # A block may refill a stage only when every block that its multicasts reach has finished with it.
        self._sharing_axes = sorted({axis for slot in self._slots.values() for axis in slot.sharing_axes})
        self._peers = math.prod(T.get_cluster_dims()[axis] for axis in self._sharing_axes)
        self._turns = self._teams if self._teams > 1 else 0
        scope = "shared.cluster_barrier" if self._peers * self._ctas > 1 else "shared.barrier"
        barriers = T.sblock_alloc_buffer((2 * self.stages + self._turns,), "uint64", scope=scope)
        self._barriers = IRBuilder.name("barriers", barriers)
        self._first_barrier = kept_address(self._barriers)
        if self._turns:
            self._handover = IRBuilder.name("handover", T.alloc_shared((self._teams,), "int32", scope="shared"))
            self._rounds = variable("rounds", 0)
        self._filling, self._using = _Cursor("fill", self.depth, parity=1), _Cursor("use", self.depth, parity=0)
        self._held = variable("held_stage", -1)  # a stage whose multiplies may still be running
        by_warpgroup = only_wgmma_reads and "wgmma" in chip.families and can_sync_warpgroups()
        sharing = self._empty(0), self.stages, self._sharing_axes, self._peers
        self._by_warpgroup = WarpgroupRelease(*sharing) if by_warpgroup else None
        self._producers: set[range] = set()
        self._gatherers: set[range] = set()  # producers that may work beside another
        self._consumers: set[range] = set()
        self._led: dict[str, set[bool]] = {"produce": set(), "consume": set()}  # whether by a role that has ctas=2
        self._is_drained = False
        self._open_depth: int | None = None
        self._unfinished: list[bool] = []  # for each multiply of the open stage: whether it is sure to be issued
        self._trace.watchers.append(self)
        at_scope_exit(self._close)

    @handshake
    def produce(self) -> Iterator[Stage]:
        """Wait for a free stage. Consumers get it once the body has run and its loads or multiplies are done."""
        threads = working_threads(self._trace, "produce()")
        if running_team(self._trace)[1] > 1:
            raise ValueError("a role with teams fills a Pipeline, but only one range of threads may; drop its teams")
        self._producers.add(threads)
        self._led["produce"].add(self._leads_pair())
        index = bind(self._filling.stage[0], "stage")
        self._wait(self._empty(index), self._filling)
        yield (stage := Stage(self, index))
        if stage._has_gathered:
            self._gatherers.add(threads)
            ptx.ARRIVE_AFTER_GATHERS.emit(self._full(index))
        else:
            if len(threads) > 1:  # they may have written the stage themselves, through the generic proxy
                ptx.FENCE_ASYNC.emit()
            self._signal(self._full(index), each_thread=True)
        self._filling.step()

    def drain(self) -> None:
        """After the last `produce()`, if consumers free every stage. Blocks that share tiles then end sooner."""
        if not self._trace.role or control_depth() != self._trace.role.depth:
            raise ValueError("drain() is outside a role, or in a loop or branch; call it last in the producing role")
        if self._peers > 1:
            self._is_drained = True
            with build.serial(self.depth):
                self._wait(self._empty(self._filling.stage[0]), self._filling)
                self._filling.step()

    def prefetch(self, **sources: Any) -> None:
        """Bring the named tiles' sources into L2. L2 is coherent, so this is safe even before `T.pdl_sync`."""
        with self._on_one_thread():
            for name, source in sources.items():
                self._slots[name].prefetch(source)

    def acquire(self) -> Stage:
        """Wait for the next filled stage, and keep it until its `release()`."""
        threads = working_threads(self._trace, "consuming a stage")
        if len(threads) % 32 and not (len(threads) == 1 and has_tensor_memory()):
            raise ValueError(f"{len(threads)} threads consume a stage, but it takes whole warps; use a multiple of 32")
        if self._by_warpgroup and (threads.start % WARPGROUP or threads.stop % WARPGROUP):
            raise ValueError(
                f"threads {threads.start} to {threads.stop - 1} consume a stage, but only_wgmma_reads takes whole "
                "warpgroups; drop it"
            )
        shifts = range(0, running_team(self._trace)[1] * len(threads), len(threads))
        self._consumers.update(range(threads.start + shift, threads.stop + shift) for shift in shifts)
        self._led["consume"].add(self._leads_pair())
        index = bind(self._using.stage[0], "stage")
        self._wait(self._full(index), self._using)
        self._using.step()
        return Stage(self, index)

    @handshake
    def consume(self) -> Iterator[Stage]:
        """Wait for the next filled stage. It is freed once the body has run and its multiplies have finished."""
        if self._open_depth is not None:
            raise ValueError("consume() was called inside consume() of the same pipeline; use acquire() to hold two")
        stage = self.acquire()
        self._open_depth, self._unfinished = control_depth(), []
        yield stage
        self._open_depth = None
        if self._unfinished and self.stages > 1:
            # Keep this stage's multiplies in flight, so that the tensor cores never drain, and free the stage before.
            wgmma.wait(sum(self._unfinished)).emit()
            if self._by_warpgroup:
                self._by_warpgroup.emit(self._held[0])
            else:
                self._release_held()
            assign(self._held, stage.index)
        elif multiplying_crew(self._trace):  # the stage is freed by a commit, and nothing waits
            stage.release()
        else:
            with when(bool(self._unfinished) or self._held[0] >= 0):
                wgmma.wait(0).emit()
                self._release_held()
            stage.release()

    @handshake
    def lend(self) -> Iterator[None]:
        """Take the next stage, which was produced with no loads, and have each `store` inside stage its tile there."""
        if not self._pool or self._lends_bytes < SLICE_BYTES * len(active_threads(self._trace)) // 32:
            raise ValueError(
                f"lends_bytes is {self._lends_bytes}, but lend() needs a Pipeline with size_bytes, and {SLICE_BYTES} "
                "of lends_bytes for each warp; give both"
            )
        stage = self.acquire()
        self._trace.lent = LentStage(self._pool.address(stage.index), self._lends_bytes)
        yield
        self._trace.lent = None
        ptx.wait_stores(0).emit()
        stage.release()

    @handshake
    def turn(self, team: Expr) -> Iterator[None]:
        """Wait for the team before, take over the ring where it stopped, and then pass it on. Team 0 goes first.

        While one team multiplies, another can write its last tile out.
        """
        team = as_team(team, self._teams)
        if not self._turns:
            yield
            return
        if running_team(self._trace)[1] > 1 and isinstance(team, int):
            raise ValueError(f"all teams of the role would take turn {team}; pass the number that the role gives")
        cursor, rounds, following = self._using, self._rounds[0], (team + 1) % self._teams
        handover = shared_address(self._handover)
        with when(rounds + team > 0):
            ptx.WAIT.emit(self._full(2 * self.stages + team), (rounds + T.min(team, 1) - 1) & 1)
            position = bind(ptx.LOAD_WORD(handover + unsigned(4 * team)), "position")
            assign(cursor.stage, position >> 1)
            assign(cursor.parity, position & 1)
        yield
        with self._on_one_thread():
            ptx.STORE_WORD.emit(handover + unsigned(4 * following), cursor.stage[0] * 2 + cursor.parity[0])
        ptx.SYNC_WARP.emit()
        ptx.ARRIVE.emit(self._full(2 * self.stages + following), lane_index() == 0)
        assign(self._rounds, rounds + 1)

    def on_issue(self) -> None:
        self._unfinished.append(control_depth() == self._open_depth)

    def on_wait(self, pending: int) -> None:
        if pending == 0 and active_threads(self._trace) in self._consumers and not multiplying_crew(self._trace):
            self._release_held()
            if control_depth() == self._open_depth:
                self._unfinished = []

    def _on_one_thread(self) -> AbstractContextManager[None]:
        threads = active_threads(self._trace)
        return when(len(threads) == 1 or T.get_thread_binding() == threads.start)

    def _full(self, index: Expr) -> Expr:
        return self._first_barrier + unsigned(index * BARRIER_BYTES)

    def _empty(self, index: Expr) -> Expr:
        return self._full(self.stages + index)

    def _leads_pair(self) -> bool:
        return current_crew(self._trace).leads_pair

    def _wait(self, barrier: Expr, cursor: _Cursor) -> None:
        """The threads of both blocks arrive at a pair's leader."""
        (tcgen05_ptx.ACQUIRE_FROM_PEER if self._leads_pair() else ptx.WAIT).emit(barrier, cursor.parity[0])

    def _release(self, index: Expr) -> None:
        """One thread answers for the reads of its warp, or of its warpgroup."""
        if self._by_warpgroup:
            sync_warpgroup()
        elif len(active_threads(self._trace)) > 1:
            ptx.SYNC_WARP.emit()
        self._free(index)

    def _free(self, index: Expr) -> None:
        if self._by_warpgroup:
            self._by_warpgroup.emit(index)
        else:
            self._signal(self._empty(index), each_thread=False)

    def _signal(self, barrier: Expr, each_thread: bool) -> None:
        """Arrive from each thread in this block, or from each warp in every block that shares the stage.

        A thread that may have tcgen05 multiplies running arrives by a commit, which takes effect when they finish.
        """
        threads, axes = active_threads(self._trace), [] if each_thread else self._sharing_axes
        peers, crew = 1 if each_thread else self._peers, multiplying_crew(self._trace)
        if self._ctas == 2 and self._leads_pair():
            tcgen05_ptx.commit(2, multicast=True).emit(barrier, *multicast_mask(axes, ctas=2))
            return
        others: Expr = True
        if crew:
            if len(crew.issuers) > 1:
                raise ValueError(
                    f"{len(crew.issuers)} different threads issue these multiplies, but one commit passes a stage on; "
                    "issue them all in the same branch and with the same `elect`"
                )
            issues = crew.is_thread(crew.issuers[0])
            with when(issues):
                tcgen05_ptx.commit(crew.ctas, multicast=peers > 1).emit(barrier, *multicast_mask(axes))
            if len(threads) == 1:
                return
            issuing_warp = (threads.start + crew.issuers[0].offset) // 32
            others = tvm.tirx.Not(issues) if each_thread else crew.warp() != issuing_warp
        with when(others):
            self._arrive(barrier, axes, peers, each_thread or len(threads) == 1)

    def _arrive(self, barrier: Expr, axes: list[int], peers: int, each_thread: bool) -> None:
        lane = lane_index()
        if self._ctas == 2:
            # A lone thread has only started TMA, which releases its own bytes, so it is spared the cluster's fence.
            is_alone = len(active_threads(self._trace)) == 1
            arrive = tcgen05_ptx.SIGNAL_PEER if is_alone else tcgen05_ptx.RELEASE_TO_PEER
            arrive.emit(ptx.PEER_ADDRESS(barrier, pair_leader()), 1 if each_thread else lane == 0)
        elif peers == 1:
            ptx.ARRIVE.emit(barrier, 1 if each_thread else lane == 0)
        elif each_thread:
            for peer in range(peers):
                ptx.ARRIVE_AT_PEER.emit(ptx.PEER_ADDRESS(barrier, peer_rank(axes, peer)), 1)
        else:
            ptx.ARRIVE_AT_PEER.emit(ptx.PEER_ADDRESS(barrier, peer_rank(axes, lane)), lane < peers)

    def _release_held(self) -> None:
        """With no branch here, ptxas would serialise the multiplies of a kernel that has two accumulators."""
        with when(self._held[0] >= 0):
            self._free(self._held[0])
        assign(self._held, -1)

    def _close(self) -> None:
        if not self._producers or not self._consumers:
            raise ValueError("a Pipeline needs both produce() and consume(), or one side would wait for ever")
        if len(self._producers - self._gatherers) > 1:
            raise ValueError(f"{len(self._producers)} ranges of threads fill one Pipeline; give each its own")
        sizes = [len(threads) for threads in self._consumers]
        if self._turns and (len(sizes), len(set(sizes))) != (self._teams, 1):
            raise ValueError(
                f"roles of {sizes} threads consume a Pipeline of {self._teams} teams; use one equal role each"
            )
        producer_leads, consumer_leads = (True in self._led[side] for side in ("produce", "consume"))
        if producer_leads + consumer_leads != self._ctas - 1 or any(len(side) > 1 for side in self._led.values()):
            raise ValueError(
                f"the Pipeline has ctas={self._ctas}, and {producer_leads + consumer_leads} of its sides are roles "
                "with ctas=2; give ctas=2 to the Pipeline and to all roles of exactly one side, or to neither"
            )
        if producer_leads and self._peers > 1:
            raise ValueError("a role with ctas=2 cannot fill tiles that have shared_along; load them in both blocks")
        full, warps = sum(map(len, self._producers)), sum(-(-size // 32) for size in sizes) // self._teams
        releases = warps // 4 if self._by_warpgroup else warps
        full, empty = full * (1 + consumer_leads), releases * self._peers * (1 + producer_leads)
        counts = [full] * self.stages + [empty] * self.stages + [warps] * self._turns
        build.sblock_attr({"barrier_init": {self._barriers.data: [tvm.tirx.const(count, "int32") for count in counts]}})
        if self._ctas == 2 or (self._peers > 1 and not self._is_drained):
            ptx.CLUSTER_ARRIVE.emit()  # a block's barriers must outlive its peers' last arrivals on them
            ptx.CLUSTER_WAIT.emit()
