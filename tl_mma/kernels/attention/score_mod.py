"""A user's `score_mod`, recorded as a tree of operations and replayed inside a kernel.

The tree is the cache key. So a lambda that is made anew for each call compiles once, and one whose captured numbers
have changed compiles again. Captured tensors are passed at each launch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, NoReturn

import tilelang.language as T
import torch
from tilelang import tvm

from tl_mma import language as tl_mma
from tl_mma.kernels.attention.score_operations import CASTS, OPERATIONS, real
from tl_mma.kernels.epilogue import Formula

Expr = Any
Tree = tuple[Any, ...]  # an operation's name, then its operands

_SCORE, _QUERY, _KEY = ("argument", 0), ("argument", 3), ("argument", 4)
_MINUS = "constant", -1, "int32"
_DIRECTIONS = {("sub", _KEY, _QUERY): 1.0, ("sub", _QUERY, _KEY): -1.0}  # how a distance changes with the key
_TYPED_LIKE = {"tanh": "exp", "minimum": "sub", "maximum": "sub"}  # their own expressions need a chip
_HUGE, _STEEPEST = 3e38, 1e30
_TABLE_TYPES = ("float32", "float16", "bfloat16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
_BINARY_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide"}
_BINARY_OPERATORS |= {"mod": "remainder", "pow": "pow", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_OTHER_OPERATORS = {name: name for name in ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")}
_OTHER_OPERATORS |= {"invert": "bitwise_not"}


class _GivenToTileLang(Exception):
    """The function uses TileLang's functions, such as T.tanh, and so needs TIR expressions as its arguments."""


def _clamp(value: "_Value", min: Any = None, max: Any = None) -> "_Value":
    value = value if min is None else value.apply("maximum", value, min)
    return value if max is None else value.apply("minimum", value, max)


def _to(value: "_Value", like: Any = None, dtype: Any = None, *, device: Any = None) -> "_Value":
    """A device changes nothing, since every value is in the kernel."""
    wanted = dtype or (like.dtype if isinstance(like, _Value | torch.Tensor) else like)
    if wanted is None or isinstance(wanted, torch.device) or str(wanted).startswith(("cpu", "cuda")):
        return value
    if wanted not in CASTS:
        raise TypeError(f"score_mod casts to {wanted!r}, but may cast to {', '.join(map(str, CASTS))}")
    return value.apply(CASTS[wanted], value)


_COMPOUNDS: dict[str, Callable[..., "_Value"]] = {
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda value, min: _clamp(value, min=min),
    "clamp_max": lambda value, max: _clamp(value, max=max),
    "min": lambda value, other: _clamp(value, max=other),
    "max": lambda value, other: _clamp(value, min=other),
    "relu": lambda value, inplace=False: _clamp(value, min=0),
    "square": lambda value: value.apply("mul", value, value),
    "rsqrt": lambda value: 1 / value.sqrt(),
    "double": lambda value: value.float(),
    "to": _to,
    "type_as": _to,
    "masked_fill": lambda self, mask, value: self.apply("where", mask, value, self),
}


