"""Splits an instruction's text into guard, opcode and operands.

Each operand has a shape, which the instruction table matches: a scalar's signature letter (`n` for a literal too),
`out`, `_`, `[r]` or `[l]` for an address, `[l,{r}]` for a tensor map and coordinates, and `{r}`, `{=f}` or `{+f}` for
registers that are read, written or both. AMD's trailing modifiers, such as ` offset:16`, stay with the opcode.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..faults import KernelFault
from ..hardware.memory import shared_address
from ..hardware.values import convert, numpy_type, wrap
from .closures import BLOCK, BOOL, INT32, THREAD, Expr, advance, apply, constant, registers
from .expressions import Expressions, Node

_ENTRY = re.compile(r"(?P<mode>[+=]?)(?P<kind>[rlhfdnps])(?:\*(?P<count>\d+))?")
_SCALAR_TYPES = {"r": "uint32", "l": "uint64", "h": "uint16", "f": "float32", "d": "float64", "p": "bool"}
_LINE = re.compile(
    r"(?:@(?P<negated>!?)(?P<guard>%\d+) +)?(?P<opcode>[\w.:]+) *(?P<operands>[^;]*?)(?P<modifiers>( \w+:\d+)*);?"
)
_TOP_LEVEL_COMMA = re.compile(r",(?![^{]*})(?![^\[]*])")
_SPECIAL_REGISTERS = {
    "%laneid": Expr(lambda group: group.threads.lane_of_thread, INT32, frozenset({THREAD})),
    "%nctaid.x": Expr(lambda group: group.block.launch.grid[0], INT32, frozenset({BLOCK})),
    "%cluster_ctarank": Expr(lambda group: group.block.rank, INT32, frozenset({BLOCK})),
    "%cluster_nctarank": Expr(lambda group: len(group.block.cluster.blocks), INT32, frozenset({BLOCK})),
}
UNTIL_TRUE = " // until true"


@dataclass(frozen=True)
class Operand:
    shape: str
    value: Expr
    size: int = 0  # of a list of registers, in bytes
    items: tuple[Expr, ...] = ()  # a list's scalars, or a tensor map's coordinates
    run: tuple[Expr, int] | None = None
    element: Callable[[int], Expr] | None = None  # by its offset in bytes, in a run that is only read

    @property
    def number(self) -> int:
        return int(self.value.constant)


@dataclass(frozen=True)
class Line:
    opcode: str
    operands: list[Operand]
    guard: Expr | None
    until_true: bool
    destination: Operand | None  # a single register that takes the place of `%out`


Names = dict[str, Operand]  # `%0` and the other arguments, and the registers of a block


def _argument(e: Expressions, entry: str, node: Node) -> Operand:
    """One argument of the wrapper, converted as its C parameter would."""
    match = _ENTRY.fullmatch(entry.strip())
    if match is None or (match["mode"] and not match["count"]):
        raise KernelFault("illegal instruction", f"{entry!r} is no operand signature")
    kind, value = match["kind"], e(node)
    if match["count"]:
        dtype = numpy_type(_SCALAR_TYPES[kind])
        size = int(match["count"]) * dtype.itemsize
        if match["count"] == "1":  # it may also stand outside braces
            return Operand(match["mode"] + kind, e.load(value, size, dtype), run=(value, size))

        def element(offset_bytes: int) -> Expr:
            return e.load(advance(value, constant(offset_bytes)), dtype.itemsize, dtype)

        return Operand(f"{match['mode']}{kind}*", value, run=(value, size), element=None if match["mode"] else element)
    if kind == "n" and value.constant is None:
        raise KernelFault("illegal instruction", f"the immediate operand {node} is not a constant")
    if kind == "s":  # it stays a pointer, so that faults can name its buffer
        return Operand("r", value)
    if str(node.dtype) == "handle":
        if kind != "l":
            raise KernelFault("illegal instruction", f"a pointer is given as an operand of kind {kind}")
        return Operand(kind, value)
    if kind == "n":
        return Operand(kind, value)
    source, target = value.dtype, numpy_type(_SCALAR_TYPES[kind])
    if source.itemsize == target.itemsize and source.kind in "iu" and target.kind == "u":
        return Operand(kind, replace(apply(lambda x: wrap(x, target), target, value), raw=value.raw))
    return Operand(kind, value if source == target else apply(lambda x: convert(x, source, target), target, value))


def as_number(e: Expressions, operand: Operand) -> Expr:
    """A scalar operand, with a pointer turned into its address."""
    value = operand.value
    if operand.shape == "l":
        return e.number(value)
    if operand.shape == "r" and value.dtype.itemsize == 8:
        return Expr(
            lambda group: shared_address(group, value.value(group)), numpy_type("uint32"), value.inputs | {BLOCK}
        )
    return value


def _operand(text: str, arguments: Names) -> Operand:
    text = text.strip()
    if text in ("_", "off", "%out", "_|%out"):
        return Operand(text.replace("%", ""), constant(0))
    if text in _SPECIAL_REGISTERS:
        return Operand("r", _SPECIAL_REGISTERS[text])
    if text in arguments:
        return arguments[text]
    if (match := re.fullmatch(r"(%\d+)\[(:?)(\d+)]", text)) and (whole := _operand(match[1], arguments)).run:
        kind = whole.shape.strip("+=*")
        size = int(match[3]) * numpy_type(_SCALAR_TYPES[kind]).itemsize
        if match[2] and size <= whole.run[1]:
            return replace(whole, run=(whole.run[0], size))
        if not match[2] and size < whole.run[1] and whole.element:
            return Operand(kind, whole.element(size))
    if re.fullmatch(r"-?(0x[\da-fA-F]+|0|[1-9]\d*)", text):
        return Operand("n", constant(wrap(int(text, 0), numpy_type("int64"))))
    if re.fullmatch(r"0[fF][\da-fA-F]{8}", text):
        single = numpy_type("float32")
        return Operand("f", constant(single.type(struct.unpack(">f", bytes.fromhex(text[2:]))[0]), single))
    if match := re.fullmatch(r"\{(.*)}", text):
        return _list([_operand(item, arguments) for item in match[1].split(",")])
    if match := re.fullmatch(r"\[ *(%\d+) *, *(\{.*}) *]", text):
        base, corner = _operand(match[1], arguments), _operand(match[2], arguments)
        return Operand(f"[{base.shape},{corner.shape if corner.items else '?'}]", base.value, items=corner.items)
    if match := re.fullmatch(r"\[ *(%\d+) *(?:\+ *(\S+?) *)?]", text):
        base, offset = _operand(match[1], arguments), _operand(match[2] or "0", arguments)
        if offset.shape == "n":
            return Operand(f"[{base.shape}]", advance(base.value, offset.value) if offset.number else base.value)
    raise KernelFault("not modelled", f"the operand `{text}`")


def _list(items: list[Operand]) -> Operand:
    shapes = {item.shape.rstrip("*") for item in items if item.shape != "n"} or {"r"}
    if len(shapes) != 1:
        raise KernelFault("illegal instruction", f"a list mixes operands of kinds {sorted(shapes)}")
    size = sum(item.run[1] if item.run else item.value.dtype.itemsize for item in items)
    scalars = () if any(item.shape.endswith("*") for item in items) else tuple(item.value for item in items)
    return Operand(f"{{{shapes.pop()}}}", registers([item.run or item.value for item in items]), size, scalars)


def named(e: Expressions, signature: str, nodes: tuple[Node, ...]) -> Names:
    entries = signature.split(",") if signature else []
    if len(entries) != len(nodes):
        raise KernelFault("illegal instruction", f"the signature {signature!r} is given {len(nodes)} operands")
    return {f"%{index}": _argument(e, *pair) for index, pair in enumerate(zip(entries, nodes, strict=True))}


def parse(text: str, arguments: Names) -> Line:
    line = _LINE.fullmatch(text.removesuffix(UNTIL_TRUE).strip())
    if line is None:
        raise KernelFault("not modelled", "text that is not exactly one instruction")
    guard = None
    if line["guard"]:
        predicate, negated = _operand(line["guard"], arguments), bool(line["negated"])
        if predicate.shape != "p":
            raise KernelFault("illegal instruction", f"the guard {line['guard']} is not a predicate")
        guard = apply(lambda holds: holds != negated, BOOL, predicate.value)
    operands = [_operand(item, arguments) for item in _TOP_LEVEL_COMMA.split(line["operands"]) if item.strip()]
    destination = operands[0] if operands and re.fullmatch(r"[+=]\w", operands[0].shape) else None
    operands = [replace(x, shape=x.shape[1]) if re.fullmatch(r"\+\w", x.shape) else x for x in operands]
    if destination:
        operands[0] = Operand("out", constant(0))
    return Line(line["opcode"] + line["modifiers"], operands, guard, text.endswith(UNTIL_TRUE), destination)
