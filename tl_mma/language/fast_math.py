"""Functions on floats that take one instruction. Each is within two units in the last place."""

import tilelang.language as T

from tl_mma.language.target import current_target
from tl_mma.lowering.emitter import Expr, Instruction

_EXP2 = Instruction("exp2", "ex2.approx.ftz.f32 %out, %0;", "f", "float32")
_RECIPROCAL = Instruction("reciprocal", "rcp.approx.ftz.f32 %out, %0;", "f", "float32")
_MAXIMUM = Instruction("maximum", "max.NaN.f32 %out, %0, %1;", "f,f", "float32")
_MINIMUM = Instruction("minimum", "min.NaN.f32 %out, %0, %1;", "f,f", "float32")


def fast_exp2(x: Expr) -> Expr:
    """2 to the power x. Subnormal results may be zero."""
    return T.exp2(x) if current_target().is_amd else _EXP2(x)


def fast_reciprocal(x: Expr) -> Expr:
    """1 / x. Subnormal arguments and results may be zero."""
    return 1.0 / x if current_target().is_amd else _RECIPROCAL(x)


def maximum(x: Expr, y: Expr) -> Expr:
    """Of two f32 values. It is NaN if either is, where `T.max` gives the other."""
    return _keeping_nan(T.max(x, y), x, y) if current_target().is_amd else _MAXIMUM(x, y)


def minimum(x: Expr, y: Expr) -> Expr:
    """Of two f32 values. It is NaN if either is, where `T.min` gives the other."""
    return _keeping_nan(T.min(x, y), x, y) if current_target().is_amd else _MINIMUM(x, y)


def _keeping_nan(result: Expr, x: Expr, y: Expr) -> Expr:
    return T.Select(T.isnan(x), x, T.Select(T.isnan(y), y, result))


def relu(x: Expr) -> Expr:
    """It keeps a NaN. On NVIDIA, a comparison and a choice would make a wide tile's sums spill."""
    return T.Select(x < 0.0, T.float32(0), x) if current_target().is_amd else maximum(x, T.float32(0))
