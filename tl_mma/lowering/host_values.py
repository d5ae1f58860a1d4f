"""Values that are the same for a whole launch, worked out once on the host and passed as parameters."""

from typing import Any

from tilelang import tvm
from tvm.tirx.stmt_functor import ir_transform, post_order_visit

from tl_mma.lowering.emitter import Expr, Instruction

tirx = tvm.tirx

_MARKS = {dtype: Instruction("on_host", "", "r", dtype) for dtype in ("int32", "uint32")}
_DIVISIONS = tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod
_ARITHMETIC = ("tirx.shift_", "tirx.bitwise_", "tirx.if_then_else")


def on_host(value: Expr) -> Expr:
    """A 32-bit `value`, which the host works out if the kernel's arguments settle it."""
    is_marked = isinstance(value, tirx.PrimExpr) and str(value.dtype) in _MARKS and not isinstance(value, tirx.IntImm)
    return _MARKS[str(value.dtype)](value) if is_marked else value


def _guarded(division: Any) -> Any:
    """The host divides even where a branch would have kept every thread from it, and a divisor of 0 would kill it."""
    if isinstance(divisor := division.b, tirx.IntImm):
        return None
    zero, one = (tirx.const(each, divisor.dtype) for each in (0, 1))
    return type(division)(division.a, tirx.Select(tirx.EQ(divisor, zero), one, divisor))


def move_to_host(function: Any) -> Any:
    """Bind the marked values before the launch. TileLang's simplifier would put them back, so it must have run."""
    sizes = [each for buffer in function.buffer_map.values() for each in (*buffer.shape, *buffer.strides)]
    arguments = {*function.params, *(each for each in sizes if isinstance(each, tirx.Var))}
    bindings: list[Any] = []

    def is_on_host(node: Any) -> bool:
        if isinstance(node, tirx.Call):
            return getattr(node.op, "name", "").startswith(_ARITHMETIC)
        return node in arguments if isinstance(node, tirx.Var) else not isinstance(node, tirx.BufferLoad)

    def rewrite(call: Any) -> Any:
        if Instruction.of_call(call) not in _MARKS.values():
            return None
        value = call.args[3]
        nodes: list[Any] = []
        post_order_visit(value, nodes.append)
        if isinstance(value, tirx.IntImm) or not all(map(is_on_host, nodes)):
            return value
        value = ir_transform(
            tirx.Evaluate(value), None, _guarded, [f"tirx.{each.__name__}" for each in _DIVISIONS]
        ).value
        known = next((each for each in bindings if tvm.ir.structural_equal(each.value, value)), None)
        if known is None:
            bindings.append(known := tirx.Bind(tirx.Var(f"from_host_{len(bindings)}", value.dtype), value))
            arguments.add(known.var)
        return known.var

    body = ir_transform(function.body, None, rewrite, ["tirx.Call"])
    return function.with_body(tirx.stmt_seq(*bindings, *tirx.stmt_list(body)))
