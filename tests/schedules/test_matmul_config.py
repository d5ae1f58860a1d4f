import random
from dataclasses import FrozenInstanceError

import pytest
import torch

from tl_mma.layouts import as_dtype, find_atoms
from tl_mma.schedules import MatmulConfig, PdlLevel


def test_spellings_give_one_frozen_value():
    config = MatmulConfig([128, 128, 64], dtype=torch.float16, target="H100", pdl_level="on")
    assert {config} == {MatmulConfig((128, 128, 64), dtype="FP16", target="SM_90A", pdl_level=1, instruction="wgmma")}
    assert str(config) == "128x128x64 on wgmma, pdl_level=OVERLAP_AT_END, dtype=f16"
    with pytest.raises(FrozenInstanceError):
        config.swap_ab = True


def test_shared_memory_is_the_ring_the_staging_area_and_the_barriers():
    assert MatmulConfig().shared_bytes == 4 * (128 + 256) * 64 * 2 + 8 * 4096 + 1024


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"block_tile_shape": (128, 256)}, r"3 integers: \(M, N, K\)"),
        ({"block_tile_shape": (64, 256, 64)}, "is 64.*multiple of 128.*each consumer"),
        ({"block_tile_shape": (128, 100, 64)}, "is 100.*nearest legal value is 104"),
        ({"block_tile_shape": (128, 128, 24)}, "is 24.*instruction's K"),
        ({"block_tile_shape": (256, 256, 16)}, "256 accumulator registers.*smaller tile"),
        ({"block_tile_shape": (192, 208, 32), "num_consumer": 3}, "N is 208, but at most 200.*mma_shape"),
        ({"mma_shape": (64, 96, 16)}, "is 256.*multiple of 96"),
        ({"mma_shape": (64, 128, 8)}, "K of mma_shape is 8.*16"),
        ({"cluster_shape": (4, 4, 1)}, "is 16.*nearest legal value is 8"),
        ({"num_pipeline_stages": 5}, "279552 bytes.*232448.*fewer stages"),
        ({"num_pipeline_stages": 0}, "at least 1"),
        ({"k_group_size": 3}, "is 4.*multiple of 3"),
        ({"ping_pong": True, "num_consumer": 1}, "num_consumer is 1.*2"),
        ({"tile_width": 128}, "tile_width is 128.*nearest legal value is 136"),
        ({"tile_width": 136, "mma_shape": (64, 128, 16)}, "one instruction spans"),
        ({"tile_width": 136, "dtype": "s8"}, "tile_width is 136.*nearest legal value is 144"),
        ({"tile_width": 48, "block_tile_shape": (128, 72, 128), "dtype": "s8"}, "one instruction spans"),
        ({"tile_width": 8, "block_tile_shape": (128, 8, 64), "cluster_shape": (2, 1, 1)}, "8 columns for each block"),
        ({"tile_width": 208, "dtype": "e4m3", "form": "scaled_promoted"}, "promoted in one pass"),
        ({"tile_width": 136, "instruction": "mma.sync"}, "mma.sync uses whole tiles"),
        ({"block_tile_shape": (192, 256, 64), "num_consumer": 3}, "128 accumulator registers.*112"),
        ({"swap_ab": "no"}, "True or False"),
        ({"pdl_level": 7}, "unknown pdl_level 7"),
        ({"instruction": "mfma"}, "sm_90a has no mfma"),
        ({"form": "gated", "block_tile_shape": (128, 64, 64), "num_k_partitions": 2}, "cluster_shape instead"),
    ],
    ids=str,
)
def test_an_illegal_config_cannot_be_made(fields, message):
    with pytest.raises(ValueError, match=message):
        MatmulConfig(**fields)


@pytest.mark.parametrize("m", [1, 300, 4096])
@pytest.mark.parametrize(
    "fields",
    [
        {"swap_ab": True},
        {"k_group_size": 2},
        {"cluster_shape": (1, 2, 1)},
        {"block_tile_shape": (192, 40, 32)},
        {"k_group_size": 8},
        {"k_group_size": 4, "form": "split", "dtype": as_dtype("f32")},
        {"mma_shape": (64, 176, 16)},
        {"num_pipeline_stages": 12, "form": "gated"},
        {"block_tile_shape": (128, 96, 32), "num_pipeline_stages": 8, "form": "gated"},
        {"num_consumer": 3},
        {"tile_width": 200},
    ],
    ids=str,
)
def test_for_problem_honours_overrides(m, fields):
    config = MatmulConfig.for_problem(m, 4096, 4096, **fields)
    assert {name: getattr(config, name) for name in fields} == fields


def test_for_problem_names_a_misspelt_or_impossible_override():
    with pytest.raises(ValueError, match="nearest is swap_ab"):
        MatmulConfig.for_problem(64, 64, 64, swapAB=True)
    with pytest.raises(ValueError, match="fewer stages"):
        MatmulConfig.for_problem(4096, 4096, 4096, num_pipeline_stages=100)


def test_every_problem_gets_a_safe_default():
    rng = random.Random(0)
    for _ in range(200):
        m, n, k = (round(2 ** rng.uniform(0, 17)) for _ in range(3))
        dtype, form = rng.choice([("bf16", "plain"), ("f16", "gated"), ("f32", "split"), ("f32", "gated_split")])
        invariant, k_major = rng.random() < 0.3, (rng.random() < 0.5, rng.random() < 0.5)
        config = MatmulConfig.for_problem(m, n, k, dtype=dtype, form=form, batch_invariant=invariant, k_major=k_major)
        assert config.pdl_level != PdlLevel.NO_WAIT_OVERLAP_AT_END
        assert config.k_splits == 1 or not invariant
        assert (
            config.num_k_partitions == 1 or 4 * config.num_k_partitions * m * n <= config.dtype.bits // 8 * (m + n) * k
        )


def test_the_explanation_names_the_limit():
    assert "Limited by memory" in MatmulConfig.for_problem(8, 8192, 8192).explain(8, 8192, 8192)
    assert "512 tiles on 128 blocks: 4 each, of 64 K steps" in MatmulConfig().explain(4096, 4096, 4096)


@pytest.mark.parametrize("weight", [(4096, 4096), (14336, 4096), (4096, 14336), (1280, 5120)], ids=str)
def test_a_server_whose_m_changes_needs_a_handful_of_kernels(weight):
    ranked = [MatmulConfig.rank(m, *weight) for m in range(1, 2048, 9)]
    assert len({each[0][1].kernel for each in ranked}) <= 13
    for each in ranked:
        best_us = min(time_us for time_us, _ in each)
        assert each[0][0] <= min(1.05 * best_us, max(1.015 * best_us, best_us + 1))


@pytest.mark.parametrize("dtype", ["bf16", "f32", "e4m3", "s8"])
def test_every_width_has_its_own_instruction(dtype):
    """A wider one would read into the next stage of a packed ring."""
    instructions = {atom.n for atom in find_atoms("sm_90a", as_dtype(dtype), family="wgmma")}
    for columns in range(16, 257, 16):
        assert {*MatmulConfig((128, columns, 32), dtype=dtype).tile_widths} <= instructions
