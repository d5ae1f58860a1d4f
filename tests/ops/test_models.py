"""Whole models: the examples check their own results."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_llamas_logits_match(capsys):
    runpy.run_path(str(ROOT / "examples/llama.py"), run_name="__main__")
    assert "with tl_mma" in capsys.readouterr().out


def two_ranks(script, afterwards=""):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    program = f"import runpy; runpy.run_path({str(ROOT / script)!r}, run_name='__main__'); {afterwards}"
    command = [*torchrun, "--nproc-per-node=2", "--no-python", sys.executable, "-c", program]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_two_ranks_share_an_mlp():
    """A thread of gloo's that outlived the interpreter would sometimes abort the process."""
    threads = "import glob; print(*(open(each).read() for each in glob.glob('/proc/self/task/*/comm')))"
    printed = two_ranks("examples/tensor_parallel.py", threads)
    assert "hidden is S(1), the output P" in printed
    assert "python" in printed
    assert "gloo" not in printed


def test_every_sharding_is_right():
    assert two_ranks("tests/ops/shardings.py").count("checked") == 2
