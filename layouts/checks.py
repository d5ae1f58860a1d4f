"""Argument checks whose messages give the value, the rule and the nearest legal choice."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from tilelang import tvm

_INTEGERS = int, np.integer, tvm.tirx.IntImm


def as_int(value: Any, what: str, minimum: int = 1) -> int:
    """`value` as a plain int of at least `minimum`. NumPy integers and TIR constants count as integers."""
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise ValueError(f"{what} must be a compile-time integer, not {value!r}")
    number = int(value)
    if number < minimum:
        raise ValueError(f"{what} is {number}, but must be at least {minimum}")
    return number


def nearest(value: int, legal: Iterable[int]) -> int:
    """The legal number closest to `value`; the larger one on a tie."""
    return min(legal, key=lambda choice: (abs(choice - value), -choice))


def require_one_of(value: int, legal: Collection[int], what: str) -> None:
    if as_int(value, what, minimum=0) not in legal:
        rule = progression(sorted(legal))
        raise ValueError(f"{what} is {value}, but must be {rule}; the nearest legal value is {nearest(value, legal)}")


def require_multiple(value: int, step: int, what: str, reason: str) -> None:
    if value % step:
        fix = nearest(value, (max(step, value // step * step), value // step * step + step))
        raise ValueError(
            f"{what} is {value}, but must be a multiple of {step} ({reason}); the nearest legal value is {fix}"
        )


def as_index(index: Any, what: str, extent: int | None = None) -> Any:
    """A concrete index as an int or an int64 array, so that it cannot wrap round, and within `extent` if given.

    A symbolic index cannot be checked, and passes as it is.
    """
    if not (isinstance(index, int | float | str | Sequence | None) or hasattr(index, "__array__")):
        return index
    if not isinstance(index, int):
        values = np.asarray(index)
        if values.dtype.kind not in "iu":
            raise ValueError(f"{what} must be an integer or an array of them, not {index!r}")
        index = values.astype(np.int64, copy=False) if values.ndim else int(values)
    if extent is not None:
        for outside in np.extract((index < 0) | (index >= extent), index)[:1]:
            raise ValueError(f"{what} is {outside}, but must lie in 0..{extent - 1}")
    return index


def listed(choices: Iterable[object]) -> str:
    """'a, b or c'."""
    *others, last = (str(choice) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last


def progression(numbers: Sequence[int]) -> str:
    """As `listed`, but an evenly spaced tail of sorted numbers is shortened: '8, 16, 32, ..., 256'."""
    start = len(numbers) - 2
    while start > 0 and numbers[start] - numbers[start - 1] == numbers[-1] - numbers[-2]:
        start -= 1
    if len(numbers) - start < 5:
        return listed(numbers)
    return f"one of {', '.join(map(str, numbers[: start + 3]))}, ..., {numbers[-1]}"


def unknown(
    what: str, value: object, choices: Collection[str], aliases: Mapping[str, object] | None = None
) -> ValueError:
    """The error for a name that is not among `choices`."""
    by_lower_case = {**(aliases or {}), **{choice.lower(): choice for choice in choices}}
    typed = str(value).lower()[:100]
    completions = [spelling for spelling in by_lower_case if typed and spelling.startswith(typed)]
    close = completions or difflib.get_close_matches(typed, by_lower_case, n=1)
    hint = f" (the nearest is {by_lower_case[close[0]]})" if close else ""
    return ValueError(f"unknown {what} {value!r}{hint}; use {listed(choices)}")
