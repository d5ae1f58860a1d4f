"""The one emitter: an instruction's text and operands travel in the TIR, and its C wrapper is derived from them.

A call is `call_extern(result type, wrapper name, text, signature, *operands)`. In the text, `%i` is operand i and
`%out` is the result. The signature has one entry for each operand:

    r l h f d   a 32, 64 or 16-bit integer, a float or a double, by value
    n           a compile-time integer
    p           an integer used as a predicate
    s           a pointer into shared memory, used as its 32-bit address
    +f*128      a pointer to 128 registers that are read and written (`=`: only written; no sign: only read)

A text in braces is a block of several lines, with registers and labels of its own. Of operand i's registers, `%i[2]` is
the third and `%i[:8]` the first eight. A text that ends in `// until true` is repeated until its `%out` predicate is
set. AMD's instructions get their wrappers from `amd_wrappers`.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilelang import tvm
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as build

from tl_mma.lowering import amd_wrappers

Expr = Any  # a TIR expression, or a Python number

_PREFIX = "tl_mma_"
_REPEAT = " // until true"
_C_TYPES = {"r": "unsigned", "l": "unsigned long long", "h": "unsigned short", "f": "float", "d": "double"}
_RESULT_KINDS = {"uint32": "r", "int32": "r", "uint64": "l", "handle": "l", "float32": "f", "bool": "p"}
_BITS = """template <class X> __device__ __forceinline__ unsigned long long SYMBOL(const X& x) {
  if constexpr (sizeof(X) > 8) return (unsigned long long)&x; else return (unsigned long long)x;
}
"""
_REFERENCE = re.compile(r"\$\((\w+)\)(?:\[(:?)(\d+)])?")
_OPERAND = re.compile(r"([+=]?)([rlhfdnps])(?:\*(\d+))?")


@dataclass(frozen=True)
class Instruction:
    """One line of assembly. Calling it gives a TIR expression; `emit` adds that to the kernel being built."""

    name: str
    text: str
    signature: str = ""
    result: str = "void"

    @classmethod
    def of_call(cls, node: Any) -> "Instruction | None":
        """The instruction that a TIR node calls, if it calls one."""
        if not isinstance(node, tvm.tirx.Call) or getattr(node.op, "name", "") != "tirx.call_extern":
            return None
        if not node.args[0].value.startswith(_PREFIX):
            return None
        symbol, text, signature = (argument.value for argument in list(node.args)[:3])
        return cls(symbol.removeprefix(_PREFIX).rpartition("_")[0], text, signature, str(node.dtype) or "void")

    def __call__(self, *operands: Expr) -> Expr:
        if len(operands) != len(self._operands):
            raise ValueError(f"{self.text!r} takes {len(self._operands)} operands, not {len(operands)}")
        return tvm.tirx.call_extern(self.result, self._symbol, self.text, self.signature, *operands)

    def emit(self, *operands: Expr) -> None:
        build.evaluate(self(*operands))

    @cached_property
    def _symbol(self) -> str:
        # TileLang caches on the program text, so the name must change whenever the wrapper does.
        return f"{_PREFIX}{self.name}_{hashlib.sha256(self._definition.encode()).hexdigest()[:8]}"

    @cached_property
    def _operands(self) -> list[tuple[str, str, str]]:
        return _OPERAND.findall(self.signature)

    @cached_property
    def _definition(self) -> str:
        """The C function that a call resolves to. It ignores the text and signature, which are already in it."""
        if amd_wrappers.is_amd_text(self.text):
            return amd_wrappers.definition(self.text, len(self._operands))
        parameters = ["const char*", "const char*"]
        bindings: dict[str, list[tuple[str, str]]] = {}  # placeholder -> (constraint, C expression) of each register
        before: list[str] = []
        after: list[str] = []
        result_kind = _RESULT_KINDS.get(self.result)
        if result_kind:
            bindings["out"] = [("=" + result_kind.replace("p", "r"), "out")]
        for index, (mode, kind, count) in enumerate(self._operands):
            parameter, bindings[str(index)] = _bind(f"x{index}", mode, kind, count)
            parameters.append(parameter)
            if kind == "p":
                before.append(f".reg .pred p{index}; setp.ne.b32 p{index}, $({index}), 0;")

        def reference(placeholder: re.Match[str]) -> str:
            key = placeholder[1]
            kind = result_kind or "p" if key == "out" else self._operands[int(key)][1]
            return f"p{key}" if kind == "p" else f"$({key})"

        line = re.sub(r"%(\d+|out)\b", reference, self.text.removesuffix(_REPEAT)).replace("%", "%%")
        if self.text.endswith(_REPEAT):
            before.append(".reg .pred pout; again:")
            after.append("@!pout bra again;")
        elif result_kind == "p":
            before.append(".reg .pred pout;")
            after.append("selp.b32 $(out), 1, 0, pout;")
        statement = _asm(" ".join(["{", *before, line, *after, "}"]) if before else line, bindings, bool(result_kind))
        c_type = _C_TYPES[result_kind.replace("p", "r")] if result_kind else "void"
        body = f"{c_type} out; {statement} return out;" if result_kind else statement
        return f"__device__ __forceinline__ {c_type} SYMBOL({', '.join(parameters)}) {{\n  {body}\n}}\n"


def _bind(name: str, mode: str, kind: str, count: str) -> tuple[str, list[tuple[str, str]]]:
    """An operand's C parameter, and the (constraint, expression) of each register that it supplies."""
    if count:
        return f"const void* {name}", [(mode + kind, f"(({_C_TYPES[kind]}*){name})[{i}]") for i in range(int(count))]
    if kind == "s":
        return f"const void* {name}", [("r", f"(unsigned)__cvta_generic_to_shared({name})")]
    if kind == "l":  # an integer, a pointer, or a tensor map, which is passed by its address
        return f"const auto& {name}", [("l", f"tl_mma_bits({name})")]
    kind = kind.replace("p", "r")
    return f"{_C_TYPES.get(kind, 'int')} {name}", [(kind, name)]


