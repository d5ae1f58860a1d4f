"""Compiles TIR statements.

Code that cannot wait becomes one closure. Control flow around a wait becomes a flat list of instructions, so that
threads which part ways there can each be suspended at their own place.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
from tilelang import tvm
from tilelang.ir import get_stmt_span

from ..faults import KernelFault
from ..hardware import warps
from ..hardware.memory import resolve
from ..hardware.threads import Group, Operation
from ..hardware.values import Value, collapse
from ..scheduler import MAX_STEPS, Branch, Exit, Gather, Instruction, Jump, Label, Run, Wait, too_much_work
from .closures import BOOL, DATA, MEMORY, Expr, Step, apply, constant, step
from .expressions import Expressions, Node, defined, scalar_type, variable

SHORT_LOOP_ITERATIONS = 256
FORESEEN_ITERATIONS = 1000  # of a while loop
_GATHER_ORDER = (None, "warp if it can", "warp", "warpgroup")
Action = Callable[[Group], Value]


@dataclass(frozen=True)
class Code:
    """Either a closure or, if it can wait or jump, instructions. `steps` estimates its work without running it."""

    run: Action | None
    instructions: Sequence[Instruction] = ()
    steps: Callable[[Group], int] = lambda group: 0
    gathers: str | None = None
    polls: bool = False
    line: str = ""

    def flat(self) -> list[Instruction]:
        if self.run is None:
            return list(self.instructions)
        return [*([Gather(self.gathers, self.line)] if self.gathers else []), Run(self.run)]

    def around(self, *inner: Code) -> Code:
        """With the needs of the code that it contains."""
        neediest = max((self, *inner), key=lambda code: _GATHER_ORDER.index(code.gathers))
        polls = any(code.polls for code in (self, *inner))
        return replace(self, gathers=neediest.gathers, line=neediest.line, polls=polls)


def spell_span(span: Node) -> str | None:
    return None if span is None else f"{span.source_name.name}:{span.line}"


def sequence(parts: Iterable[Code]) -> Code:
    codes = [code for code in parts if code.run or code.instructions]
    if len(codes) == 1:
        return codes[0]

    def steps(group: Group) -> int:
        return sum(code.steps(group) for code in codes)

    actions = [code.run for code in codes if code.run]
    if len(actions) < len(codes) or not codes:
        return Code(None, [each for code in codes for each in code.flat()], steps).around(*codes)

    def run(group: Group) -> None:
        for action in actions:
            action(group)

    return Code(run, steps=steps).around(*codes)


def _foreseen(expr: Expr, group: Group) -> Value:
    """The value of an expression before the kernel runs, or None if it depends on data."""
    group.taint = None
    with suppress(KeyError, KernelFault):
        value = None if DATA in expr.inputs else collapse(expr.value(group))
        return value if group.taint is None else None
    return None


def _leaves(body: Code, end: Label) -> bool:
    return any(isinstance(x, Exit) or (isinstance(x, Jump) and x.target is end) for x in body.instructions)


class Statements:
    """Subclasses say what allocations and attributes mean."""

    def __init__(self, expressions: Expressions, line: str) -> None:
        self.expressions = expressions
        self.line = line
        self.loops: list[tuple[Label, Label]] = []  # where `continue` and `break` go

    def __call__(self, node: Node) -> Code:
        outer, self.line = self.line, spell_span(get_stmt_span(node)) or self.line
        method = getattr(self, f"_{type(node).__name__.lower()}", None)
        try:
            if method is None:
                raise KernelFault("not modelled", f"the TIR statement {type(node).__name__}")
            return method(node)
        except KernelFault as fault:
            raise fault.at(self.line) from None
        finally:
            self.line = outer

    def located(self, action: Action, cost_steps: int = 1) -> Action:
        line = self.line

        def run(group: Group) -> Value:
            group.line, group.taint = line, None
            launch = group.block.launch
            launch.steps += cost_steps
            try:
                if launch.steps > MAX_STEPS:
                    raise too_much_work(launch.steps)
                return action(group)
            except KernelFault as fault:
                raise fault.at(f"{line}, in {group}") from None

        return run

    def _needs(self) -> tuple[Code, Code]:
        """Of the expressions just compiled: the steps that go before them, and their own demands."""
        hoisted, self.expressions.hoisted = self.expressions.hoisted, []
        operations, self.expressions.operations = self.expressions.operations, []
        demands = [Code(None, gathers=each.gathers, polls=each.polls, line=self.line) for each in operations]
        cost = max([1, *(each.cost_steps for each in operations)])
        own = Code(None, steps=lambda group: cost, line=self.line).around(*demands)
        return sequence([self._step(each) for each in hoisted]), own

    def leaf(self, action: Action) -> Code:
        before, own = self._needs()
        return sequence([before, replace(own, run=self.located(action, own.steps(None)))])  # type: ignore[arg-type]

    def _step(self, each: Step) -> Code:
        operation: Operation = each.operation
        if each.guard is not None:
            return self._branch(each.guard, self._step(replace(each, guard=None)), Code(None), Code(None))
        each = replace(each, operands=tuple(defined(x, "is an operand of an instruction") for x in each.operands))
        explain, cost = operation.explain_wait, operation.cost_steps
        code = Code(self.located(each, cost), (), lambda group: cost, operation.gathers, operation.polls, self.line)
        if explain is None:
            return code
        wait = Wait(
            self.located(each, 0), lambda group: explain(group, *each.evaluate(group)), operation.polls, self.line
        )
        return replace(code, run=None, instructions=[wait])

    def _seqstmt(self, node: Node) -> Code:
        return sequence([self(child) for child in node.seq])

    def _declbuffer(self, node: Node) -> Code:
        return Code(None)

    def _assertstmt(self, node: Node) -> Code:
        message = "".join(part.value for part in node.message_parts)
        return self._steps([step(warps.require, self.expressions(node.condition), message)])

    def _steps(self, steps: Sequence[Step]) -> Code:
        before, own = self._needs()
        codes = [before]
        for guard, alike in groupby(self.expressions.checked(steps), lambda each: each.guard):
            body = sequence([self._step(replace(each, guard=None)) for each in alike])
            codes.append((body if guard is None else self._branch(guard, body, Code(None), Code(None))).around(own))
        return sequence(codes)

    def _evaluate(self, node: Node) -> Code:
        call = node.value
        if not isinstance(call, tvm.tirx.Call):
            return Code(None)
        name = getattr(call.op, "name", "").partition(".")[2]
        if name == "thread_return":
            return Code(None, [Exit()])
        if name in ("loop_break", "break_loop", "continue_loop"):
            return Code(None, [Jump(self.loops[-1][name != "continue_loop"])])
        translated = self.expressions.translate(self.expressions, call)
        return self.leaf(translated.value) if isinstance(translated, Expr) else self._steps(translated)

    def _bind(self, node: Node) -> Code:
        value, slot = self.expressions(node.value), next(self.expressions.slots)
        if value.constant is not None:
            self.expressions.scope[node.var] = value
            return Code(None)
        bound = variable(slot, value.dtype, value.inputs)
        if MEMORY not in value.inputs:
            self.expressions.scope[node.var] = bound
            return self.assign(slot, value)
        taint_slot = next(self.expressions.slots)

        def read(group: Group) -> Value:
            taint = group.variables[taint_slot]
            if isinstance(taint, np.ndarray) and taint.any():
                group.note_taint(taint.astype(np.uint8))
            return group.variables[slot]

        def bind(group: Group) -> None:
            group.variables[slot] = value.value(group)
            group.variables[taint_slot] = 0 if group.taint is None else group.taint

        self.expressions.scope[node.var] = replace(bound, value=read)
        return self.assignment(value, bind, lambda group: group.variables.pop(slot, None))

    def assign(self, slot: int, value: Expr) -> Code:
        def run(group: Group) -> None:
            group.variables[slot] = value.value(group)

        return self.assignment(value, run, lambda group: group.variables.pop(slot, None))

    def assignment(self, value: Expr, action: Action, forget: Action) -> Code:
        """A statement that the estimate of work also carries out, or else undoes if it cannot know the value."""

        def steps(group: Group) -> int:
            (forget if _foreseen(value, group) is None else action)(group)
            return 0

        before, own = self._needs()
        return sequence([before, replace(own, run=self.located(action, 0), steps=steps)])

    def _bufferstore(self, node: Node) -> Code:
        pieces = [
            (defined(pointer, "is used as an address").value, size) for pointer, size in self.expressions.pieces(node)
        ]
        value = self.expressions(node.value)
        read = value.bits().value

        def store(group: Group) -> None:
            bits = read(group)
            for index, (locate, size) in enumerate(pieces):
                place, columns = resolve(group, locate(group)), slice(index * size, (index + 1) * size)
                piece = bits if len(pieces) == 1 else bits.apply(lambda array, at=columns: array[:, at])
                place.buffer.store(group, place.offset, piece)

        scalar = self.expressions.scalar_variables.get(node.buffer.data)
        return self.assignment(value, store, scalar.forget) if scalar else self.leaf(store)

    def _test(self, condition: Expr) -> Action:
        decide = defined(condition, "decides a branch").value
        return self.located(lambda group: collapse(decide(group) != 0), 0)

    def _ifthenelse(self, node: Node) -> Code:
        condition = self.expressions(node.condition)
        before, own = self._needs()
        otherwise = Code(None) if node.else_case is None else self(node.else_case)
        return sequence([before, self._branch(condition, self(node.then_case), otherwise, own)])

    def _branch(self, condition: Expr, then: Code, otherwise: Code, own: Code) -> Code:
        test = self._test(condition)

        def steps(group: Group) -> int:
            mask = _foreseen(condition, group)
            if mask is None:
                return min(then.steps(group), otherwise.steps(group))
            if not isinstance(mask, np.ndarray):
                return (then if mask else otherwise).steps(group)
            return then.steps(group.subset(mask != 0)) + otherwise.steps(group.subset(mask == 0))

        if then.instructions or otherwise.instructions:
            other, end = Label(), Label()
            head: list[Instruction] = [*([Gather(own.gathers, self.line)] if own.gathers else []), Branch(test, other)]
            instructions = [*head, *then.flat(), Jump(end), other, *otherwise.flat(), end]
            return Code(None, instructions, steps).around(own, then, otherwise)

        def run(group: Group) -> None:
            mask = test(group)
            if not isinstance(mask, np.ndarray):
                if action := (then if mask else otherwise).run:
                    action(group)
                return
            if then.run:
                then.run(group.subset(mask))
            if otherwise.run:
                otherwise.run(group.subset(~mask))

        return Code(run, steps=steps).around(own, then, otherwise)

    def _loop_body(self, node: Node) -> tuple[Code, Label, Label]:
        labels = Label(), Label()
        self.loops.append(labels)
        body = self(node)
        self.loops.pop()
        return body, *labels

    def _for(self, node: Node) -> Code:
        expressions, dtype = self.expressions, scalar_type(node.loop_var.dtype)
        slot, end_slot = next(expressions.slots), next(expressions.slots)
        first, extent = (defined(expressions(bound), "bounds a loop") for bound in (node.min, node.extent))
        stride = constant(1) if node.step is None else expressions(node.step)
        counter = expressions.scope[node.loop_var] = variable(slot, dtype)
        if extent.constant is not None and extent.constant <= SHORT_LOOP_ITERATIONS:
            expressions.short_loops.add(slot)
        start = sequence([self.assign(slot, first), self.assign(end_slot, apply(operator.add, dtype, counter, extent))])
        advanced = apply(operator.add, dtype, counter, stride)
        increment = self.leaf(lambda group: group.variables.update({slot: advanced.value(group)}))
        test = self._test(apply(operator.lt, BOOL, counter, variable(end_slot, dtype)))
        body, again, end = self._loop_body(node.body)
        leaves_early = _leaves(body, end)

        def steps(group: Group) -> int:
            low, span, by = (_foreseen(bound, group) for bound in (first, extent, stride))
            if low is None or span is None or by is None or leaves_early:
                return 0
            trips = max(0, -(-int(np.max(span)) // int(np.max(by))))
            group.variables[slot] = low + trips // 2 * by
            return trips and trips * body.steps(group)

        if body.instructions:
            top = Label()
            loop = [top, Branch(test, end), *body.flat(), again, *increment.flat(), Jump(top), end]
            return sequence([start, Code(None, loop, steps).around(body)])
        if body.run is None:
            return Code(None)
        run = partial(_repeat, slot, end_slot, stride.value, body.run)
        return sequence([start, Code(run, steps=steps).around(body)])

    def _while(self, node: Node) -> Code:
        condition = self.expressions(node.condition)
        test, (before, own) = self._test(condition), self._needs()
        body, again, end = self._loop_body(node.body)
        needs = own.around(before, body)
        head = [again, *before.flat(), *replace(own, run=self.located(lambda group: None)).flat(), Branch(test, end)]
        back = Jump(again, self.line, needs.polls)

        def steps(group: Group) -> int:
            total = 0
            for _ in range(0 if needs.polls or _leaves(body, end) else FORESEEN_ITERATIONS):
                if total > MAX_STEPS or not np.all(_foreseen(condition, group)):
                    break
                total += 1 + body.steps(group)
            return total

        return replace(needs, instructions=[*head, *body.flat(), back, end], steps=steps)


def _repeat(slot: int, end_slot: int, stride: Action, body: Action, group: Group) -> None:
    variables = group.variables
    first, end, by = (collapse(bound) for bound in (variables[slot], variables[end_slot], stride(group)))
    if not any(isinstance(bound, np.ndarray) for bound in (first, end, by)):
        for variables[slot] in range(first, end, by):
            body(group)
        return
    while np.any(going := np.broadcast_to(group.variables[slot] < group.variables[end_slot], group.threads.count)):
        group = group if going.all() else group.subset(going)
        body(group)
        group.variables[slot] = group.variables[slot] + stride(group)
