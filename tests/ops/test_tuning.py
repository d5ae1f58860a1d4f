"""`tl-mma plan`, `tune`, and the store between them."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tl_mma
from tests.support import assert_exact, product
from tl_mma.cli import main
from tl_mma.ops import selection
from tl_mma.ops.operator import forget_plans
from tl_mma.ops.planning import Call
from tl_mma.ops.tuning import leading_configs
from tl_mma.schedules import MatmulConfig, MatmulProblem

PROBLEM = MatmulProblem(16, 256, 512)
ODD = MatmulConfig((64, 48, 32), num_consumer=1, num_pipeline_stages=3, cluster_shape=(1, 1, 2))


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path))
    yield
    selection._default.cache_clear()
    forget_plans()


def plan(capsys, command="16 256 512 --target sm_90a"):
    main(["plan", *shlex.split(command)])
    return capsys.readouterr().out


def test_plan_prints_the_choice_the_reason_and_the_time(capsys):
    (time_us, config), *_ = MatmulConfig.rank(16, 4096, 1024, dtype="f16", k_major=(True, False), band_rows=4)
    printed = plan(capsys, "16x4096x1024 --dtype half --order KN --target H100 --set band-rows=4")
    assert f"Chosen: {config}\n{config.explain(16, 4096, 1024, k_major=(True, False))}" in printed
    assert f"{time_us:.1f} us" in printed


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("4 4", "not a shape"),
        ("0 4 4", "empty"),
        ("4 4 4 --dtype f64", "f64"),
        ("4 4 4 --set stages=3", "stages"),
        ("4 4 4 --set m=4096", "field to fix 'm'"),
        ("4 4 4 --set dtype=f16", "field to fix 'dtype'"),
        ("99999999999 4 99999999999", "at most 2147352576"),
    ],
)
def test_plan_refuses(capsys, command, message):
    with pytest.raises(SystemExit):
        plan(capsys, command)
    assert message in capsys.readouterr().err


def test_a_stored_config_is_used_except_under_batch_invariant(capsys, monkeypatch):
    launched = []
    monkeypatch.setattr(tl_mma.Kernel, "simulate", lambda kernel, *_: launched.append(kernel._program.arguments))
    a, weight = torch.zeros(16, 512, dtype=torch.bfloat16), torch.zeros(256, 512, dtype=torch.bfloat16)

    def uses_it(**options):
        launched.clear()
        tl_mma.matmul(a, weight.T, target="sm_90a", **options)
        return repr(ODD) in launched[0]

    assert not uses_it()
    selection.remember(PROBLEM, ODD, {})
    selection.remember(replace(PROBLEM, batch_invariant=True), ODD, {})
    assert uses_it()
    assert not uses_it(batch_invariant=True)
    assert f"Tuned: {ODD}" in plan(capsys)
    assert selection.tuned_config(replace(PROBLEM, target=replace(PROBLEM.chip, num_sms=114))) is None


def test_a_result_stored_by_the_first_release_is_still_used(tmp_path, caplog):
    """The file is as that release wrote it. Fields that it lacks take their defaults."""
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "tl_mma-tuning")
    a, weight = (torch.empty(rows, 512, dtype=torch.bfloat16, device="meta") for rows in (16, 256))
    (planned,) = tl_mma.plan(tl_mma.matmul, a, weight.T, target="sm_90a").products
    assert (planned.source, planned.config) == ("Tuned", ODD)
    assert not caplog.text


def test_a_stored_shifted_config_that_no_longer_fits_loses_a_stage(tmp_path, caplog):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "tl_mma-tuning")
    a, weight = (torch.empty(rows, 4099, dtype=torch.bfloat16, device="meta") for rows in (16, 8192))
    (planned,) = tl_mma.plan(tl_mma.matmul, a, weight.T, target="sm_90a").products
    assert (planned.source, planned.config.block_tile_shape) == ("Tuned", (128, 16, 64))
    assert planned.config.num_pipeline_stages == 9  # stored as 10
    assert not caplog.text


def test_plan_covers_whatever_a_call_launches():
    a, weight = (torch.empty(rows, 1027, dtype=torch.bfloat16, device="meta") for rows in (2, 8195))
    staggered = tl_mma.plan(tl_mma.matmul, a, weight.T, target="sm_90a")
    assert sum(each.problem.batch * each.problem.n for each in staggered.products) == 8195
    assert staggered.kernels.count("hopper_matmul") == len(staggered.products)
    packed = tl_mma.pack_int4(torch.zeros(64, 128, dtype=torch.uint8), torch.ones(64, 1).half())
    assert "int4_by_128" in str(tl_mma.plan(tl_mma.int4_linear, torch.ones(3, 128).half(), packed))
    q = torch.empty(1, 1, 64, 64, dtype=torch.float16, device="meta")
    assert "attention" in str(tl_mma.plan(tl_mma.attention, q, q, q))


def edited(**changes):
    return lambda text: json.dumps({key: changes.get(key, value) for key, value in json.loads(text).items()})


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[: len(text) // 2], "line"),
        (lambda text: "[]", "must be an object"),
        (lambda text: "[" * 50_000, "recursion"),
        (edited(version=2), "version is 2"),
        (edited(problem={"m": 1}), "its problem"),
        (edited(config={"num_pipeline_stages": 99}), "shared memory"),
        (edited(config={"stages": 3}), "stages"),
        (edited(config={"pdl_level": "NO_WAIT_OVERLAP_AT_END"}), "stale inputs"),
    ],
)
def test_an_unusable_entry_is_reported_and_passed_over(caplog, damage, reason):
    path = selection.remember(PROBLEM, ODD, {})
    path.write_text(damage(path.read_text()))
    assert selection.tuned_config(PROBLEM) is None
    assert reason in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_entry_saved_by_an_editor_reads_the_same(encoding):
    path = selection.remember(PROBLEM, ODD, {})
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert selection.tuned_config(PROBLEM) == ODD


def test_the_leading_configs_are_compiled(tmp_path):
    a, weight = (torch.empty(rows, 512, dtype=torch.bfloat16, device="meta") for rows in (16, 256))
    configs = leading_configs(Call.of("tune", tl_mma.matmul, (a, weight.T), {}), PROBLEM, 2, {"band_rows": 3})
    assert list(configs) == [config for _, config in MatmulConfig.rank(16, 256, 512, band_rows=3)[:2]]
    assert len(list(tmp_path.rglob("*.so"))) >= 2


def test_tuning_needs_a_gpu():
    with pytest.raises(ValueError, match="needs a GPU"):
        tl_mma.tune(tl_mma.matmul, torch.zeros(4, 4), torch.zeros(4, 4))


@pytest.mark.gpu
def test_tune_keeps_the_fastest(machine):
    a, weight = machine.integers(32, 2048), machine.integers(2048, 2048)
    tuning = tl_mma.tune(tl_mma.matmul, a, weight.T, candidates=3)
    assert tuning.times_us[tuning.config] <= 1.02 * min(tuning.times_us.values())
    assert selection.tuned_config(tuning.problem) == tuning.config
    assert_exact(tl_mma.matmul(a, weight.T), product(a, weight.T))


@pytest.mark.gpu
def test_tune_covers_every_product_of_a_call(machine):
    a, weight = machine.integers(2, 1027), machine.integers(8195, 1027)
    tuning = tl_mma.tune(tl_mma.matmul, a, weight.T, candidates=2)
    products = tl_mma.plan(tl_mma.matmul, a, weight.T).products
    assert [(each.source, each.config) for each in products] == [
        ("Tuned", each.config) for each in (tuning, *tuning.others)
    ]
    assert_exact(tl_mma.matmul(a, weight.T), product(a, weight.T))
