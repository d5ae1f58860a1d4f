"""Dividing by a kernel's sizes. A GPU's own division takes over a hundred cycles, which would hold up a first load."""

import tilelang.language as T
from tilelang import tvm

from tl_mma.language.trace import computed_once
from tl_mma.lowering.emitter import Expr, unsigned
from tl_mma.lowering.host_values import on_host


def reciprocal(divisor: Expr) -> Expr:
    """In units of 2^-32, rounded down."""
    return on_host(T.truncdiv(unsigned(2**32 - 1), T.max(unsigned(divisor), unsigned(1))))


def quotient(value: Expr, divisor: Expr, its_reciprocal: Expr | None = None) -> Expr:
    """Of unsigned 32-bit values. The product with the reciprocal is at most one too small."""
    value, divisor = unsigned(value), unsigned(divisor)
    if isinstance(divisor, tvm.tirx.IntImm):
        return value // divisor
    factor = reciprocal(divisor) if its_reciprocal is None else its_reciprocal
    estimate = computed_once(unsigned((value.astype("uint64") * factor.astype("uint64")) >> 32), "estimate")
    return computed_once(estimate + unsigned(value - estimate * divisor >= divisor), "quotient")
