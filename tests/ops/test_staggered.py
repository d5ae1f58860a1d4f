"""A few rows times a weight whose rows start anywhere."""

import pytest
import torch

import tl_mma
from tests.support import assert_exact, product
from tl_mma.ops import staggered
from tl_mma.schedules import MatmulConfig


@pytest.fixture
def launches(monkeypatch):
    """Small weights take the path too, and each time it is taken is counted."""
    taken, launch = [], staggered.launch_staggered
    monkeypatch.setattr(staggered, "_MIN_WEIGHT_ELEMENTS", 0)
    monkeypatch.setattr(staggered, "_MIN_K_PER_ROW", 0)
    monkeypatch.setattr(staggered, "launch_staggered", lambda *arguments: taken.append(launch(*arguments)))
    return taken


@pytest.mark.parametrize(
    ("machine", "n", "k", "offset"),
    [
        ("sm_80", 131, 201, 0),
        ("sm_90a", 136, 199, 3),
        ("sm_90a", 130, 204, 2),
        ("sm_90a", 129, 200, 1),
        ("gfx942", 133, 130, 0),
    ],
    indirect=["machine"],
)
def test_every_period_with_a_bias(machine, launches, n, k, offset):
    a, bias = machine.integers(5, k), machine.integers(n)
    b = machine.integers(n * k + offset)[offset:].view(n, k).T
    out, check_guard = machine.guarded(5, n)
    tl_mma.matmul(a, b, bias=bias, out=out, target=machine.target)
    assert launches
    assert_exact(out, product(a, b) + bias.cpu())
    check_guard()


def test_an_infinity_stays_in_its_own_row_or_column(machine, launches):
    a, b = machine.integers(6, 203), machine.integers(142, 203)[1:].T
    a[2, -1] = b[-1, 40] = b[0, 77] = torch.inf
    expected = torch.ones(6, 141, dtype=torch.bool)
    expected[2] = expected[:, 40] = expected[:, 77] = False
    assert torch.equal(tl_mma.matmul(a, b, target=machine.target).isfinite().cpu(), expected)
    assert launches


def test_a_given_config_takes_the_same_path(machine, launches):
    """Otherwise `tune` would time one product, and store the winner for another."""
    a, b = machine.integers(6, 203), machine.integers(203, 141, column_major=True)
    config = MatmulConfig((64, 32, 32), num_consumer=1, num_k_partitions=2)
    assert_exact(tl_mma.matmul(a, b, config=config, target=machine.target), product(a, b))
    assert launches
