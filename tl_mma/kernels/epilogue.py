"""What happens to each sum before it is written out."""

import hashlib
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import tilelang.language as T
from tilelang import tvm

from tl_mma.language import fast_exp2, fast_reciprocal
from tl_mma.language.fast_math import relu

Value = Any  # an f32 expression

_LOG2_E = math.log2(math.e)
# log2 of the normal distribution's tail beyond x in [0, 6], highest power first. GELU is then within 1e-7.
_LOG2_TAIL = (2.90564816e-05, -7.32420329e-04, 7.95402902e-03, -5.32053781e-02, -0.458934699, -1.15114496, -0.999999097)


def _times_sigmoid(x: Value, exponent: Value) -> Value:
    return x * fast_reciprocal(1.0 + fast_exp2(exponent))


def _gelu(x: Value) -> Value:
    distance = T.min(T.abs(x), 6.0)
    log2_tail = _LOG2_TAIL[0]
    for coefficient in _LOG2_TAIL[1:]:
        log2_tail = log2_tail * distance + coefficient
    return 0.5 * (x + T.abs(x)) - distance * fast_exp2(log2_tail)  # unlike max(x, 0), this keeps a NaN


def _gelu_tanh(x: Value) -> Value:
    scale = -2 * _LOG2_E * math.sqrt(2 / math.pi)  # 1 + tanh(u) is 2 sigmoid(2u)
    return _times_sigmoid(x, x * (scale + scale * 0.044715 * x * x))


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": relu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: _times_sigmoid(x, x * -_LOG2_E),
}


_EQUALITIES = tvm.tirx.expr.EqualOp, tvm.tirx.expr.NotEqualOp
_refusal_lock = threading.RLock()


@contextmanager
def _refusing_branches() -> Iterator[None]:
    """To TVM, `if x == y` asks whether they are one object, so a traced function would always take one branch."""
    tracer = threading.get_ident()

    def truth(comparison: Any) -> bool:
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if threading.get_ident() == tracer and package not in ("tvm", "tvm_ffi", "tilelang"):
            raise ValueError("Python cannot branch on == or != of traced values; use T.if_then_else")
        return comparison.__nonzero__()

    with _refusal_lock, ExitStack() as restorers:
        for kind in _EQUALITIES:
            restorers.callback(setattr, kind, "__bool__", kind.__bool__)
            kind.__bool__ = truth
        yield


@cache
def _placeholder(index: int, dtype: str) -> Value:
    return tvm.tirx.Var(f"x{index}", dtype)


@dataclass(frozen=True)
class Formula:
    """A user's function of f32 values. Two are equal if they trace to the same expression, whatever they captured."""

    expression: Value = field(compare=False)
    arity: int
    key: str

    @classmethod
    def trace(cls, function: Callable[..., Value], arity: int, indices: int = 0) -> "Formula":
        """The last `indices` of its arguments are int32."""
        dtypes = ["float32"] * (arity - indices) + ["int32"] * indices
        try:
            with _refusing_branches():
                value = function(*map(_placeholder, range(arity), dtypes))
            expression = tvm.tirx.Cast("float32", T.float32(0) + value)
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"the epilogue failed on {arity} symbolic f32 values ({reason}); it gets the sum and then one value of "
                "each of epilogue_inputs, and may use arithmetic and TileLang's functions, such as T.max and T.exp"
            ) from error
        return cls(expression.value, arity, hashlib.sha256(tvm.ir.save_json(expression).encode()).hexdigest())

    def __call__(self, *values: Value) -> Value:
        placed = {_placeholder(index, str(value.dtype)): value for index, value in enumerate(values)}
        return tvm.tirx.stmt_functor.substitute(self.expression, placed)


@dataclass(frozen=True)
class Epilogue:
    """`formula(activation(sum + bias) * other sums, *inputs)`, each part optional. The bias is the first input."""

    has_bias: bool = False
    activation: str | None = None
    formula: Formula | None = None

    def __bool__(self) -> bool:
        return self.has_bias or self.activation is not None or self.formula is not None

    def __call__(self, sums: Sequence[Value], inputs: Sequence[Value]) -> Value:
        value = sums[0] + inputs[0] if self.has_bias else sums[0]
        if self.activation:
            value = ACTIVATIONS[self.activation](_named(value))
        value = math.prod(sums[1:], start=value)
        return self.formula(_named(value), *inputs[self.has_bias :]) if self.formula else value


def _named(value: Value) -> Value:
    """So that a value used many times is written once."""
    return T.bind(value)
