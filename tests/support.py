"""Tensors for exact tests, on the GPU or for the simulator."""

import re
from dataclasses import dataclass, field

import pytest
import torch

from tl_mma.layouts import as_dtype
from tl_mma.runtime.devices import chip_of_gpu

GPU_TARGET = chip_of_gpu(0).target if torch.cuda.is_available() else None
_GUARD = 8  # rows and columns: it keeps 16-bit rows 16-byte aligned


def torch_dtype(dtype):
    return getattr(torch, as_dtype(dtype).tilelang)


@dataclass
class Machine:
    """Where a test runs: on the GPU if it is this target, and otherwise in the simulator."""

    target: str
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    @property
    def device(self):
        return "cuda" if self.target == GPU_TARGET else "cpu"

    def integers(self, *shape, dtype="bf16", column_major=False, limit=3):
        """Small integers, whose products and sums are exact in every type."""
        low = 0 if as_dtype(dtype).name == "u8" else -limit
        values = torch.randint(low, limit + 1, shape, generator=self.generator).to(torch_dtype(dtype)).to(self.device)
        return values.mT.contiguous().mT if column_major else values

    def normal(self, *shape, dtype="bf16"):
        return torch.randn(shape, generator=self.generator).to(torch_dtype(dtype)).to(self.device)

    def guarded(self, rows, columns, dtype="bf16", column_major=False):
        """An output full of NaN inside a band of NaN, and a function that checks that the band is intact."""
        if column_major:
            output, check = self.guarded(columns, rows, dtype)
            return output.mT, check
        shape = rows + 2 * _GUARD, -(-columns // _GUARD) * _GUARD + 2 * _GUARD
        whole = torch.full(shape, torch.nan, dtype=torch_dtype(dtype), device=self.device)
        inside = slice(_GUARD, _GUARD + rows), slice(_GUARD, _GUARD + columns)

        def check():
            band = whole.clone()
            band[inside] = torch.nan
            assert band.isnan().all(), "wrote outside the output"

        return whole[inside], check


def on(*targets):
    """Run a test's `machine` on each of these."""
    return pytest.mark.parametrize("machine", targets, indirect=True)


def product(a, b):
    return a.cpu().double() @ b.cpu().double()


def assert_exact(actual, expected):
    """`actual` is `expected` rounded once to its type."""
    torch.testing.assert_close(actual.cpu(), expected.cpu().to(actual.dtype), rtol=0, atol=0)


def assert_assembles(kernel, instruction):
    """The real assembler accepts the kernel, uses this instruction, and spills nothing."""
    assert re.search(instruction, kernel.disassembly)
    if kernel.chip.is_amd:
        assert set(re.findall(r"\.(?:private_segment_fixed_size|vgpr_spill_count): +(\d+)", kernel.disassembly)) == {
            "0"
        }
        return
    assert re.findall(r"STACK:(\d+)", kernel.disassembly) == ["0"]
    assert not re.search(r"\b(STL|LDL)\b", kernel.disassembly)
    assert not is_serialised(kernel)


def is_serialised(kernel):
    """Whether ptxas gave up on running its wgmmas behind each other, and waits after every one."""
    return kernel.disassembly.count("DEPBAR.LE gsb0, 0x0") >= len(re.findall(r"[HQI]GMMA", kernel.disassembly)) > 4
