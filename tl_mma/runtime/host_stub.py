"""The host code that launches a kernel. It is compiled while the device's compiler runs."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import tvm_ffi
from tilelang import tvm
from tilelang.backend.module import BackendContext
from tilelang.engine.lower import get_host_call, host_codegen
from tvm.contrib import cc
from tvm.libinfo import find_include_path

# The macro makes <math.h> C's own. The stub needs nothing from <cmath>, which is half of its compile time.
_OPTIONS = ("-c", "-fPIC", "-pipe", "-D_GLIBCXX_INCLUDE_NEXT_C_HEADERS")


@dataclass(frozen=True)
class _Watched(BackendContext):
    on_lowered: Callable[[Any], None]

    def lower(self, module: Any) -> Any:
        lowered = super().lower(module)
        self.on_lowered(lowered)
        return lowered


@contextmanager
def built_meanwhile(backend: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """A backend for TileLang to compile one kernel with, and the options with which to export that kernel's library."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        source, report, stub = Path(folder, "stub.c"), Path(folder, "report"), str(Path(folder, "stub.o"))
        jobs: list[subprocess.Popen[bytes]] = []  # not a thread pool's, which takes none once the main thread has ended

        def start(lowered: Any) -> None:
            host = tvm.tirx.transform.Filter(get_host_call())(lowered)
            source.write_text(host_codegen(host, backend).inspect_source())
            command = [cc.get_cc(), *_OPTIONS, *(f"-I{path}" for path in find_include_path()), "-o", stub, source]
            with report.open("w") as output:
                jobs.append(running.enter_context(subprocess.Popen(command, stdout=output, stderr=output)))

        def link(library: str, sources: list[str], options: list[str]) -> None:
            """The last source has the device code. Every process already has the C library, which is slow to link."""
            if status := jobs[0].wait():
                raise RuntimeError(
                    f"{cc.get_cc()} could not build the kernel's host code, and exited with {status}; set CXX to a "
                    f"working C++ compiler. {report.read_text(errors='replace')}"
                )
            cc.create_shared(library, [stub, "-x", "c", sources[-1], "-lgcc"], ["-pipe", "-nostdlib"])

        watched = _Watched(*(getattr(backend, each.name) for each in fields(backend)), start)
        yield watched, {"fcompile": link, "fpack_imports": _device_code_as_text}


def _device_code_as_text(module: Any, is_system_library: bool, prefix: str, folder: str) -> str:
    """TVM's C file that carries the device code, with a string for its list of numbers, which is slow to parse."""

    def as_string(array: re.Match[str]) -> str:
        return '[] = "' + "".join(array[1].replace(",", " ").split()).replace("0x", "\\x") + '"'

    source = tvm_ffi.get_global_func("runtime.ModulePackImportsToC")(module, is_system_library, prefix)
    path = Path(folder, "device_code.c")
    path.write_text(re.sub(r"\[\d+\] = \{([^}]*)\}", as_string, source))
    return str(path)
