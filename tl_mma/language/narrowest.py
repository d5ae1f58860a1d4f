"""One copy of some code for each width that a run-time number of columns may need."""

from collections.abc import Collection, Iterator

from tvm.script.ir_builder import tirx as build

from tl_mma.language.trace import as_count, computed_once, current_trace, scope
from tl_mma.layouts.checks import as_int
from tl_mma.lowering.emitter import Expr


def narrowest(columns: Expr, widths: Collection[int]) -> Iterator[int]:
    """Trace the body for every width, and run it for the narrowest that covers `columns`, or else for the widest.

    Around a K loop, it spares each step the branches of a multiply whose `columns` is a run-time value.
    """
    current_trace("narrowest")
    if not isinstance(widths, Collection) or not widths:
        raise ValueError(f"widths is {widths!r}, but must list at least one, as in (64, 96)")
    columns = computed_once(as_count(columns, "columns", 0), "columns")
    yield from _branches(columns, sorted({as_int(each, "a width") for each in widths}))


def _branches(columns: Expr, widths: list[int]) -> Iterator[int]:
    if not (half := len(widths) // 2):
        yield widths[0]
        return
    with scope(build.If(columns <= widths[half - 1])):
        with scope(build.Then()):
            yield from _branches(columns, widths[:half])
        with scope(build.Else()):
            yield from _branches(columns, widths[half:])
