"""Fewer of TileLang's passes, for kernels that ask. These are half of the lowering, and nvcc does their work."""

from typing import Any

from tilelang import tvm

LEAN = "tl_mma.lean"  # an attribute of the function: whether it is a ready kernel

# These give their meaning to `fragment[0] = x` and `X[-1]`, which no ready kernel writes.
_NORMALISING = {"tl.AddWrapperForSingleBufStore", "tl.LegalizeNegativeIndex"}
_INLINES_SLICES = ("tl.InjectAssumes", "tl.Simplify")  # likewise the first simplification, to a name for a slice
_SKIPPED = {
    "tl.Simplify",
    "tl.PlanAndUpdateBufferAllocationLocation",
    "tirx.Simplify",
    "tirx.RemoveNoOp",
    "s_tir.HoistIfThenElse",
}
# The two simplifications that stay follow these: once layouts have made addresses, and once loops have become vectors.
_SIMPLIFIED_AFTER = ("tl.LowerAccessPtr", "s_tir.RenormalizeSplitPattern")


@tvm.ir.instrument.pass_instrument
class _Skipper:
    def __init__(self) -> None:
        self.last = ""

    def should_run(self, module: Any, info: Any) -> bool:
        last, self.last = self.last, info.name
        if info.name in _NORMALISING or (last, info.name) == _INLINES_SLICES:
            return not all(function.attrs.get(LEAN) for function in module.functions.values())
        if info.name not in _SKIPPED or last in _SIMPLIFIED_AFTER:
            return True
        return not is_lean(module)


def is_lean(module: Any) -> bool:
    return any(LEAN in function.attrs for function in module.functions.values())


def skip_passes() -> None:
    """For the rest of the lowering that is under way."""
    context = tvm.transform.PassContext.current()
    context.override_instruments([*context.instruments, _Skipper()])