class _Value:
    """Stands for a scalar while `score_mod` runs, and records what is done with it."""

    device = None  # torch then leaves a tensor where it is

    def __init__(self, tree: Tree, tables: list[torch.Tensor]) -> None:
        self.tree, self.tables = tree, tables

    def apply(self, name: str, *operands: Any) -> "_Value":
        return _Value((name, *map(self.tree_of, operands)), self.tables)

    def tree_of(self, operand: Any) -> Tree:
        if isinstance(operand, _Value):
            return operand.tree
        if isinstance(operand, torch.Tensor):
            is_number = operand.is_cpu and not operand.ndim and not operand.requires_grad  # as in torch.tensor(0.5)
            return self.tree_of(operand.item()) if is_number else self.element(operand, ()).tree
        if isinstance(operand, bool):
            return "constant", operand, "bool"
        if isinstance(operand, Integral):
            return "constant", int(operand), "int32" if abs(int(operand)) < 2**31 else "int64"
        if isinstance(operand, Real):
            return "constant", float(operand), "float32"
        if isinstance(operand, tvm.tirx.PrimExpr):  # such as T.float32(0.5)
            raise _GivenToTileLang
        raise TypeError(f"score_mod gives or uses {operand!r}, but it works on its arguments, numbers and tensors")

    def element(self, table: torch.Tensor, indices: tuple[Any, ...]) -> "_Value":
        dtype = str(table.dtype).removeprefix("torch.")
        if len(indices) != table.ndim or dtype not in _TABLE_TYPES or not table.numel():
            raise ValueError(
                f"score_mod gives {len(indices)} indices to a {dtype} tensor of shape {tuple(table.shape)}, but must "
                f"pick one element, as in bias[head, query, key], of one of these types: {', '.join(_TABLE_TYPES)}"
            )
        if not any(table is known for known in self.tables):
            self.tables.append(table)
        number = next(number for number, known in enumerate(self.tables) if table is known)
        return _Value(("element", number, *map(self.tree_of, indices)), self.tables)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> "_Value":
        name = function.__name__
        if name == "__getitem__":
            indices = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            return next(index for index in indices if isinstance(index, cls)).element(arguments[0], indices)
        value = next(each for each in (*arguments, *(keywords or {}).values()) if isinstance(each, cls))
        return value._call(name, function is getattr(torch.Tensor, name, None), *arguments, **keywords or {})

    def _call(self, name: str, is_method: bool, *operands: Any, **keywords: Any) -> "_Value":
        if name in _COMPOUNDS and operands:
            return _COMPOUNDS[name](_Value(self.tree_of(operands[0]), self.tables), *operands[1:], **keywords)
        if name == "astype":
            raise _GivenToTileLang
        if name not in OPERATIONS | _COMPOUNDS:
            known = ", ".join(sorted(OPERATIONS | _COMPOUNDS))
            raise TypeError(f"score_mod uses `{name}`, but may use operators and torch's {known}")
        if keywords:
            raise TypeError(f"score_mod passes {', '.join(keywords)} to torch.{name}; pass its operands by position")
        if name == "where" and len(operands) != 3:
            raise TypeError("score_mod must give `where` a condition and both values")
        if name == "where" and is_method:  # x.where(condition, y)
            operands = operands[1], operands[0], operands[2]
        return self.apply(name, *operands)

    def __getattr__(self, name: str) -> Callable[..., "_Value"]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._call, name, True, self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "score_mod's arguments have no value until the kernel runs; use torch.where for `if`, & and | for `and` "
            "and `or`, torch's functions for math's, and a tensor for a list"
        )

    __float__ = __index__ = __bool__

    @property
    def dtype(self) -> torch.dtype:
        """The type that it has in the kernel."""
        return getattr(torch, _dtype(self.tree, self.tables))

    def __tvm_ffi_object__(self) -> NoReturn:
        raise _GivenToTileLang


for _operator, _name in (_BINARY_OPERATORS | _OTHER_OPERATORS).items():
    setattr(_Value, f"__{_operator}__", lambda *operands, name=_name: operands[0].apply(name, *operands))
for _operator, _name in _BINARY_OPERATORS.items():
    setattr(_Value, f"__r{_operator}__", lambda right, left, name=_name: right.apply(name, left, right))


@dataclass(frozen=True)
class ScoreMod:
    """A function of (score, batch, head, query, key), and the (axes, type) of each tensor that it reads."""

    tree: Tree
    table_types: tuple[tuple[int, str], ...] = ()

    @classmethod
    def record(cls, function: Callable[..., Any]) -> tuple["ScoreMod", list[torch.Tensor]]:
        """The function's record, and the tensors to pass for it."""
        tables: list[torch.Tensor] = []
        arguments = [_Value(("argument", number), tables) for number in range(5)]
        try:
            tree = arguments[0].tree_of(function(*arguments))
        except _GivenToTileLang:
            return cls(("formula", _formula(function))), []
        tables = [table if table.ndim else table[None] for table in tables]
        return cls(tree, tuple((table.ndim, str(table.dtype).removeprefix("torch.")) for table in tables)), tables

    @property
    def adds_a_bias(self) -> bool:
        return _bias(self.tree) is not None

    @property
    def uses_the_key(self) -> bool:
        return _uses(self.tree, _KEY)

    def declare(self, scale: Expr, keeps_units: bool) -> "Modifier":
        """Add the tensors to the kernel's parameters.

        With `keeps_units`, which needs `adds_a_bias`, the result is unscaled. That saves a multiply a score.
        """
        tables = []
        for number, (axes, dtype) in enumerate(self.table_types):
            shape = [T.dynamic(f"table{number}_extent{axis}") for axis in range(axes)]
            strides = [T.dynamic(f"table{number}_stride{axis}", "int64") for axis in range(axes)]
            tables.append(T.arg(f"table{number}", T.StridedTensor(shape, strides, dtype)))

        return Modifier(self.tree, tables, scale, keeps_units)


