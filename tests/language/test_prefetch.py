"""Which lines `prefetch_rows` asks for. A prefetch changes no result, so here each is made to mark its element."""

import pytest
import tilelang.language as T
import torch

import tl_mma
from tl_mma.language import prefetch
from tl_mma.lowering.emitter import Instruction

K, N = 1000, 300


@tl_mma.jit
def prefetching(column_major, parts, part_rows=512):
    @T.prim_func
    def kernel(Stored: T.Tensor((N, K) if column_major else (K, N), T.int32), kib: T.int32):
        with T.Kernel(3, 2, threads=64):
            matrix = tl_mma.transposed(Stored) if column_major else Stored
            tl_mma.prefetch_rows(matrix[0, 0], kib, parts=parts, part_rows=part_rows)

    return kernel


def marked(monkeypatch, column_major, parts, kib):
    monkeypatch.setattr(prefetch, "PREFETCH_LINE", Instruction("mark", "st.global.b32 [%0], 1;", "l"))
    stored = torch.zeros((N, K) if column_major else (K, N), dtype=torch.int32)
    prefetching(column_major, parts, target="sm_90a")(stored, kib)
    return stored.T if column_major else stored


@pytest.mark.parametrize(
    ("column_major", "parts", "kib", "depth"), [(True, 1, 50, 256), (True, 2, 50, 128), (False, 2, 5, 10)]
)
def test_blocks_cover_the_first_rows_of_each_part(monkeypatch, column_major, parts, kib, depth):
    expected = torch.zeros(K, N, dtype=torch.int32)
    for start in range(0, 512 * parts, 512):
        expected[start : start + depth : 32 if column_major else 1, :: 1 if column_major else 32] = 1
    assert torch.equal(marked(monkeypatch, column_major, parts, kib), expected)


def test_nothing_past_the_end_is_asked_for(monkeypatch):
    assert marked(monkeypatch, True, 1, 256).sum() == N * -(-K // 32)


def test_it_builds_for_a_chip_with_no_prefetch():
    assert "s_endpgm" in prefetching(False, 1, target="gfx942").disassembly


@pytest.mark.parametrize(
    ("parts", "part_rows", "cause"), [(0, 8, "parts is 0"), (2, -8, "part_rows is -8"), (1.5, 8, "integer, not 1.5")]
)
def test_bad_parts_are_refused(parts, part_rows, cause):
    with pytest.raises(ValueError, match=cause):
        prefetching(False, parts, part_rows, target="sm_90a")
