"""Follows a block of assembly in braces, which has registers, labels and branches of its own.

Its integer arithmetic becomes expressions. A branch on a constant is taken, which unrolls loops, and a branch on a
run-time value splits the path in two.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator

import numpy as np

from ..faults import KernelFault
from ..hardware.values import Value, numpy_type, wrap
from .closures import BOOL, Expr, apply
from .forms import require
from .operands import Line, Names, Operand, parse

_LONGEST_PATH = 10_000
_STATEMENT = re.compile(r"\s*(\w+:(?!:)|[^;]+;)")
_DECLARATION = re.compile(r"\.reg \.(?P<type>pred|b32|b64) (?P<names>[\w, ]+);")
_BRANCH = re.compile(r"(?:@(?P<guard>\w+) )?bra\.uni (?P<label>\w+);")
_ASSIGNMENT = re.compile(r"(?P<opcode>(?:mov|add|mad|setp)\.[\w.]+) (?P<name>[a-z]\w*), (?P<sources>[^;]+);")
_TYPES = {"r": numpy_type("uint32"), "l": numpy_type("uint64"), "p": BOOL}
_SHAPES = {"b32": "r", "b64": "l", "pred": "p"}

# By opcode: the shape of the result, those of the sources (`r` may be a literal), and the function of wide integers.
_ARITHMETIC: dict[str, tuple[str, str, Callable[..., Value]]] = {
    "mov.b32": ("r", "r", lambda x: x),
    "mov.b64": ("l", "{r}", lambda low, high: np.uint64(high) << np.uint64(32) | np.uint64(low)),
    "add.u32": ("r", "r r", operator.add),
    "mad.lo.u32": ("r", "r r r", lambda x, y, z: x * y + z),
}
for _name in "eq", "ne", "lt", "gt":
    _ARITHMETIC[f"setp.{_name}.u32"] = "p", "r r", getattr(operator, _name)
    _ARITHMETIC[f"setp.{_name}.s32"] = "p", "r r", lambda *xs, name=_name: getattr(operator, name)(*map(np.int32, xs))


def lines(text: str, arguments: Names) -> Iterator[tuple[Expr | None, Line]]:
    """The other instructions of every path, each with the condition under which that path is taken."""
    statements = _STATEMENT.findall(text.strip()[1:-1])
    shapes: dict[str, str] = {}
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
                require(f"{branch['label']}:" in statements, f"there is no label {branch['label']}")
                target = statements.index(f"{branch['label']}:")
                taken = _predicate(branch["guard"], names) if branch["guard"] else None
                if taken is None or taken.constant is not None:
                    position = target if taken is None or taken.constant else position
                elif target < position:
                    raise KernelFault("not modelled", "a loop in a block whose end is a run-time value")
                else:
                    paths.append((target, dict(names), _both(condition, taken)))
                    condition = _both(condition, apply(np.logical_not, BOOL, taken))
            elif (assigned := _ASSIGNMENT.fullmatch(statement)) and assigned["name"] in shapes:
                sources = parse(f"{assigned['opcode']} {assigned['sources']};", names)
                names[assigned["name"]] = _computed(sources, shapes[assigned["name"]])
            elif not statement.endswith(":"):
                yield condition, parse(statement, names)
        else:
            raise KernelFault("not modelled", f"a block that runs more than {_LONGEST_PATH} instructions")


def _predicate(name: str, names: Names) -> Expr:
    require(name in names and names[name].shape == "p", f"the guard {name} is not a predicate that has been set")
    return names[name].value


def _both(first: Expr | None, second: Expr) -> Expr:
    return second if first is None else apply(operator.and_, BOOL, first, second)


def _computed(line: Line, shape: str) -> Operand:
    if line.opcode not in _ARITHMETIC:
        raise KernelFault("not modelled", f"{line.opcode} into a block's own register")
    result, takes, function = _ARITHMETIC[line.opcode]
    given = " ".join(operand.shape for operand in line.operands).replace("n", "r")
    require((shape, given) == (result, takes), f"{line.opcode} does not take operands of the kinds ({shape} {given})")
    dtype = _TYPES[shape]

    def compute(*values: Value) -> Value:
        value = function(*(np.int64(each) & 0xFFFFFFFF for each in values))
        return value if shape == "p" else wrap(value, dtype)

    sources = [item for operand in line.operands for item in operand.items or [operand.value]]
    return Operand(shape, apply(compute, dtype, *sources))