UNCHANGED = ScoreMod(_SCORE)


def _uses(tree: Tree, argument: Tree) -> bool:
    return tree == argument or any(isinstance(operand, tuple) and _uses(operand, argument) for operand in tree)


def _row_elements(tree: Tree) -> list[Tree]:
    """The tensors' elements that are the same for every score in a row."""
    if tree[0] == "element" and not (_uses(tree, _KEY) or _uses(tree, _SCORE)):
        return [tree]
    return [each for operand in tree if isinstance(operand, tuple) for each in _row_elements(operand)]


def _bias(tree: Tree) -> Tree | None:
    """What is added to the score, if the function does nothing else."""
    if tree[0] in ("add", "sub") and tree[1] == _SCORE and not _uses(tree[2], _SCORE):
        return tree[2] if tree[0] == "add" else ("neg", tree[2])
    return tree[1] if tree[0] == "add" and tree[2] == _SCORE and not _uses(tree[1], _SCORE) else None


def _factors(tree: Tree) -> tuple[list[Tree], Tree]:
    """A product's factors that are the same for every key, and what remains of it."""
    operands = (_MINUS, tree[1]) if tree[0] == "neg" else tree[1:]
    if tree[0] in ("neg", "mul"):
        for same, other in operands, operands[::-1]:
            if not _uses(same, _KEY):
                factors, varying = _factors(other)
                return [same, *factors], varying
    return [], tree


def _dtype(tree: Tree, tables: list[torch.Tensor]) -> str:
    name, *operands = tree
    if name == "argument":
        return "float32" if tree == _SCORE else "int32"
    if name == "constant":
        return operands[1]
    if name == "element":
        return _widened(str(tables[operands[0]].dtype).removeprefix("torch."))
    operation = OPERATIONS[_TYPED_LIKE.get(name, name)]
    return str(operation(*(T.Var("operand", _dtype(each, tables)) for each in operands)).dtype)


def _widened(dtype: str) -> str:
    return "float32" if "float" in dtype else dtype if dtype in ("int64", "bool") else "int32"


def _formula(function: Callable[..., Any]) -> Formula:
    try:
        return Formula.trace(function, arity=5, indices=4)
    except (ValueError, IndexError) as error:
        raise TypeError(
            f"score_mod failed on symbolic values ({error.__cause__ or error}); a function that uses TileLang's "
            "functions can use neither torch's nor tensors, so write it with torch's alone"
        ) from None


class Modifier:
    """A `ScoreMod` inside a kernel. What a row reads from tensors is kept in registers, since a load stalls a step."""

    def __init__(self, tree: Tree, tables: list[Any], scale: Expr, keeps_units: bool) -> None:
        self.tree, self.tables, self.scale = tree, tables, scale
        self.bias = _bias(tree) if keeps_units else None
        self.kept: dict[Tree, Any] = {}

    def start_rows(self, height: int, indices_of: Callable[[Expr], tuple[Expr, Expr, Expr]]) -> None:
        """`indices_of(row)` is its batch, head and query."""
        for element in dict.fromkeys(_row_elements(self.tree)):
            dtype = _widened(str(self.tables[element[1]].dtype))
            if dtype in ("float32", "int32"):
                self.kept[element] = T.alloc_fragment((height,), dtype)
                _fill(self.kept[element], partial(self._read, element, indices_of))

    def _read(self, element: Tree, indices_of: Callable[[Expr], tuple[Expr, Expr, Expr]], row: Expr) -> Expr:
        return _Replay(self.tables, {}, None, *indices_of(row), 0, 0).value(element)

    def __call__(self, score: Expr, row: Expr, *indices: Expr) -> Expr:
        """The modified score, from an unscaled one."""
        known = self._known(row)
        if self.bias is not None:
            return score + _Replay(self.tables, known, score, *indices).times(self.bias, 1 / self.scale)
        return real(_Replay(self.tables, known, score * self.scale, *indices).value(self.tree))

    @property
    def is_ramp(self) -> bool:
        """Whether it adds a multiple of the distance from query to key, signed or not, as ALiBi does."""
        if self.bias is None:
            return False
        varying = _factors(self.bias)[1]
        return (varying[1] if varying[0] == "abs" else varying) in _DIRECTIONS

    def gradient(self, row: Expr, batch: Expr, head: Expr, query: Expr, key: Expr) -> Expr:
        """What a ramp adds to an unscaled score for each further key, on `key`'s side of the query."""
        factors, varying = _factors(self.bias or ())
        direction = T.Select(key > query, 1.0, -1.0) if varying[0] == "abs" else _DIRECTIONS[varying]
        replay = _Replay(self.tables, self._known(row), None, batch, head, query, key, 0)
        # A steeper ramp hides these keys just the same, and would overflow within a tile.
        return _within(replay.product(factors, 1 / self.scale), _STEEPEST) * direction

    def _known(self, row: Expr) -> dict[Tree, Expr]:
        return {element: fragment[row] for element, fragment in self.kept.items()}


