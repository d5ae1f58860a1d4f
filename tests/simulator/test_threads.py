"""Divergence, waiting between blocks, and arithmetic. What can run on a GPU does so when there is one."""

import pytest
import tilelang.language as T
import torch

import tl_mma
from tests.simulator.planted import AS_WRITTEN, asm
from tests.support import assert_exact
from tl_mma.lowering import ptx
from tl_mma.lowering.buffers import shared_address
from tl_mma.lowering.emitter import Instruction
from tl_mma.schedules import as_chip
from tl_mma.simulator import KernelFault, run


def launch(machine, kernel, *tensors):
    """Returns the last tensor."""
    moved = [tensor.to(machine.device) for tensor in tensors]
    tl_mma.Kernel(kernel, as_chip(machine.target), pass_configs=AS_WRITTEN)(*moved)
    return moved[-1].cpu()


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def test_each_thread_loops_and_breaks_by_itself(machine):
    @T.prim_func
    def main(Out: T.Tensor((2, 96), "int32")):
        with T.Kernel(1, threads=96):
            thread = T.get_thread_binding()
            value, steps = T.alloc_var("int32", init=thread + 1), T.alloc_var("int32", init=0)
            while value != 1:
                if steps == 50:
                    T.loop_break()
                value = T.if_then_else(value % 2 == 0, value // 2, 3 * value + 1)
                steps += 1
            Out[0, thread] = T.shfl_xor(steps, 1)  # the lanes must have come together again
            for i in T.serial(thread % 7):
                Out[1, thread] += i + 1

    def collatz(value, steps=0):
        return steps if value == 1 or steps == 50 else collatz(3 * value + 1 if value % 2 else value // 2, steps + 1)

    expected = [[collatz((t ^ 1) + 1) for t in range(96)], [sum(range(t % 7 + 1)) for t in range(96)]]
    assert launch(machine, main, zeros(2, 96)).tolist() == expected


def test_shuffles_and_votes(machine):
    @T.prim_func
    def main(Out: T.Tensor((7, 64), "int32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            Out[0, t] = T.shfl_sync(t, 3, width=8)
            Out[1, t] = T.shfl_down(t, 3, width=16)
            Out[2, t] = T.shfl_up(t, 2, width=16)
            Out[3, t] = T.popcount(T.cast(T.ballot(t % 3 == 0), "uint32"))
            Out[4, t] = T.any_sync(t == 40)
            Out[5, t] = T.all_sync(t != 40)
            Out[6, t] = T.warp_reduce_sum(t)

    expected = [
        (t // 8 * 8 + 3, t + 3 * (t % 16 < 13), t - 2 * (t % 16 >= 2), 11, t >= 32, t < 32, 496 + t // 32 * 1024)
        for t in range(64)
    ]
    assert_exact(launch(machine, main, zeros(7, 64)), torch.tensor(expected).T)


def test_colliding_atomics_each_count(machine):
    @T.prim_func
    def main(X: T.Tensor((256,), "int32"), Counts: T.Tensor((2, 8), "int32")):
        with T.Kernel(2, threads=128) as block:
            t, counts = T.get_thread_binding(), T.alloc_shared((8,), "int32")
            T.clear(counts)
            T.sync_threads()
            T.atomic_add(counts[X[block * 128 + t] & 7], 1)
            T.atomic_max(Counts[1, t % 8], X[block * 128 + t])
            T.sync_threads()
            if t < 8:
                T.atomic_add(Counts[0, t], counts[t])

    x = torch.randint(1000, (256,), generator=machine.generator, dtype=torch.int32)
    expected = torch.stack([torch.bincount(x & 7), x.reshape(-1, 8).amax(0)])
    assert_exact(launch(machine, main, x, zeros(2, 8)), expected)


def test_integers_wrap_and_conversions_saturate(machine):
    @T.prim_func
    def main(X: T.Tensor((8,), "int32"), F: T.Tensor((8,), "float32"), Out: T.Tensor((7, 8), "int64")):
        with T.Kernel(1, threads=8):
            t = T.get_thread_binding()
            word = T.cast(X[t], "uint32")
            Out[0, t] = word * T.uint32(2654435761) >> 7
            Out[1, t] = T.cast(T.cast(X[t], "int8"), "int64")
            Out[2, t] = T.truncdiv(X[t], 7)
            Out[3, t] = X[t] % 7
            Out[4, t] = T.cast(T.cast(word, "uint64") << 32 >> 35, "int64")
            Out[5, t] = T.cast(F[t], "int32")
            Out[6, t] = T.cast(T.cast(T.cast(F[t], "float8_e4m3fn"), "float32"), "int32")

    x, f = [0, 1, -1, 200, -200, 2**30, -(2**30), 12345], [0, 1.9, -1.9, 17, 1000, -1000, 3e9, -3e9]
    expected = [
        [v % 2**32 * 2654435761 % 2**32 >> 7 for v in x],
        [(v + 128) % 256 - 128 for v in x],
        [int(v / 7) for v in x],
        [v % 7 for v in x],
        [v % 2**32 >> 3 for v in x],
        [0, 1, -1, 17, 1000, -1000, 2**31 - 1, -(2**31)],
        [0, 1, -1, 16, 448, -448, 448, -448],
    ]
    assert launch(machine, main, torch.tensor(x).int(), torch.tensor(f), zeros(7, 8).long()).tolist() == expected


def test_bit_tricks_in_instruction_text(machine):
    @T.prim_func
    def main(X: T.Tensor((32,), "int32"), Out: T.Tensor((3, 32), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            Out[0, t] = asm("prmt.b32 %out, %0, 0, 0x4123;", "r", X[t], result="int32")
            pair = asm("lop3.b32 %out, %0, 0x000f000f, 0x64006400, 0xea;", "r", X[t], result="int32")
            Out[1, t] = pair
            Out[2, t] = asm("sub.f16x2 %out, %0, %1;", "r,r", pair, 0x64086408, result="int32")

    x = torch.randint(-(2**31), 2**31, (32,), generator=machine.generator).int()
    out = launch(machine, main, x, zeros(3, 32))
    assert out[0].tolist() == [int.from_bytes((v % 2**32).to_bytes(4, "big")[:3], "little") for v in x.tolist()]
    assert_exact(out[1], x & 0x000F000F | 0x64006400)
    assert_exact(out[2].view(torch.float16), (x.view(torch.int16) & 15) - 8)


def chain(blocks, first):
    """Each block waits for the next one's flag, and then raises its own."""

    @T.prim_func
    def main(Flags: T.Tensor((blocks + 1,), "int32")):
        with T.Kernel(blocks, threads=64) as block:
            seen = T.alloc_var("int32", init=0)
            if T.get_thread_binding() == 0:
                if block == blocks - 1:
                    seen = first
                while seen == 0:
                    flag = T.access_ptr(Flags[block + 1], "r")
                    seen = asm("ld.acquire.gpu.global.b32 %out, [%0];", "l", flag, result="int32")
            T.sync_threads()
            if T.get_thread_binding() == 0:
                asm("red.release.gpu.global.add.s32 [%0], %1;", "l,r", T.access_ptr(Flags[block], "w"), seen + 1)

    return main


def test_a_block_can_wait_for_later_blocks(machine):
    assert launch(machine, chain(6, first=1), zeros(7)).tolist() == [7, 6, 5, 4, 3, 2, 0]


def test_a_flag_that_nobody_raises_is_a_deadlock():
    with pytest.raises(KernelFault, match=r"deadlock(.|\n)*thread 0 of block \(2, 0, 0\) spin at .*test_threads.py"):
        run(chain(3, first=0), [zeros(4)], "sm_90a")


def test_an_endless_loop_is_a_deadlock_and_a_long_one_is_not():
    @T.prim_func
    def main(Stride: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=32):
            position = T.alloc_var("int32", init=0)
            while position < 3000:
                position += Stride[0]
            Stride[0] = position

    stride = zeros(1) + 1
    run(main, [stride], "sm_80")
    assert stride.item() == 3000
    with pytest.raises(KernelFault, match=r"threads 0-31 of block \(0, 0, 0\) spin at"):
        run(main, [zeros(1)], "sm_80")


def test_a_grid_barrier():
    @T.prim_func
    def main(Scratch: T.Tensor((4,), "int32"), Out: T.Tensor((4,), "int32")):
        with T.Kernel(4, threads=32) as block:
            Scratch[block] = block + 1
            T.sync_grid()
            Out[block] = Scratch[3 - block]

    out = zeros(4)
    run(main, [zeros(4), out], "sm_90a")
    assert out.tolist() == [4, 3, 2, 1]


def test_warpgroups_take_turns_through_the_same_lines(machine):
    @T.prim_func
    def main(Clock: T.Tensor((1,), "int32"), Turns: T.Tensor((3, 2), "int32")):
        with T.Kernel(1, threads=256):
            thread, turn = T.get_thread_binding(), T.alloc_barrier([128, 128])
            team = thread // 128
            for lap in T.serial(3):
                T.mbarrier_wait_parity(turn[team], (lap + 1 - team) & 1)
                if thread % 128 == 0:
                    Turns[lap, team] = T.atomic_add(Clock[0], 1, return_prev=True)
                T.mbarrier_arrive(turn[1 - team])

    assert launch(machine, main, zeros(1), zeros(3, 2)).flatten().tolist() == list(range(6))


def test_a_wait_that_passes_in_the_right_phase_only_by_luck_orders_nothing():
    def kernel(first_phase):
        @T.prim_func
        def main(Out: T.Tensor((1,), "int32")):
            with T.Kernel(1, threads=64):
                thread, value = T.get_thread_binding(), T.alloc_shared((1,), "int32")
                ready, seen = T.alloc_barrier([1]), T.alloc_barrier([32])
                if thread == 0:
                    T.mbarrier_arrive(ready[0])
                    if first_phase == 0:
                        T.mbarrier_wait_parity(seen[0], 0)
                    value[0] = 7
                    T.mbarrier_arrive(ready[0])
                elif thread >= 32:
                    if first_phase == 0:
                        T.mbarrier_wait_parity(ready[0], 0)
                        T.mbarrier_arrive(seen[0])
                    T.mbarrier_wait_parity(ready[0], 1)  # on a fresh barrier this passes at once
                    Out[0] = value[0]

        return main

    out = zeros(1)
    run(kernel(0), [out], "sm_90a", pass_configs=AS_WRITTEN)
    assert out.item() == 7
    with pytest.raises(KernelFault, match=r"race.*`value`"):
        run(kernel(1), [out], "sm_90a", pass_configs=AS_WRITTEN)


def test_uninitialised_data_is_harmless_until_it_is_used():
    def kernel(kept):
        @T.prim_func
        def main(X: T.Tensor((16,), "float16"), Out: T.Tensor((32,), "float16")):
            with T.Kernel(1, threads=32):
                t, half_filled = T.get_thread_binding(), T.alloc_shared((32,), "float16")
                values = T.alloc_local((1,), "float16")
                if t < 16:
                    half_filled[t] = X[t]
                values[0] = half_filled[t] * 2
                Out[t] = T.Select(t < kept, values[0], T.float16(0))

        return main

    x, out = torch.arange(16).half(), torch.ones(32).half()
    run(kernel(16), [x, out], "sm_80")
    assert_exact(out, torch.cat([2 * x, 0 * x]))
    with pytest.raises(KernelFault, match=r"uninitialised: data from shared buffer `half_filled`.* `Out`"):
        run(kernel(17), [x, out], "sm_80")


def overtaking(weight):
    """Two blocks free a barrier in each other twice: first as one arrival of `weight`, and then in single ones."""
    arrive = Instruction("arrive", "mbarrier.arrive.shared::cluster.b64 _, [%0], %1;", "r,r")

    @T.prim_func
    def kernel(Out: T.Tensor((2,), T.int32)):
        with T.Kernel(2, threads=32, cluster_dims=2) as block:
            free = T.alloc_cluster_barrier([4])
            if T.get_thread_binding() == 0:
                for lap in T.serial(2):
                    each = T.Select(lap == 0, weight, 1)
                    for peer in T.serial(2):
                        for _ in T.serial(2 // each):
                            T.evaluate(arrive(ptx.PEER_ADDRESS(shared_address(free), peer), each))
                    T.mbarrier_wait_parity(free[0], lap)
                Out[block] = 1
            T.cluster_sync()

    return kernel


def test_an_arrival_may_overtake_only_one_of_its_own_weight():
    out = torch.zeros(2, dtype=torch.int32)
    run(overtaking(1), [out], "sm_90a")
    assert out.tolist() == [1, 1]
    with pytest.raises(KernelFault, match="nothing orders this arrival after phase 0, and threads arrive 1 or 2 times"):
        run(overtaking(2), [out], "sm_90a")
