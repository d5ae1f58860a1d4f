"""Text for the objects among an op's arguments, which `torch.library` does not take.

A key says what its object is, so any process can read it. That matters to a graph from PyTorch's disk cache, whose
backward pass names objects that this process has never seen.
"""

import base64
import dataclasses
import hashlib
import json
import marshal
import sys
from collections.abc import Iterator
from enum import Enum
from functools import reduce
from importlib import import_module
from types import CodeType, ModuleType
from typing import Any

from tilelang import tvm

LIBRARIES = ("torch", "tilelang", "tvm", "math", "operator", "builtins", "tl_mma")  # taken never to change

_PYTHON = sys.implementation.cache_tag
_objects: dict[str, Any] = {}


def key_of(value: Any) -> str:
    """The key of a module, a class, a library's function or record, a type of element, a target, or code."""
    key = json.dumps(_description(value))
    _objects[key] = value
    return key


def object_of(key: str) -> Any:
    if key not in _objects:
        try:
            _objects[key] = _described(json.loads(key))
        except (LookupError, AttributeError, ImportError, ValueError) as error:
            raise RuntimeError(
                f"a graph from another process passes {key[:80]} to a tl_mma op, and this one cannot rebuild it "
                f"({error}); export the graph again, or compile with TORCHINDUCTOR_AUTOGRAD_CACHE=0"
            ) from None
    return _objects[key]


def _description(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is tuple:
        return {"tuple": [*map(_description, value)]}
    if isinstance(value, CodeType):
        return {"code": [value.co_name, _PYTHON, base64.b64encode(marshal.dumps(value)).decode()]}
    if isinstance(value, tvm.target.Target):
        return {"target": [str(value)]}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {each.name: _description(getattr(value, each.name)) for each in dataclasses.fields(value) if each.init}
        return {"record": [_description(type(value)), fields]}
    if place := next(_places(value), None):
        return {"name": place}
    return {"local": [type(value).__name__, hashlib.sha256(f"{id(value)} {value!r}".encode()).hexdigest()[:12]]}


def _described(description: Any) -> Any:
    if not isinstance(description, dict):
        return description
    ((kind, parts),) = description.items()
    if kind == "tuple":
        return tuple(map(_described, parts))
    if kind == "code":
        if parts[1] != _PYTHON:
            raise ValueError(f"its code is for {parts[1]}")
        return marshal.loads(base64.b64decode(parts[2]))
    if kind == "target":
        return tvm.target.Target(json.loads(parts[0]))
    if kind == "record":
        return _described(parts[0])(**{name: _described(each) for name, each in parts[1].items()})
    if kind == "name":
        return _at(*parts)
    raise ValueError("no module has a name for it")


def _at(module: str, *path: str) -> Any:
    return reduce(getattr, path, import_module(module) if is_library(module) else sys.modules[module])


def is_library(module: str) -> bool:
    return module.partition(".")[0] in LIBRARIES


def _places(value: Any) -> Iterator[list[str]]:
    """A module and the attributes that lead from it to `value`."""
    if isinstance(value, ModuleType):
        yield [value.__name__]
    owner = type(value) if isinstance(value, Enum) else value
    path = [*getattr(owner, "__qualname__", "").split("."), *([value.name] if owner is not value else [])]
    module = getattr(owner, "__module__", None) or ""
    if reduce(lambda parent, name: getattr(parent, name, None), path, sys.modules.get(module)) is value:
        yield [module, *path]
    # A wrapper may have the name of what it wraps, and a dtype has none.
    for module in sorted(filter(is_library, list(sys.modules)), key=lambda name: (name.count("."), name)):
        members = getattr(sys.modules[module], "__dict__", {})
        yield from ([module, name] for name, member in list(members.items()) if member is value)
