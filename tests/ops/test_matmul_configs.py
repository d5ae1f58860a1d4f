"""Every field of `MatmulConfig` changes the kernel, and none changes the result."""

import re
from dataclasses import fields, replace

import pytest
import torch

import tl_mma
from tests.support import assert_assembles, assert_exact, product
from tl_mma.kernels.hopper_matmul import hopper_matmul
from tl_mma.kernels.matmul_parts import MatmulSpec, split_config
from tl_mma.kernels.signature import TensorType
from tl_mma.runtime.ahead import Collector
from tl_mma.runtime.devices import intercepted_by
from tl_mma.schedules import MatmulConfig, PdlLevel, as_chip

BASE = MatmulConfig((128, 64, 32), cluster_shape=(2, 1, 1), band_rows=4)
CHANGES = [
    {"block_tile_shape": (256, 40, 64)},
    {"mma_shape": (64, 16, 16)},
    {"cluster_shape": (1, 2, 1)},
    {"cluster_shape": (2, 2, 1)},
    {"cluster_shape": (4, 2, 1), "partitioned_multicast": False, "tile_width": 40},
    {"cluster_shape": (1, 1, 3)},
    {"cluster_shape": (2, 1, 2), "ping_pong": True},
    {"cluster_shape": (1, 1, 8), "num_consumer": 1, "swap_ab": True},
    {"num_pipeline_stages": 1},
    {"num_k_partitions": 3},
    {"num_consumer": 1},
    {"partitioned_multicast": False},
    {"pdl_level": PdlLevel.OFF},
    {"pdl_level": PdlLevel.OVERLAP_AT_END},
    {"pdl_level": PdlLevel.NO_WAIT_OVERLAP_AT_END},
    {"k_group_size": 2},
    {"swap_ab": True},
    {"ping_pong": True},
    {"band_rows": 2},
    {"prefetch_steps": 3},
    {"prefetch_kib": 24},
    {"prefetch_kib": 256, "swap_ab": True, "num_k_partitions": 9, "cluster_shape": (1, 1, 2)},
    {"stream_b": True},
    {"blocks_per_sm": 2},
    {"block_tile_shape": (192, 64, 64), "num_consumer": 3},
    {"tile_width": 48},
    {"tile_width": 32, "block_tile_shape": (256, 40, 32), "num_pipeline_stages": 2},
    {"tile_width": 72, "block_tile_shape": (128, 128, 64), "cluster_shape": (1, 1, 2)},
    {"tile_width": 104, "block_tile_shape": (256, 192, 32), "cluster_shape": (1, 2, 1), "swap_ab": True},
]


def kernel_for(config, chip="sm_90a"):
    parts = config.num_k_partitions > 1
    operands = TensorType("bfloat16", ("m", "k"), "k"), TensorType("bfloat16", ("k", "n"), "k")
    out = TensorType("float32", ("part", "m", "n"), "n") if parts else TensorType("bfloat16", ("m", "n"), "n")
    return hopper_matmul(MatmulSpec(config, operands, out), target=chip)


def test_the_changes_cover_every_field():
    assert {name for change in CHANGES for name in change} == {each.name for each in fields(BASE)} - {
        "dtype",
        "form",
        "target",
        "instruction",
        "use_tma",
    }


@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_each_field(machine, change):
    """Five rows of tiles are odd for a cluster of two and cross a band. Few SMs give each block several tiles."""
    config = replace(BASE, **change)
    a, b = machine.integers(5 * 128 - 8, 168), machine.integers(168, 136, column_major=True)
    if machine.device == "cuda":
        torch.cuda.synchronize()  # one level does not wait for the kernels that wrote the inputs
    assert_exact(tl_mma.matmul(a, b, config=config, target=machine.target), product(a, b))
    kernel = kernel_for(config, replace(as_chip(machine.target), num_sms=4))
    if config.num_k_partitions == 1:
        out, check_guard = machine.guarded(a.shape[0], b.shape[1])
        if machine.device == "cuda":
            torch.cuda.synchronize()
        kernel(a, b, out, *split_config(config, *out.shape)[1])
        assert_exact(out, product(a, b))
        check_guard()
    assert kernel.prim_func.script() != kernel_for(BASE, kernel.chip).prim_func.script()


@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (16, 4096, 4096)], ids=str)
def test_default_kernels_assemble(shape):
    assert_assembles(kernel_for(MatmulConfig.for_problem(*shape)), "HGMMA")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 1024, 8192), (128, 128, 65536), (512, 1024, 8192)], ids=str)
def test_split_k_repeats_bit_for_bit_and_is_as_accurate_as_pytorch(machine, shape):
    m, n, k = shape
    a, b = machine.normal(m, k), machine.normal(n, k).T
    first, exact = tl_mma.matmul(a, b), a.double() @ b.double()
    assert all(torch.equal(tl_mma.matmul(a, b), first) for _ in range(20))
    assert (first - exact).norm() <= 2 * (a @ b - exact).norm()


