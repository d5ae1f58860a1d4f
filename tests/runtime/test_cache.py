"""The kernel cache under damage, contention and missing tools. Nothing here needs a GPU."""

import logging
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import tilelang
import tilelang.language as T
import torch
from tilelang.contrib import nvcc

import tl_mma
from tl_mma.runtime import Kernel, cache, cuda_headers, nvidia
from tl_mma.runtime.ahead import compile_side_by_side
from tl_mma.schedules import MatmulConfig, as_chip

ROOT = Path(__file__).parents[2]


@T.prim_func
def fill(X: T.Tensor((32,), T.float32)):
    with T.Kernel(1, threads=32):
        X[T.get_thread_binding()] = 1


def library():
    return Kernel(fill, as_chip("sm_90a")).library


def python(script, folder, **environment):
    environment = os.environ | {"TILELANG_CACHE_DIR": str(folder), "PYTHONPATH": str(ROOT)} | environment
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """The sources that reach nvcc."""
    sources, binary = [], nvidia.binary
    monkeypatch.setattr(nvidia, "binary", lambda source, *rest: sources.append(source) or binary(source, *rest))
    return sources


def test_damaged_entries_are_rebuilt(compiles, caplog):
    path = library()
    size = path.stat().st_size
    assert (library(), len(compiles)) == (path, 1)
    damages = [
        lambda: os.truncate(path, size // 2),
        lambda: path.write_bytes(bytes(size)),
        lambda: (path.parent / "manifest.json").write_text("{"),
        path.unlink,
    ]
    for count, damage in enumerate(damages, 2):
        damage()
        assert (library(), len(compiles)) == (path, count)
    assert tilelang.tvm.runtime.load_module(str(path)).main
    assert "damaged" in caplog.text


def test_a_new_compiler_or_tilelang_compiles_again(monkeypatch):
    paths = {library()}
    monkeypatch.setattr(cache, "_compiler_version", lambda target: "another")
    paths.add(library())
    monkeypatch.setattr("tilelang.cache.kernel_cache.__version__", "0.1.99")
    assert len(paths | {library()}) == 3


def test_a_cache_that_cannot_be_written_still_compiles(folder):
    folder.write_text("a file, which even root cannot make a folder in")
    assert tilelang.tvm.runtime.load_module(str(library())).main


def test_importing_needs_no_writable_home(folder):
    folder.write_text("")
    assert "cannot write" in python("import tl_mma", folder / "inside").stderr


LATE = """
import threading
from tests.runtime.test_cache import library

threading.Thread(target=lambda: (threading.main_thread().join(), print(library().exists()))).start()
"""


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="these start no thread after the main one")
def test_a_thread_that_outlives_the_main_one_compiles(folder):
    assert python(LATE, folder).stdout == "True\n"


def test_the_kernels_of_one_call_compile_side_by_side(monkeypatch):
    both_compiling = threading.Barrier(2, timeout=20)

    def library(name, *_):
        both_compiling.wait()
        return Path(name)

    monkeypatch.setattr(cache, "library", library)
    kernels = [Kernel(fill, as_chip("sm_90a")) for _ in range(2)]
    compile_side_by_side([*kernels, kernels[0]])
    monkeypatch.delattr(cache, "library")
    assert [kernel.library for kernel in kernels] == [Path("fill")] * 2


def test_a_failing_host_compiler_is_named(monkeypatch):
    monkeypatch.setattr("tvm.contrib.cc.get_cc", lambda: "false")
    with pytest.raises(RuntimeError, match="false could not build the kernel's host code"):
        library()


def test_kernels_that_compile_together_share_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(cache, "_PATIENCE_S", 0)
    for _ in range(2):
        with cache._announcing("gemm", "sm_90a"), cache._announcing("gemm", "sm_90a"):
            for timer in [each for each in threading.enumerate() if isinstance(each, threading.Timer)]:
                timer.join(1)
    assert caplog.text.count("is compiling gemm") == 2


