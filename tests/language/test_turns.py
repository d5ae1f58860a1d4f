import pytest
import tilelang.language as T
import torch

import tl_mma
from tests.support import assert_exact, product


@tl_mma.jit
def roll_call(threads):
    @T.prim_func
    def kernel(Order: T.Tensor((7,), T.int32)):
        """Each warpgroup adds its number to a list in its turn. The first element is the list's length."""
        with T.Kernel(1, threads=512):
            with tl_mma.role("idle", threads=128):
                pass
            with tl_mma.role("callers", threads=threads):
                turns = tl_mma.Turns()
                for _ in T.serial(2):
                    with turns.take():
                        if T.get_thread_binding() % 128 == 0:
                            Order[0] += 1
                            Order[Order[0]] = T.get_thread_binding() // 128

    return kernel


def test_warpgroups_go_round_in_order(machine):
    order = torch.zeros(7, dtype=torch.int32, device=machine.device)
    roll_call(384, target=machine.target)(order)
    assert order.tolist() == [6, 1, 2, 3, 1, 2, 3]


def test_turns_need_whole_warpgroups():
    with pytest.raises(ValueError, match="multiple of 128"):
        roll_call(96, target="sm_90a")


def test_roles_branch_on_the_warp_so_that_they_are_known_not_to_diverge():
    assert "if (4 <= warp)" in roll_call(384, target="sm_90a").source


@tl_mma.jit
def staggered_tiles(A, B, Order, steps, lead, stages):
    """Three tiles. In the last, the second warpgroup notes at its last steps whether the first has made all of its."""
    A: T.Tensor((128, 256), T.bfloat16)
    B: T.Tensor((256, 192), T.bfloat16)
    Order: T.Tensor((9,), T.int32)
    steps: T.int32
    lead: T.int32
    C = T.empty((128, 192), T.bfloat16)
    with T.Kernel(1, threads=288):
        ring = tl_mma.Pipeline(stages, a=tl_mma.Slot((128, 32), A), b=tl_mma.Slot((32, 64), B))
        with tl_mma.role("multiply", threads=256):
            acc, head_start = tl_mma.alloc_accumulator((128, 64)), tl_mma.HeadStart(ring, lead)
            for tile in T.serial(3):
                for first, end in head_start.runs(steps):
                    for step in T.serial(first, end):
                        with ring.consume() as stage:
                            if T.get_thread_binding() == 0 and tile == 2 and step == steps - 1:
                                Order[8] = 1
                            if T.get_thread_binding() == 128 and tile == 2 and step >= 8 - T.min(lead, stages - 1):
                                Order[step] = Order[8]
                            tl_mma.mma(stage.a, stage.b, acc, clear_accum=step == 0, wait=False)
                tl_mma.store(acc.read(), C[0, tile * 64])
        with tl_mma.role("load", threads=1):
            for tile in T.serial(3):
                for step in T.serial(steps):
                    with ring.produce() as stage:
                        stage.load(A[0, step * 32], stage.a)
                        stage.load(B[step * 32, tile * 64], stage.b)
    return C


@pytest.mark.parametrize("stages", [1, 2, 6])
def test_a_head_start_holds_the_last_warpgroup_back_with_tiles_of_any_length(machine, stages):
    a, b = machine.integers(128, 256), machine.integers(256, 192)
    for steps, lead in (1, 3), (2, 3), (5, 3), (6, 3), (8, 0), (8, 9), (8, 3):
        order = torch.zeros(9, dtype=torch.int32, device=machine.device)
        c = staggered_tiles(a, b, order, steps, lead, stages, target=machine.target)
        assert_exact(c, product(a[:, : 32 * steps], b[: 32 * steps]))
        held_back = min(lead, stages - 1)
        assert steps < 8 or order[:8].tolist() == [0] * (8 - held_back) + [1] * held_back


def test_a_head_start_cannot_share_the_barriers_of_turns():
    @tl_mma.jit
    def both():
        @T.prim_func
        def kernel(A: T.Tensor((64, 64), T.bfloat16)):
            with T.Kernel(1, threads=288):
                ring = tl_mma.Pipeline(4, a=tl_mma.Slot((64, 64), A))
                with tl_mma.role("multiply", threads=256):
                    tl_mma.Turns()
                    tl_mma.HeadStart(ring, 2)

        return kernel

    with pytest.raises(ValueError, match="HeadStart was made in a role with Turns"):
        both(target="sm_90a")


def test_a_head_start_needs_its_ring():
    with pytest.raises(TypeError, match="ring is 3, but must be the Pipeline"):
        tl_mma.HeadStart(3, 2)
