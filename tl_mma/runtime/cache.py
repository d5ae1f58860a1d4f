"""Compiled kernels on disk. They are entries of TileLang's cache, under keys that need no tracing and no compiler."""

import hashlib
import logging
import os
import shutil
import subprocess
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import tilelang
from tilelang import env
from tilelang.backend.module import create_backend_context
from tilelang.contrib.cc import get_cplus_compiler
from tilelang.jit.adapter.kernel_cache import TVMFFIKernelCache

from tl_mma.lowering.records import source_digest
from tl_mma.lowering.targets import tvm_target
from tl_mma.runtime import host_stub, nvidia

logger = logging.getLogger("tl_mma")
tracing_lock = threading.RLock()  # a jit function's tracer keeps state that threads would share

_PATIENCE_S = 3.0
_speakers: dict[str, threading.Timer] = {}  # one warns for all the like kernels that are compiling at once
_SOURCE_DIGEST = source_digest("layouts", "schedules", "lowering", "language", "kernels", "runtime")


class _Store(TVMFFIKernelCache):
    @staticmethod
    def _get_export_kwargs(kernel: Any) -> dict[str, Any]:
        return dict(kernel.export_options)


_store = _Store()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def _backend(target: str) -> Any:
    return create_backend_context(tvm_target(target), None, "tvm_ffi")


@cache
def _compiler_version(target: str) -> str | None:
    """None where there is no compiler."""
    try:
        return _digest(_backend(target).toolchain_stamp())[:8]
    except (OSError, RuntimeError, subprocess.SubprocessError):
        return None


@cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    """For kernels that cannot go in the cache. It is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="tl_mma-")


def _entries(pattern: str) -> Iterator[Path]:
    for root in env.get_cache_read_dirs() if env.is_cache_enabled() else ():
        folder = Path(_store._get_namespace_root(root), _store.cache_root_dir)
        yield from sorted(folder.glob(pattern)) if "*" in pattern else filter(os.path.lexists, [folder / pattern])


def _discard(entry: Path) -> None:
    """Rename first, so that no reader sees half an entry."""
    with suppress(OSError):
        shutil.rmtree(entry.rename(Path(_store._get_staging_root(), uuid.uuid4().hex)), ignore_errors=True)


@contextmanager
def _announcing(name: str, target: str) -> Iterator[None]:
    message = f"tl_mma is compiling {name} for {target}; later runs will load it from {env.get_cache_write_dir()}"
    logger.info(message)

    def warn() -> None:
        if _speakers.setdefault(message, timer) is timer:
            logger.warning(message)

    timer = threading.Timer(_PATIENCE_S, warn)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if _speakers.get(message) is timer:
            del _speakers[message]


def library(name: str, identity: object, target: str, program: Callable[[], tuple[Any, dict[str, Any]]]) -> Path:
    """The shared library of a kernel. `program` gives its prim_func and pass configs if it must be compiled.

    The `repr` of `identity` must determine those. Without a compiler, any compiler's entry serves.
    """
    key, compiler = _digest(identity, target, _SOURCE_DIGEST, _store._get_base_key()), _compiler_version(target)
    for entry in _entries(f"{key}-{compiler or '*'}"):
        if _store._verify_cache_dir_integrity(str(entry)):
            return entry / _store.kernel_lib_path
        logger.warning("tl_mma is rebuilding the damaged cache entry %s", entry)
        _discard(entry)
    if compiler is None or not shutil.which(get_cplus_compiler() or "g++"):
        missing = "a C++ compiler" if compiler else "hipcc" if tvm_target(target).kind.name == "hip" else "nvcc"
        raise RuntimeError(
            f"{name} for {target} is not in the cache at {env.TILELANG_CACHE_DIR}, and compiling it needs {missing}, "
            "which was not found; install it, or fill the cache on another machine with tl_mma.ahead_of_time"
        )
    with host_stub.built_meanwhile(_backend(target)) as (backend, export_options):
        with _announcing(name, target), nvidia.compiling_trimmed():
            prim_func, pass_configs = program()
            kernel = tilelang.JITKernel(
                prim_func, pass_configs=pass_configs, from_database=True, backend_context=backend
            )
            # The constructor's way is not quiet.
            kernel._set_adapter(kernel._compile_and_create_adapter(prim_func, None))
        kernel.export_options = export_options
        return _publish(f"{key}-{compiler}", kernel)


def _publish(name: str, kernel: Any) -> Path:
    if env.is_cache_enabled():
        with suppress(OSError):
            entry = Path(_store._publish_kernel_to_disk(name, kernel))
            if _store._verify_cache_dir_integrity(str(entry)):
                return entry / _store.kernel_lib_path
    folder = tempfile.mkdtemp(dir=_private_folder().name)
    _store._save_so_cubin_to_disk(kernel, folder)
    return Path(folder, _store.kernel_lib_path)
