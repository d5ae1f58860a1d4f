"""What a `score_mod` may do to scalars, by torch's names and with torch's meaning. Every real is f32."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import tilelang.language as T
import torch

from tl_mma import language as tl_mma
from tl_mma.kernels.attention.softmax import LOG2_E

Expr = Any


def real(value: Expr) -> Expr:
    return value.astype("float32")


def _number(value: Expr) -> Expr:
    return value.astype("int32") if value.dtype == "bool" else value


def _truth(value: Expr) -> Expr:
    return value if value.dtype == "bool" else T.NE(value, T.cast(0, value.dtype))


def _alike(*values: Expr) -> list[Expr]:
    dtype = next(name for name in ("float32", "int64", "int32") if name in {_number(value).dtype for value in values})
    return [value.astype(dtype) for value in values]


def _arithmetic(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *values: function(*_alike(*values))


def _of_reals(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *values: function(*map(real, values))


def _extreme(of_reals: Callable[..., Expr], of_integers: Callable[..., Expr]) -> Callable[..., Expr]:
    return _arithmetic(lambda left, right: (of_reals if left.dtype == "float32" else of_integers)(left, right))


def _tanh(value: Expr) -> Expr:
    if tl_mma.current_target().is_amd:  # it has no tanh instruction
        return 1 - 2 / (T.exp2(value * (2 * LOG2_E)) + 1)
    return T.tanh(value)


def _floor_divide(left: Expr, right: Expr) -> Expr:
    if left.dtype != "float32":
        return left // right
    nearest = T.floor(left / right + 0.5)  # a fast division can fall just short of a whole quotient
    return nearest - T.Select((left - nearest * right) * right < 0, 1.0, 0.0)


def _power(base: Expr, exponent: Expr) -> Expr:
    """A fast pow takes no negative base, nor a zero to the power of zero."""
    if isinstance(exponent, T.IntImm | T.FloatImm) and exponent.value in range(1, 17):
        return reduce(operator.mul, _alike(base, exponent)[:1] * int(exponent.value))
    base, exponent = real(base), real(exponent)
    magnitude = T.Select(T.EQ(exponent, T.float32(0)), 1.0, T.exp2(T.log2(T.abs(base)) * exponent))
    parity = exponent - 2 * T.floor(exponent * 0.5)
    sign = T.Select(T.EQ(parity, T.float32(0)), 1.0, T.Select(T.EQ(parity, T.float32(1)), -1.0, T.log2(base)))
    return magnitude * T.Select(base < 0, sign, 1.0)  # under a fractional power, the logarithm supplies NaN


def _add(left: Expr, right: Expr) -> Expr:
    """As in torch, the sum of two truth values is their union."""
    return T.Or(left, right) if left.dtype == right.dtype == "bool" else operator.add(*_alike(left, right))


OPERATIONS: dict[str, Callable[..., Expr]] = {
    "add": _add,
    "sub": _arithmetic(operator.sub),
    "mul": _arithmetic(operator.mul),
    "div": _of_reals(operator.truediv),
    "floor_divide": _arithmetic(_floor_divide),
    "remainder": _arithmetic(lambda left, right: left - _floor_divide(left, right) * right),
    "pow": _power,
    "neg": _arithmetic(operator.neg),
    "abs": _arithmetic(T.abs),
    "minimum": _extreme(tl_mma.minimum, T.min),
    "maximum": _extreme(tl_mma.maximum, T.max),
    "lt": _arithmetic(T.LT),
    "le": _arithmetic(T.LE),
    "gt": _arithmetic(T.GT),
    "ge": _arithmetic(T.GE),
    "eq": _arithmetic(T.EQ),
    "ne": _arithmetic(T.NE),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": lambda value: T.Not(value) if value.dtype == "bool" else ~value,
    "where": lambda condition, *values: T.Select(_truth(condition), *_alike(*values)),
    "logical_and": lambda left, right: T.And(_truth(left), _truth(right)),
    "logical_or": lambda left, right: T.Or(_truth(left), _truth(right)),
    "logical_not": lambda value: T.Not(_truth(value)),
    "float": real,
    "half": lambda value: real(real(value).astype("float16")),
    "bfloat16": lambda value: real(real(value).astype("bfloat16")),
    "int": lambda value: value.astype("int32"),
    "long": lambda value: value.astype("int64"),
    "bool": _truth,
    "tanh": _of_reals(_tanh),
    "sigmoid": _of_reals(lambda value: 1 / (1 + T.exp2(value * -LOG2_E))),
    "exp": _of_reals(lambda value: T.exp2(value * LOG2_E)),
    "exp2": _of_reals(T.exp2),
    "log": _of_reals(lambda value: T.log2(value) * (1 / LOG2_E)),
    "log2": _of_reals(T.log2),
    "sqrt": _of_reals(T.sqrt),
}
CASTS = {torch.float64: "float", torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat16"}
CASTS |= {torch.int64: "long", torch.int32: "int", torch.bool: "bool"}
