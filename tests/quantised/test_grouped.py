import itertools

import pytest
import torch

import tl_mma
from tests.quantised.operands import OTHER_TARGETS, dequantised, few_sms, fp8_types, grouped_product, scales_for
from tests.support import assert_exact
from tl_mma.schedules import MatmulConfig

UNEVEN = [162, 0, 2577, 446, 0, 83]
TINY = [3, 1, 0, 7, 130, 5]


def check(machine, sizes, n, k, padding=0, dtype="bf16", scaling=None, given_ends=None, column_major=True, **options):
    ends, rows = list(itertools.accumulate(sizes)), sum(sizes) + padding
    a, b = (
        machine.integers(rows, k, dtype=dtype),
        machine.integers(len(sizes), k, n, dtype=dtype, column_major=column_major),
    )
    a[ends[-1] :] = torch.nan
    bias, exact = machine.integers(len(sizes), n), (a, b)
    if scaling:
        options["scale_a"], options["scale_b"] = scales = scales_for(machine, scaling, rows, n, k, (len(sizes),))
        exact = dequantised(scaling, a, b, *scales)
    offs = torch.tensor(given_ends or ends, dtype=torch.int32, device=machine.device)
    out, check_guard = machine.guarded(rows, n)
    tl_mma.grouped_matmul(a, b, offs, bias=bias, activation="relu", out=out, target=few_sms(machine), **options)
    assert_exact(out, grouped_product(*exact, ends, lambda sums, group: (sums + bias[group].cpu()).relu()))
    check_guard()


@pytest.mark.parametrize("machine", ["sm_90a", *OTHER_TARGETS], indirect=True)
def test_uneven_empty_and_tiny_groups(machine):
    check(machine, UNEVEN + TINY, 72, 40, padding=9)


@pytest.mark.parametrize(
    "fields",
    [
        {"cluster_shape": (2, 1, 1)},
        {"cluster_shape": (1, 2, 1), "ping_pong": True},
        {"cluster_shape": (1, 1, 2), "block_tile_shape": (256, 64, 32)},
        {"cluster_shape": (2, 2, 1), "swap_ab": True},
        {"cluster_shape": (1, 1, 2), "swap_ab": True, "block_tile_shape": (64, 72, 128), "num_consumer": 1},
    ],
    ids=str,
)
def test_clusters_stay_in_one_group(machine, fields):
    config = MatmulConfig(**{"block_tile_shape": (128, 64, 32)} | fields)
    check(machine, [162, 0, 300, *TINY], 136, 104, padding=140, config=config)


@pytest.mark.parametrize(("dtype", "scaling"), [("bf16", None), ("e4m3", "block")])
def test_the_longest_k(machine, dtype, scaling):
    check(machine, [3], 24, 65536, dtype=dtype, scaling=scaling)


def test_f16_weights_stored_along_n_and_an_odd_n(machine):
    check(machine, TINY, 67, 50, dtype="f16", column_major=False)


@pytest.mark.parametrize(
    ("machine", "k"),
    [("sm_90a", 40), ("sm_90a", 1), ("sm_80", 40), ("sm_100a", 40), ("gfx942", 40)],
    indirect=["machine"],
)
def test_groups_start_at_any_row_of_an_a_stored_along_its_rows(machine, k):
    a, b, ends = machine.integers(24, k, column_major=True), machine.integers(3, k, 16), [3, 13, 24]
    offs = torch.tensor(ends, dtype=torch.int32, device=machine.device)
    assert_exact(tl_mma.grouped_matmul(a, b, offs, target=few_sms(machine)), grouped_product(a, b, ends))


@pytest.mark.parametrize(
    ("machine", "scaling"),
    [("sm_90a", "tensor"), ("sm_90a", "block"), ("sm_89", "row"), ("sm_100a", "block"), ("gfx942", "row")],
    indirect=["machine"],
)
def test_fp8(machine, scaling):
    check(machine, TINY, 136, 272, padding=2, dtype=fp8_types(machine)[0], scaling=scaling)


@pytest.mark.parametrize(
    ("ends", "sizes", "padding"),
    [
        ([-5, 100, 40, 2**31 - 1, 7], [0, 100, 0, 100, 0], 0),
        ([-(2**31), -1, 0, -7, 0], [0] * 5, 200),
        ([201, 0, 0, 0, 0], [200, 0, 0, 0, 0], 0),
    ],
)
def test_wrong_offsets_are_clamped(machine, ends, sizes, padding):
    check(machine, sizes, 72, 40, padding, given_ends=ends)


def test_no_groups_give_zeros(machine):
    offs = torch.zeros(0, dtype=torch.int32, device=machine.device)
    result = tl_mma.grouped_matmul(machine.integers(5, 8), machine.integers(0, 8, 16), offs, target=machine.target)
    assert_exact(result, torch.zeros(5, 16))


@pytest.mark.gpu
def test_a_captured_graph_follows_new_offsets(machine):
    a, b = machine.integers(4000, 1024), machine.integers(6, 1024, 1000, column_major=True)
    sizes = torch.zeros(6, dtype=torch.int32, device="cuda")
    tl_mma.grouped_matmul(a, b, sizes)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = tl_mma.grouped_matmul(a, b, sizes.cumsum(0, dtype=torch.int32))
    for each in UNEVEN, TINY:
        sizes.copy_(torch.tensor(each))
        graph.replay()
        assert_exact(result, grouped_product(a, b, list(itertools.accumulate(each))))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offs": torch.tensor([2, 4])}, "offs is torch.int64"),
        ({"offs": torch.tensor([4]).int()}, r"\(groups,\)"),
        ({"b": torch.zeros(2, 16, 8).bfloat16()}, "weights.mT"),
        ({"b": torch.zeros(2, 8, 16).half()}, "b is torch.float16"),
        ({"scale_a": torch.ones(())}, "only then"),
        ({"bias": torch.ones(4, 16)}, r"\(2, 16\)"),
        ({"config": MatmulConfig(num_k_partitions=2)}, "num_k_partitions"),
    ],
)
def test_refusals(changes, message):
    tensors = {
        "a": torch.zeros(4, 8).bfloat16(),
        "b": torch.zeros(2, 8, 16).bfloat16(),
        "offs": torch.tensor([2, 4]).int(),
    }
    with pytest.raises(ValueError, match=message):
        tl_mma.grouped_matmul(**tensors | changes, target="sm_90a")