def test_a_batch_invariant_row_does_not_depend_on_m(machine):
    large = machine.device == "cuda"
    a, b = (
        machine.normal(4096 if large else 136, 4096 if large else 512),
        machine.normal(4096 if large else 512, 1024 if large else 64),
    )
    whole = tl_mma.matmul(a, b, out_dtype="f32", batch_invariant=True, target=machine.target)
    for m in (1, 40, 130, 700)[: 4 if large else 2]:
        part = tl_mma.matmul(a[-m:], b, out_dtype="f32", batch_invariant=True, target=machine.target)
        assert torch.equal(part, whole[-m:])


@pytest.mark.parametrize(("columns", "ping_pong"), [(96, True), (128, False)])
def test_two_accumulators_keep_their_multiplies_in_flight(columns, ping_pong):
    a = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    config = MatmulConfig((128, columns, 64), ping_pong=ping_pong, tile_width=columns, form="gated")
    with intercepted_by(collector := Collector(as_chip("sm_90a"))):
        tl_mma.gated_matmul(a, a.T, a.T, config=config)
    assert_assembles(collector.kernels[0], "HGMMA")


@pytest.mark.parametrize("activation", [None, "relu"])
def test_the_widest_tile_has_registers_for_a_bias(activation):
    a, bias = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((4096, 4096), 4096))
    config = MatmulConfig((128, 192, 64), ping_pong=True, tile_width=176)
    with intercepted_by(collector := Collector(as_chip("sm_90a"))):
        tl_mma.matmul(a, a.T, bias=bias, activation=activation, config=config)
    assert_assembles(collector.kernels[0], "HGMMA")


@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (8192, 4096, 1024), (440, 6528, 3392)], ids=str)
def test_a_default_leaves_registers_for_a_residual(shape):
    m, n, k = shape
    a, b, residual = (torch.empty(each, dtype=torch.bfloat16, device="meta") for each in ((m, k), (n, k), (m, n)))
    with intercepted_by(collector := Collector(as_chip("sm_90a"))):
        tl_mma.matmul(a, b.T, epilogue=lambda total, each: total + each, epilogue_inputs=[residual])
    assert int(re.search(r"STACK:(\d+)", collector.kernels[0].disassembly)[1]) <= 32


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", [(2, 1, 1), (1, 2, 1), (2, 2, 1), (2, 1, 2)], ids=str)
def test_blocks_that_share_tiles_survive_many_launches(machine, cluster):
    """A block that exits before a peer's last arrival faults only now and then."""
    a, b = machine.integers(512, 512), machine.integers(4096, 512).T
    config = MatmulConfig((128, 128, 64), cluster_shape=cluster, num_pipeline_stages=7, tile_width=128)
    out, graph = tl_mma.matmul(a, b, config=config), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(200):
            tl_mma.matmul(a, b, config=config, out=out)
    for _ in range(100):
        graph.replay()
    assert_exact(out, product(a, b))


def test_a_block_past_the_edge_may_run_ahead_of_its_peer(machine):
    """It stores nothing, so it frees the stage that it borrows while its peer's last arrival is still on its way."""
    a, b = machine.integers(373, 512), machine.integers(35 * 256 if machine.device == "cuda" else 256, 512).T
    config = MatmulConfig((256, 192, 64), cluster_shape=(2, 1, 1), num_pipeline_stages=5, swap_ab=True, tile_width=192)
    for _ in range(20_000 if machine.device == "cuda" else 1):
        out = tl_mma.matmul(a, b, config=config, target=machine.target)
    assert_exact(out, product(a, b))


@pytest.mark.parametrize("out_dtype", ["bf16", "f32"])
def test_a_stage_that_lanes_stored_through_is_loaded_again(machine, out_dtype):
    """The last rows of A are not loaded, so wgmma reads what an earlier tile's store left there."""
    a, b = machine.integers(72, 128), machine.integers(128, 151, column_major=True)
    config = MatmulConfig((64, 128, 64), num_consumer=1, num_pipeline_stages=2, tile_width=72)
    chip = machine.target if machine.device == "cuda" else replace(as_chip(machine.target), num_sms=1)
    assert_exact(tl_mma.matmul(a, b, out_dtype=out_dtype, config=config, target=chip), product(a, b))


def test_an_epilogue_on_swapped_tiles_compiles_quietly(capfd):
    a, bias = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((256, 256), 256))
    with intercepted_by(collector := Collector(as_chip("sm_90a"))):
        tl_mma.matmul(a, a.T, bias=bias, activation="relu", config=MatmulConfig((128, 64, 64), swap_ab=True))
    assert "max.NaN" in collector.kernels[0].source
    assert "Warning" not in capfd.readouterr().err


def test_warps_may_store_to_a_whole_strip_and_the_narrower_last_one_at_once(machine):
    """Each waits only for its own part of a cluster's sum, so a block's warps get to different tiles."""
    a, b = machine.integers(208, 58), machine.integers(58, 216, column_major=True)
    config = MatmulConfig((128, 128, 64), cluster_shape=(1, 1, 2), num_pipeline_stages=6, swap_ab=True, tile_width=96)
    chip = machine.target if machine.device == "cuda" else replace(as_chip(machine.target), num_sms=2)
    out, check_guard = machine.guarded(208, 216, "f32", column_major=True)
    tl_mma.matmul(a, b, out=out, config=replace(config, prefetch_kib=16), target=chip)
    assert_exact(out, product(a, b))
    check_guard()