@T.macro
def _fill(fragment: Any, value_of: Callable[[Expr], Expr]) -> None:
    for row in T.Parallel(fragment.shape[0]):
        fragment[row] = value_of(row)


@dataclass(frozen=True)
class _Replay:
    """The key is given as `key` + `key_offset`, the second being a constant in each of a thread's registers."""

    tables: list[Any]
    known: dict[Tree, Expr]
    score: Expr
    batch: Expr
    head: Expr
    query: Expr
    key: Expr
    key_offset: Expr

    @property
    def arguments(self) -> list[Expr]:
        indices = self.batch, self.head, self.query, self.key + self.key_offset
        return [self.score, *(T.cast(index, "int32") for index in indices)]

    def value(self, tree: Tree) -> Expr:
        name, *operands = tree
        if tree in self.known:
            return self.known[tree]
        if name == "argument":
            return self.arguments[operands[0]]
        if name == "constant":
            return T.int64(operands[0]) if operands[1] == "int64" else T.cast(*operands)
        if name == "formula":
            return operands[0](*self.arguments)
        if name == "element":
            return _load(self.tables[operands[0]], [self.value(index) for index in operands[1:]] or [T.int32(0)])
        values = [self.value(operand) for operand in operands]
        if name in ("add", "sub", "mul", "div") and any(value.dtype == "float32" for value in values):
            values = [self._distance(operand, value) for operand, value in zip(operands, values, strict=True)]
        return OPERATIONS[name](*values)

    def times(self, tree: Tree, factor: Expr) -> Expr:
        """The tree's value times `factor`, which joins the part of a product that is the same for every key."""
        factors, varying = _factors(tree)
        return real(self._distance(varying, self.value(varying))) * self.product(factors, factor)

    def product(self, factors: list[Tree], product: Expr) -> Expr:
        for factor in factors:
            # A mask may be 0 or 1 times the lowest float. Were the product to overflow, 0 would give NaN.
            product = -product if factor is _MINUS else _within(product * real(self.value(factor)), _HUGE)
        return product

    def _distance(self, tree: Tree, value: Expr) -> Expr:
        """`value`, but as a real if it is the distance between query and key. Few scores then need a conversion."""
        if tree == ("sub", _KEY, _QUERY):
            return real(self.key - self.query) + real(self.key_offset)
        if tree == ("sub", _QUERY, _KEY):
            return real(self.query - self.key) - real(self.key_offset)
        if tree[0] in ("abs", "neg") and value.dtype != "float32":
            inner = self._distance(tree[1], self.value(tree[1]))
            return OPERATIONS[tree[0]](inner)
        return value


def _within(value: Expr, limit: float) -> Expr:
    return tl_mma.maximum(tl_mma.minimum(value, T.float32(limit)), T.float32(-limit))


def _load(table: Any, indices: list[Expr]) -> Expr:
    """Negative indices count from the end. All are clamped, since tiles reach past the last query and key."""
    inside = []
    for index, extent in zip(indices, table.shape, strict=True):
        if index.dtype == "float32":
            raise TypeError("score_mod indexes a tensor with a real number; divide indices with // and not with /")
        index = index.astype("int32")
        clamped = T.max(T.min(T.Select(index < 0, index + extent, index), extent - 1), 0)
        inside.append(T.alloc_var(T.int32, clamped)[0])  # TileLang would spend seconds proving things about it
    return table[tuple(inside)].astype(_widened(str(table.dtype)))
