"""NVIDIA's compiler and disassembler."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.metadata import files
from typing import Any

import tvm_ffi
from tilelang.contrib import nvcc
from tilelang.cuda.backend import tilelang_callback_cuda_compile
from tilelang.transform import PassConfigKey

from tl_mma.runtime.cuda_headers import trimmed

_is_ours: ContextVar[bool] = ContextVar("is_ours", default=False)


def _nvcc(source: str, product: str, target: str, pass_configs: dict[str, Any]) -> bytes:
    options = nvcc.default_compile_options(pass_configs.get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS))
    options += ["--use_fast_math"] * bool(pass_configs.get(PassConfigKey.TL_ENABLE_FAST_MATH))
    if (level := pass_configs.get(PassConfigKey.TL_PTXAS_REGISTER_USAGE_LEVEL)) is not None:
        options.append(f"--ptxas-options=--register-usage-level={int(level)}")
    for short, its_options in trimmed(source):
        with suppress(RuntimeError):  # it needs more of the headers, or it is wrong; the whole source will tell
            return bytes(nvcc.compile_cuda(short, product, target, [*options, *its_options]))
    try:
        return bytes(nvcc.compile_cuda(source, product, target, [*options, "-w"]))
    except RuntimeError as error:
        report = str(error).removeprefix(source).strip()
    raise RuntimeError(f"nvcc could not build the kernel for {target}; its `source` has the code. {report}")


def binary(source: str, target: str, pass_configs: dict[str, Any]) -> bytes:
    """The cubin that a launch uses."""
    return _nvcc(source, "cubin", target, pass_configs)


def assembly(source: str, target: str, pass_configs: dict[str, Any]) -> str:
    return _nvcc(source, "ptx", target, pass_configs).decode()


@contextmanager
def compiling_trimmed() -> Iterator[None]:
    """Kernels that TileLang builds inside come to `binary`. All others go its own way."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


@tvm_ffi.register_global_func("tilelang_callback_cuda_compile", override=True)
def _compile(source: str, target: Any, pass_configs: Any = None) -> bytearray:
    if not _is_ours.get():
        return tilelang_callback_cuda_compile(source, target, pass_configs)
    return bytearray(binary(str(source), str(target.attrs["arch"]), pass_configs or {}))


def disassembly(cubin: bytes) -> str:
    """The SASS, with each kernel's register and stack use."""
    tool = next(path.locate() for path in files("nvidia-cuda-cuobjdump") or () if path.name == "cuobjdump")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([str(tool), "--dump-resource-usage", "--dump-sass", file.name], text=True)
