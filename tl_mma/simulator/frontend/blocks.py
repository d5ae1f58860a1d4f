"""Follows a block of assembly in braces, which has registers, labels and branches of its own.

What it computes becomes expressions. A branch on a constant is taken, which unrolls loops, and a jump through
a table splits the path.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ..faults import KernelFault
from ..hardware.values import Value, collapse, numpy_type, wrap
from .closures import BOOL, Expr, apply
from .forms import Translation, require
from .operands import Line, Names, Operand, parse

_LONGEST_PATH = 10_000
_STATEMENT = re.compile(r"\s*(\w+:(?!:)|[^;]+;)")
_DECLARATION = re.compile(r"\.reg \.(?P<type>pred|b32|b64) (?P<names>[\w, ]+);")
_BRANCH = re.compile(r"(?:@(?P<guard>\w+) )?bra\.uni (?P<label>\w+);")
_TABLE = re.compile(r"\.branchtargets (?P<labels>[\w, ]+);")
_JUMP = re.compile(r"brx\.idx\.uni (?P<index>\w+), (?P<table>\w+);")
_ASSIGNMENT = re.compile(r"(?P<opcode>[\w.]+) (?P<name>[a-z]\w*), (?P<sources>[^;]+);")
_TYPES = {"r": numpy_type("uint32"), "l": numpy_type("uint64"), "p": BOOL}
_SHAPES = {"b32": "r", "b64": "l", "pred": "p"}

# By opcode: the shape of the result, those of the sources (`r` may be a literal), and the function of wide integers.
_ARITHMETIC: dict[str, tuple[str, str, Callable[..., Value]]] = {
    "mov.b32": ("r", "r", lambda x: x),
    "mov.b64": ("l", "{r}", lambda low, high: np.uint64(high) << np.uint64(32) | np.uint64(low)),
    "add.u32": ("r", "r r", operator.add),
    "mad.lo.u32": ("r", "r r r", lambda x, y, z: x * y + z),
    **{f"setp.{name}.u32": ("p", "r r", getattr(operator, name)) for name in ("eq", "ne", "lt")},
}


def lines(text: str, arguments: Names, decode: Callable[[Line], Translation]) -> Iterator[tuple[Expr | None, Line]]:
    """The other instructions of every path, each with the condition under which that path is taken."""
    statements = _STATEMENT.findall(text.strip()[1:-1])
    shapes: dict[str, str] = {}
    tables: dict[str, list[str]] = {}
    paths: list[tuple[int, Names, Expr | None]] = [(0, dict(arguments), None)]
    while paths:
        position, names, condition = paths.pop()
        for _ in range(_LONGEST_PATH):
            if position == len(statements):
                break
            statement, position = statements[position], position + 1
            if declared := _DECLARATION.fullmatch(statement):
                shapes |= dict.fromkeys(re.findall(r"\w+", declared["names"]), _SHAPES[declared["type"]])
            elif branch := _BRANCH.fullmatch(statement):
                taken = _predicate(branch["guard"], names) if branch["guard"] else None
                if taken is not None and taken.constant is None:
                    raise KernelFault("not modelled", "a branch in a block on a run-time value")
                position = _position(statements, branch["label"]) if taken is None or taken.constant else position
            elif jump := _JUMP.fullmatch(statement):
                if condition is not None:
                    raise KernelFault("not modelled", "a second jump through a table in one block")
                require(jump["index"] in names and jump["table"] in tables, "a jump needs an index and a table")
                index, labels = names[jump["index"]].value, tables[jump["table"]]
                for label in dict.fromkeys(labels):
                    chosen = apply(partial(_chooses, labels, label), BOOL, index)
                    paths.append((_position(statements, label), dict(names), chosen))
                break
            elif table := _TABLE.fullmatch(statement):
                tables[statements[position - 2].removesuffix(":")] = table["labels"].split(", ")
            elif (assigned := _ASSIGNMENT.fullmatch(statement)) and assigned["name"] in shapes:
                line, shape = (
                    parse(f"{assigned['opcode']} %out, {assigned['sources']};", names),
                    shapes[assigned["name"]],
                )
                value = _computed(line, shape) if line.opcode in _ARITHMETIC else decode(line)
                if not isinstance(value, Expr) or value.dtype.itemsize != _TYPES[shape].itemsize:
                    raise KernelFault("not modelled", f"{line.opcode} into the block's register {assigned['name']}")
                names[assigned["name"]] = Operand(shape, value)
            elif not statement.endswith(":"):
                yield condition, parse(statement, names)
        else:
            raise KernelFault("not modelled", f"a block that runs more than {_LONGEST_PATH} instructions")


def _position(statements: list[str], label: str) -> int:
    require(f"{label}:" in statements, f"there is no label {label}")
    return statements.index(f"{label}:")


def _chooses(labels: list[str], label: str, index: Value) -> bool:
    index = collapse(index)
    require(np.ndim(index) == 0 and 0 <= index < len(labels), f"a jump's index must be one of 0 to {len(labels) - 1}")
    return bool(labels[index] == label)


def _predicate(name: str, names: Names) -> Expr:
    require(name in names and names[name].shape == "p", f"the guard {name} is not a predicate that has been set")
    return names[name].value


def _computed(line: Line, shape: str) -> Expr:
    result, takes, function = _ARITHMETIC[line.opcode]
    given = " ".join(operand.shape for operand in line.operands[1:]).replace("n", "r")
    require((shape, given) == (result, takes), f"{line.opcode} does not take operands of the kinds ({shape} {given})")
    dtype = _TYPES[shape]

    def compute(*values: Value) -> Value:
        value = function(*(np.int64(each) & 0xFFFFFFFF for each in values))
        return value if shape == "p" else wrap(value, dtype)

    sources = [item for operand in line.operands[1:] for item in operand.items or [operand.value]]
    return apply(compute, dtype, *sources)