def _asm(text: str, bindings: dict[str, list[tuple[str, str]]], has_result: bool) -> str:
    """An asm statement. `$(key)` in the text becomes that operand's registers, numbered outputs first."""
    registers = [(key, constraint, value) for key, group in bindings.items() for constraint, value in group]
    outputs = [register for register in registers if register[1][0] in "+="]
    inputs = [register for register in registers if register[1][0] not in "+="]
    numbers: dict[str, list[str]] = {key: [] for key in bindings}
    for number, (key, _, _) in enumerate(outputs + inputs):
        numbers[key].append(f"%{number}")

    def spelled(reference: re.Match[str]) -> str:
        key, is_run, bound = reference.groups()
        if bound is None:
            return ", ".join(numbers[key])
        return ", ".join(numbers[key][: int(bound)]) if is_run else numbers[key][int(bound)]

    text = _REFERENCE.sub(spelled, text)
    lists = [", ".join(f'"{constraint}"({value})' for _, constraint, value in group) for group in (outputs, inputs)]
    if has_result and text.startswith(
        ("mov", "cvt", "mapa", "ex2", "rcp")
    ):  # pure, so the compiler may hoist and share it
        return f'asm("{text}" : {lists[0]} : {lists[1]});'
    return f'asm volatile("{text}" : {lists[0]} : {lists[1]} : "memory");'


def wrappers(instructions: Iterable[Instruction]) -> str:
    """The C source that calls to these instructions need. Kernels that share a file may each import theirs."""
    instructions = list(instructions)
    definitions = {instruction._symbol: instruction._definition for instruction in instructions}
    if any(amd_wrappers.is_amd_text(instruction.text) for instruction in instructions):  # markers must not be PTX there
        definitions |= {
            each._symbol: amd_wrappers.definition("", len(each._operands)) for each in instructions if not each.text
        }
    if any(instruction.text.startswith("v_mfma_i32") for instruction in instructions):
        definitions["tl_mma_byte_vectors"] = amd_wrappers.BYTE_VECTORS
    if any("tl_mma_bits" in definition for definition in definitions.values()):
        definitions = {"tl_mma_bits": _BITS} | definitions
    return "".join(
        f"#ifndef HAS_{symbol}\n#define HAS_{symbol}\n{definition.replace('SYMBOL', symbol)}#endif\n"
        for symbol, definition in definitions.items()
    )


def bind(value: Expr, name: str) -> Expr:
    """Evaluate `value` once, here, under a name that the generated source shows."""
    return build.bind(value, var=tvm.tirx.Var(name, value.dtype)) if isinstance(value, tvm.tirx.PrimExpr) else value


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    """What is emitted inside runs only where `condition` holds."""
    if condition is True:
        yield
    else:
        with build.If(condition), build.Then():
            yield


@contextmanager
def unrolled(count: int, name: str) -> Iterator[Expr]:
    """A loop that the compiler unrolls, so that TileLang has one copy of its body to simplify. Yields its index."""
    if count == 1:
        yield 0
    else:
        with build.unroll(count) as index:
            yield IRBuilder.name(name, index)


def unsigned(value: Expr) -> Expr:
    return tvm.tirx.const(value, "uint32") if isinstance(value, int) else value.astype("uint32")
