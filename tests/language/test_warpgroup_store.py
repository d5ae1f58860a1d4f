"""A column-major 16-bit tile is staged by a whole warpgroup, which needs a barrier and shares its staging area."""

import pytest
import tilelang.language as T

import tl_mma
from tests.support import assert_exact, product


@tl_mma.jit
def in_turns(A, B, C, groups):
    A: T.Tensor((groups * 64, 64), T.bfloat16)
    B: T.Tensor((64, 64), T.bfloat16)
    C: T.Tensor((3, 64, groups * 64), T.bfloat16)
    with T.Kernel(1, threads=groups * 128):
        a, b = T.alloc_shared((groups * 64, 64), T.bfloat16), T.alloc_shared((64, 64), T.bfloat16)
        T.copy(A, a)
        T.copy(B, b)
        T.sync_threads()
        with tl_mma.role("multiply", groups * 128):
            acc, turns = tl_mma.alloc_accumulator((groups * 64, 64)), tl_mma.Turns()
            for copy in T.serial(3):
                with turns.take():
                    tl_mma.mma(a, b, acc, clear_accum=True, policy="FullRow")
                tl_mma.store(acc.read(), tl_mma.transposed(C)[copy, 0, 0])


@pytest.mark.parametrize("groups", [4, 5])
def test_its_barriers_are_not_those_of_turns(machine, groups):
    a, b, c = machine.integers(groups * 64, 64), machine.integers(64, 64), machine.integers(3, 64, groups * 64)
    in_turns(a, b, c, groups, target=machine.target)
    assert_exact(c, product(a, b).T.expand_as(c))


@tl_mma.jit
def stored_twice(A, C, D, transposes):
    A: T.Tensor((128, 128), T.bfloat16)
    C: T.Tensor((128, 128), T.bfloat16)
    D: T.Tensor((128, 128), T.bfloat16)
    with T.Kernel(1, threads=288):
        ring = tl_mma.Pipeline(2, size_bytes=65536, lends_bytes=32768, a=tl_mma.Slot((128, 128), A))
        with tl_mma.role("multiply", 256):
            acc = tl_mma.alloc_accumulator((128, 128))
            with ring.consume() as stage:
                tl_mma.mma(stage.a, stage.a, acc, clear_accum=True)
            with ring.lend():
                tl_mma.store(acc.read(), tl_mma.transposed(C)[0, 0])
                tl_mma.store(acc.read(), (tl_mma.transposed(D) if transposes else D)[0, 0])
        with tl_mma.role("load", 1):
            with ring.produce() as stage:
                stage.load(A[0, 0], stage.a)
            with ring.produce():
                pass


def test_stores_in_one_lent_stage_must_share_it_out_alike(machine):
    a, c, d = (machine.integers(128, 128) for _ in range(3))
    stored_twice(a, c, d, True, target=machine.target)
    assert_exact(c, product(a, a).T)
    assert_exact(d, product(a, a).T)
    with pytest.raises(ValueError, match=r"its own lend\(\)"):
        stored_twice(a, c, d, False, target=machine.target)


@tl_mma.jit
def both_ways(A, C, D, transposed_first):
    """The ring leaves room for only one staging area."""
    A: T.Tensor((128, 128), T.bfloat16)
    C: T.Tensor((2, 128, 128), T.bfloat16)
    D: T.Tensor((2, 128, 128), T.bfloat16)
    with T.Kernel(1, threads=288):
        ring = tl_mma.Pipeline(6, a=tl_mma.Slot((128, 128), A))
        with tl_mma.role("multiply", 256):
            acc = tl_mma.alloc_accumulator((128, 128))
            with ring.consume() as stage:
                tl_mma.mma(stage.a, stage.a, acc, clear_accum=True)
            for copy in T.serial(2):
                tl_mma.store(acc.read(), (tl_mma.transposed(C) if transposed_first else D)[copy, 0, 0])
                tl_mma.store(acc.read(), (D if transposed_first else tl_mma.transposed(C))[copy, 0, 0])
        with tl_mma.role("load", 1), ring.produce() as stage:
            stage.load(A[0, 0], stage.a)


@pytest.mark.parametrize("transposed_first", [False, True])
def test_stores_in_both_orders_share_a_staging_area(machine, transposed_first):
    a, c, d = machine.integers(128, 128), machine.integers(2, 128, 128), machine.integers(2, 128, 128)
    both_ways(a, c, d, transposed_first, target=machine.target)
    assert_exact(c, product(a, a).T.expand_as(c))
    assert_exact(d, product(a, a).expand_as(d))
