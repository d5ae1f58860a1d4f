"""Decodes instruction text, as the assembler gets it, into the steps that TileLang's intrinsics also become."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ..faults import KernelFault
from ..hardware import mbarriers, warps
from ..hardware.threads import no_effect
from ..hardware.values import DType, numpy_type
from . import amd_instructions, blocks, matrix_instructions, operands, scalar_instructions, system_instructions
from .closures import Expr, Step, from_bits, step
from .expressions import Expressions, Node, scalar_type

_FORMS = [*matrix_instructions.FORMS, *system_instructions.FORMS, *scalar_instructions.FORMS, *amd_instructions.FORMS]


def decode(e: Expressions, call: Node, text: Node, signature: Node, *arguments: Node) -> Expr | list[Step]:
    if not text.value:  # only pins registers for the compiler
        return [step(no_effect)]
    try:
        names = operands.named(e, signature.value, arguments)
        is_block = text.value.startswith("{")
        decoded = _decode_block(e, text.value, names) if is_block else _decode(e, operands.parse(text.value, names))
    except KernelFault as fault:
        quote = "" if fault.detail.endswith("`") else f", in `{text.value}`"
        raise KernelFault(fault.kind, fault.detail + quote) from None
    return _in_register(decoded, scalar_type(call.dtype)) if isinstance(decoded, Expr) and call.dtype.lanes else decoded


def _in_register(result: Expr, dtype: DType) -> Expr:
    """A register has no type of its own, and a narrower integer is extended to fill it."""
    if result.dtype == dtype:
        return result
    if result.dtype.itemsize < dtype.itemsize:
        result = replace(result, dtype=numpy_type(f"uint{8 * dtype.itemsize}"), raw=None)
    return from_bits(result.bits(), dtype)


def _decode_block(e: Expressions, text: str, names: operands.Names) -> list[Step]:
    steps: list[Step] = []
    for condition, line in blocks.lines(text, names, partial(_decode, e)):
        decoded = _decode(e, line)
        if isinstance(decoded, Expr) or line.guard is not None:
            raise KernelFault("not modelled", f"a guard or a result of {line.opcode} in a block")
        steps += [replace(each, guard=condition) for each in decoded]
    return steps


def _decode(e: Expressions, line: operands.Line) -> Expr | list[Step]:
    known = [(form, match) for form in _FORMS if (match := form.opcode.fullmatch(line.opcode))]
    if not known:
        raise KernelFault("not modelled", f"the instruction {line.opcode}, or one of its qualifiers")
    shapes = " ".join(operand.shape for operand in line.operands)
    fitting = [(form, match) for form, match in known if form.operands.fullmatch(shapes)]
    if not fitting:
        raise KernelFault("illegal instruction", f"{line.opcode} does not take operands of the kinds ({shapes})")
    form, match = fitting[0]
    decoded = form.build(e, match, *line.operands)
    if line.until_true:
        if isinstance(decoded, Expr) or decoded[0].operation is not mbarriers.test:
            raise KernelFault("not modelled", "retrying anything but an mbarrier wait")
        decoded = [replace(decoded[0], operation=mbarriers.wait)]
    if line.destination and line.destination.run:
        dtype = line.destination.value.dtype
        result = _in_register(decoded, dtype) if isinstance(decoded, Expr) else e.result_of(decoded, dtype)
        decoded = [step(warps.store, line.destination.run[0], result.bits())]
    if line.guard is None:
        return decoded
    if isinstance(decoded, Expr):
        raise KernelFault("not modelled", "the result of a guarded instruction")
    return [replace(each, guard=line.guard) for each in decoded]