def test_a_long_compile_says_what_it_is_doing(monkeypatch, caplog, capfd):
    monkeypatch.setattr(cache, "_PATIENCE_S", 0)
    with caplog.at_level(logging.WARNING):
        library()
    assert "compiling fill for sm_90a" in caplog.text
    assert "TileLang" not in "".join(capfd.readouterr())


CONTENDERS = """
import os, signal, tempfile, torch, tl_mma
from tl_mma.runtime import cache
from tests.runtime.test_cache import library

def child(job):
    if not (pid := os.fork()):
        job()
        os._exit(0)
    return pid

def killed_while_writing():
    cache._store._write_manifest = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    library()

assert os.waitpid(child(killed_while_writing), 0)[1] == signal.SIGKILL
children = [child(lambda: tl_mma.runtime.kernel.tvm.runtime.load_module(str(library())).main) for _ in range(8)]
assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 8
"""


def test_eight_processes_fill_a_cold_cache_after_a_killed_writer(folder, compiles):
    python(CONTENDERS, folder, CUDA_VISIBLE_DEVICES="")
    assert list(folder.glob("*/*/kernels/*")) == [library().parent]
    assert not compiles


AHEAD = """
import torch, tl_mma
a, b = torch.empty(2, 64, 64, dtype=torch.bfloat16, device="meta")
with tl_mma.ahead_of_time("sm_90a") as kernels:
    tl_mma.matmul(a, b, epilogue=lambda value: value * 3)
"""
WITHOUT_COMPILER = """
(kernel,) = kernels
assert kernel.function and "prim_func" not in vars(kernel)
try:
    with tl_mma.ahead_of_time("sm_90a"):
        tl_mma.matmul(a.T, b, epilogue=lambda value: value * 3)
except RuntimeError as error:
    print(error)
"""


def test_a_cache_filled_ahead_of_time_loads_untraced_where_there_is_no_compiler(folder, tmp_path):
    """The same shape with other strides is another kernel."""
    exec(AHEAD, {})
    moved = shutil.move(folder, tmp_path / "moved")
    result = python(AHEAD + WITHOUT_COMPILER, moved, CUDA_HOME=str(tmp_path), PATH=str(tmp_path))
    assert "compiling it needs nvcc" in result.stdout


def test_trimmed_headers_give_the_same_machine_code():
    x = torch.empty(1, 1, 64, 64, dtype=torch.bfloat16, device="meta")
    with tl_mma.runtime.devices.intercepted_by(collector := tl_mma.runtime.ahead.Collector(as_chip("sm_90a"))):
        tl_mma.matmul(x, x, bias=x[0, 0, 0], activation="gelu")
        tl_mma.attention(x, x, x)
        tl_mma.matmul(x.half(), x.half(), config=MatmulConfig((128, 64, 64), dtype="f16", num_k_partitions=2))
        small, scale = x[0, 0].to(torch.float8_e4m3fn), x.new_empty((), dtype=torch.float32)
        tl_mma.scaled_matmul(small, small.T, scale, scale)
    for kernel in collector.kernels:
        options = nvcc.default_compile_options()
        shortest, its_options = next(cuda_headers.trimmed(kernel.source))
        trimmed, whole = (
            nvidia.disassembly(bytes(nvcc.compile_cuda(source, "cubin", "sm_90a", options + more)))
            for source, more in ((shortest, its_options), (kernel.source, []))
        )
        assert re.search("MMA|F2F", whole)
        assert trimmed == whole


def test_a_compilers_error_comes_without_the_source():
    source = "#include <tl_templates/cuda/common.h>\n// a long kernel\n__global__ void f() { missing(); }\n"
    with pytest.raises(RuntimeError, match='"missing" is undefined') as caught:
        nvidia.binary(source, "sm_90a", {})
    assert "a long kernel" not in str(caught.value)


def test_an_error_while_tracing_comes_alone(capfd):
    @tl_mma.jit
    def build():
        @T.prim_func
        def kernel():
            raise ValueError("the user's mistake")

        return kernel

    with pytest.raises(ValueError, match="the user's mistake"):
        build(target="sm_90a")
    assert capfd.readouterr() == ("", "")
