"""An op's arguments as plain, hashable data, with the tensors inside them set apart. Dynamo can trace this."""

import builtins
import dataclasses
import dis
import json
import sys
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import lru_cache
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from tilelang import tvm

from tl_mma.ops.object_keys import LIBRARIES, is_library, key_of, object_of

Flat = tuple[Any, ...]  # a kind, then its parts
Function = TypeVar("Function")

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict}
_keys: dict[Any, str] = {}


class Opaque(TypeError):
    """A value whose effect on a call may change while it stays the same object."""


def constant(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant
def _key_of(value: Any) -> str:
    if value not in _keys:
        if isinstance(value, CodeType) and (modules := _imports(value) - {*LIBRARIES}):
            raise Opaque(f"{value.co_name} imports {min(modules)}, whose values may change; read them outside it")
        _keys[value] = key_of(value)
    return _keys[value]


def _imports(code: CodeType) -> set[str]:
    names = {each.argval.partition(".")[0] for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"}
    return names.union(*(_imports(each) for each in code.co_consts if isinstance(each, CodeType)))


def flatten(value: Any, tensors: list[torch.Tensor]) -> Flat:
    """Describe `value`, and append its tensors to `tensors`. A function is its code and the values that it reads."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return ("tensor",)
    if isinstance(value, ModuleType) and _is_library(value):
        return "object", _key_of(value)
    if value is None or isinstance(value, str | bool):
        return "literal", value
    if type(value) in (int, float, torch.SymInt, torch.SymFloat):
        if torch.compiler.is_compiling():
            value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
        return type(value).__name__, value
    if type(value) in (list, tuple):
        return type(value).__name__, *[flatten(each, tensors) for each in value]
    if type(value) is dict:
        return "dict", *[flatten(each, tensors) for each in value.items()]
    if isinstance(value, torch.dtype):
        return "object", _key_of(value)
    if isinstance(value, BuiltinFunctionType | FunctionType | type):
        if _is_library(value):
            if isinstance(value, FunctionType) and torch.compiler.is_compiling():
                # Dynamo knows a function by its code, which TileLang's wrappers share, and by what is read from it.
                [callable(cell.cell_contents) for cell in value.__closure__ or ()]
            return "object", _key_of(value)
        if isinstance(value, FunctionType):
            return _flatten_function(value, tensors)
    elif isinstance(value, Enum):
        return "record", _key_of(type(value)), flatten(value.value, tensors)
    elif dataclasses.is_dataclass(value) and _is_library(type(value)):
        fields = [getattr(value, each.name) for each in dataclasses.fields(value)]
        if torch.compiler.is_compiling() or any(isinstance(each, torch.Tensor) for each in fields):
            return "record", _key_of(type(value)), *[flatten(each, tensors) for each in fields]
        return "object", _key_of(value)
    elif isinstance(value, tvm.target.Target):
        return "object", _key_of(value)
    raise Opaque(
        f"a {type(value).__name__} cannot be an argument of a tl_mma op that is compiled, differentiated, planned or "
        "tuned, or be read by a function that is one; copy the numbers and tensors that are needed into local variables"
    )


@constant
def _module_name(value: Any) -> str:
    return value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""


def _is_library(value: Any) -> bool:
    return is_library(_module_name(value))


@constant
def _is_same(first: Any, second: Any) -> bool:
    return first is second


@constant
def _global_names(code: CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _global_names(each))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


@constant
def _constant_parts(function: Any) -> Flat:
    return flatten(_closed_over(function), [])


def _closed_over(function: Any) -> list[Any]:
    return [[cell.cell_contents for cell in function.__closure__ or ()], function.__defaults__, function.__kwdefaults__]


def _flatten_function(function: Any, tensors: list[torch.Tensor]) -> Flat:
    if _is_same(function, function):
        scope, rest = function.__globals__, flatten(_closed_over(function), tensors)
    else:  # it is made inside compiled code: Dynamo builds it anew for each use, and hides its globals and cells
        scope, rest = sys.modules[_module_name(function)].__dict__, _constant_parts(function)
    read = flatten({name: scope[name] for name in _global_names(function.__code__) if name in scope}, tensors)
    return "function", _key_of(function.__code__), rest, read


def rebuild(flat: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """The value that `flatten` described, around other tensors."""
    kind, *parts = flat
    if kind == "tensor":
        return next(tensors)
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](rebuild(each, tensors) for each in parts)
    if kind not in ("object", "record", "function"):
        return parts[0]
    known, rest = object_of(parts[0]), [rebuild(each, tensors) for each in parts[1:]]
    if kind == "function":
        (cells, defaults, keyword_defaults), scope = rest
        scope["__builtins__"] = builtins
        function = FunctionType(known, scope, None, defaults, tuple(map(CellType, cells)))
        function.__kwdefaults__ = keyword_defaults
        return function
    return known if kind == "object" else known(*rest)


@constant
def to_text(flat: Flat) -> str:
    return json.dumps(flat)


def from_text(text: str, tensors: Sequence[torch.Tensor]) -> Any:
    return rebuild(json.loads(text), iter(tensors)) if tensors else _from_text_alone(text)


@lru_cache(maxsize=1024)
def _from_text_alone(text: str) -> Any:
    return rebuild(json.loads(text), iter(()))
