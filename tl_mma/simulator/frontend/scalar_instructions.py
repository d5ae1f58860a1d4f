"""The text of the PTX arithmetic that kernels spell out: moves, conversions, approximations and bit tricks."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..hardware import warps
from ..hardware.arithmetic import storage_type
from ..hardware.values import Array, Bits, Value, convert, numpy_type
from . import functions
from .closures import INT32, Expr, Step, advance, apply, concatenate, constant, from_bits, step
from .expressions import Expressions
from .forms import Qualifiers, Table, require
from .operands import Operand, as_number

FORMS = Table()
UINT32, FLOAT32 = numpy_type("uint32"), numpy_type("float32")

FORMS.add("mov.(u32|b32|s32)", "out i", lambda e, q, _, value: as_number(e, value))
FORMS.add("mov.(u64|b64|s64)", "out (l|n)", lambda e, q, _, value: as_number(e, value))
FORMS.add("mov.(f32|b32)", "out f", lambda e, q, _, value: value.value)
FORMS.add("mov.b64", "out {r}", lambda e, q, _, words: concatenate(words.items, numpy_type("uint64")))
FORMS.add("mov.b32", "out {h}", lambda e, q, _, halves: concatenate(halves.items, UINT32))
FORMS.add(
    "lop3.b32", "out i i i n", lambda e, q, _, *xs: apply(functions.three_input_logic, UINT32, *(x.value for x in xs))
)
FORMS.add(
    "mad.wide.u32",
    "out r r l",
    lambda e, q, _, a, b, base: advance(
        base.value, apply(lambda x, y: np.int64(x) * np.int64(y), numpy_type("int64"), a.value, b.value)
    ),
)
FORMS.add("max.NaN.f32", "out f f", lambda e, q, _, a, b: apply(np.maximum, FLOAT32, a.value, b.value))
FORMS.add("min.NaN.f32", "out f f", lambda e, q, _, a, b: apply(np.minimum, FLOAT32, a.value, b.value))
# A cache policy is opaque, and only ever a hint.
FORMS.add(r"createpolicy.fractional(.L2::evict_\w+)+.b64", "out( f)?", lambda *_: constant(0, numpy_type("uint64")))


@FORMS.form("prmt.b32", "out i i i")
def _permute(e: Expressions, q: Qualifiers, _: Operand, low: Operand, high: Operand, selector: Operand) -> Expr:
    """A byte that was never initialised taints only those that it is moved to."""

    def moved(pool: Bits, selector: Value) -> Bits:
        def pick(array: Array, nibbles: Value) -> Array:
            words = array.view(UINT32).astype(np.int64)
            return Bits.of(functions.permute_bytes(words[:, 0], words[:, 1], nibbles), UINT32).data

        return Bits(pick(pool.data, selector), None if pool.taint is None else pick(pool.taint, selector & 0x7777))

    pool = concatenate([replace(each.value, dtype=UINT32) for each in (low, high)], numpy_type("uint64"))
    return from_bits(apply(moved, UINT32, pool.bits(), selector.value), UINT32)


@FORMS.form("cvt.rn<relu:.relu>?<saturates:.satfinite>?.<type:b?f16>x2.f32", "out f f")
def _pack(e: Expressions, q: Qualifiers, _: Operand, high: Operand, low: Operand) -> Expr:
    dtype = storage_type(q["type"])
    limit = float(np.nextafter(dtype.type(np.inf), dtype.type(0))) if q["saturates"] else np.inf

    def narrow(value: Value) -> Value:
        return convert(np.clip(value, 0 if q["relu"] else -limit, limit), FLOAT32, dtype)

    return concatenate([apply(narrow, dtype, half.value) for half in (low, high)], UINT32)


@FORMS.form("<name:ex2|lg2|tanh|rcp|rsqrt|sqrt|sin|cos>.approx<flushes:.ftz>?.f32", "out f")
def _approximate(e: Expressions, q: Qualifiers, _: Operand, value: Operand) -> Expr:
    function = functions.math_function(q["name"], FLOAT32)
    smallest = np.finfo(FLOAT32).smallest_normal if q["flushes"] else 0

    def flushed(x: Value) -> Value:
        return x * ~(np.abs(x) < smallest)

    return apply(lambda x: flushed(function(flushed(x))), FLOAT32, value.value)  # type: ignore[misc]


@FORMS.form("<name:add|sub|mul|fma|max|min>(.rn)?.f32", "out f f( f)?")
def _single(e: Expressions, q: Qualifiers, _: Operand, *operands: Operand) -> Expr:
    require(len(operands) == (3 if q["name"] == "fma" else 2), f"{q['name']} is given {len(operands)} operands")
    return apply(functions.math_function(q["name"], FLOAT32), FLOAT32, *(x.value for x in operands))  # type: ignore[arg-type]


@FORMS.form("<name:add|sub|mul|fma|max|min>(.rn)?.<type:b?f16>x2", "out i i( i)?")
def _packed(e: Expressions, q: Qualifiers, _: Operand, *operands: Operand) -> Expr:
    require(len(operands) == (3 if q["name"] == "fma" else 2), f"{q['name']} is given {len(operands)} operands")
    dtype = storage_type(q["type"])
    pairs = [from_bits(replace(operand.value, dtype=UINT32).bits(), dtype) for operand in operands]
    return from_bits(apply(functions.math_function(q["name"], dtype), dtype, *pairs).bits(), UINT32)  # type: ignore[arg-type]


@FORMS.form("shfl.sync.<mode:idx|bfly|up|down>.b32", "out (r|f) i n i")
def _shuffle(e: Expressions, q: Qualifiers, _: Operand, value: Operand, lane: Operand, *rest: Operand) -> list[Step]:
    segment_mask, clamp = divmod(rest[0].number, 256)
    require(clamp == (0 if q["mode"] == "up" else 31), "only shuffles over whole segments are modelled")
    source = apply(lambda x: x & 31, INT32, lane.value)
    return [step(warps.shuffle, q["mode"], as_number(e, value).bits(), source, 32 - segment_mask)]
