"""The tile multiply. Everything that can be checked is checked here, where the user's line is on the stack."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tilelang.language as T
from tilelang import tvm
from tvm.script.ir_builder import tirx as build

from tl_mma.language import tmem_multiply
from tl_mma.language.accumulator import Accumulator, Operand, region_of, storage_of, view_of
from tl_mma.language.control import working_threads
from tl_mma.language.scales import Scales
from tl_mma.language.stage_pool import PackedTile, unpacked
from tl_mma.language.target import known_target
from tl_mma.language.tensor_memory import require_pairs
from tl_mma.language.tensors import as_region, matrix_extents
from tl_mma.language.trace import Trace, active_threads, alignment, annotated_layout, caller_line, current_trace
from tl_mma.layouts import MmaAtom, Tcgen05Atom, as_dtype
from tl_mma.layouts.atoms.record import as_family
from tl_mma.layouts.checks import as_int, require_one_of, unknown
from tl_mma.lowering import seam, wgmma
from tl_mma.lowering.buffers import origin
from tl_mma.lowering.descriptor_operands import with_layout
from tl_mma.lowering.emitter import Expr
from tl_mma.lowering.families import plan_multiply
from tl_mma.lowering.multiply import Multiply, MultiplyError, clear_with
from tl_mma.lowering.multiply import Operand as OperandRecord
from tl_mma.lowering.records import annotations
from tl_mma.schedules import CHIPS, MmaTiling

_SPACES = {"shared": "shared", "shared.dyn": "shared", "local.fragment": "registers"}


def mma(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: Any = T.GemmWarpPolicy.Square,
    clear_accum: Expr = False,
    *,
    instruction: str | MmaAtom | None = None,
    tiling: MmaTiling | None = None,
    wait: bool = True,
    ctas: int | None = None,
    scale_A: Any = None,
    scale_B: Any = None,
    columns: Expr | None = None,
    widths: Sequence[int] = (),
) -> None:
    """C += A @ B on tensor cores, with the arguments of `T.gemm`.

    A and B are shared buffers or slices of them, or fragments (but for the B of wgmma).
    A may also come from `alloc_operand`. C is an accumulator or a fragment.
    `clear_accum`, which may be a run-time value, overwrites C instead. `instruction` names a family or an atom, and
    `tiling` also fixes each wave's share. With `wait=False` the multiply may still be running when the call returns:
    `acc.read()` or `tl_mma.wait` waits for it, and a `Pipeline` holds its stage until then.

    With `ctas=2`, the default in a role that has it, a pair of blocks multiplies together. Each gives its own rows of
    A and C, and its half of the columns of B.

    On sm_100a, `scale_A` and `scale_B` are shared buffers of (M, blocks along K) and (N, blocks along K) scale factors.
    With them, A and B are fp8, or uint8 that holds two e2m1 values.

    `columns`, a run-time value, says that only so many of C's columns are wanted; the others then hold anything. Where
    one wgmma spans C, the narrowest of `widths` that covers them is issued in its place.
    """
    factors = None if scale_A is None and scale_B is None else (scale_A, scale_B)
    if (columns is None) == bool(widths):
        raise ValueError(f"columns is {columns} and widths is {widths}; give both, as in widths=(64, 96), or neither")
    narrowing = None if columns is None else (columns, tuple(as_int(each, "a width") for each in widths))
    arguments = A, B, C, transpose_A, transpose_B, policy, clear_accum, instruction, tiling, wait, ctas, factors
    issue(*arguments, narrowing=narrowing)


def issue(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool,
    transpose_B: bool,
    policy: Any,
    clear_accum: Expr,
    instruction: str | MmaAtom | None,
    tiling: MmaTiling | None,
    wait: bool,
    ctas: int | None,
    factors: tuple[Any, Any] | None = None,
    issuer: int | None = None,
    narrowing: tuple[Expr, tuple[int, ...]] | None = None,
) -> None:
    """`mma`, with the choice of the thread that issues a tcgen05 instruction."""
    trace = current_trace("mma")
    if isinstance(B, Operand | Accumulator) or isinstance(A, Accumulator) or isinstance(C, Operand):
        raise ValueError("an accumulator can only be C, and an operand only A; pass acc.read() or a shared buffer")
    for name, flag in ("transpose_A", transpose_A), ("transpose_B", transpose_B), ("wait", wait):
        if not isinstance(flag, tvm.tirx.IntImm) and (isinstance(flag, tvm.tirx.PrimExpr) or hasattr(flag, "asobject")):
            raise ValueError(f"{name} is a run-time value, but must be True or False; write one mma in each branch")
    policy = _as_policy(policy)
    a_region, b_region, c_region = region_of(unpacked(A), "A"), as_region(unpacked(B), "B"), region_of(C, "C")
    a = _as_packed(A, describe("A", a_region, not transpose_A, trace, in_tmem=view_of(A) is not None))
    b = _as_packed(B, describe("B", b_region, bool(transpose_B), trace))
    threads = active_threads(trace)
    atom = _chosen_atom(instruction, tiling, matrix_extents(c_region, "C"), len(threads))
    ctas = _cta_group(ctas, atom, trace)
    _check_shapes(a, b, c_region, ctas, view_of(C) is not None)
    multiply = Multiply(
        a,
        b,
        as_dtype(c_region.buffer.dtype).name,
        policy.name,
        family=atom.family if atom else as_family(instruction) if instruction else None,
        atom_label=atom.label if atom else None,
        wave_tiling=tiling.wave_tiling if tiling else None,
        # T.Pipelined refills a stage as soon as the statement that reads it has run.
        wait=bool(wait) or seam.in_pipelined_loop(),
        swap_a_b=tiling.swap_a_b if tiling else None,
        k_run=tiling.k_run if tiling else None,
    )
    clear = _as_condition(clear_accum)
    scales = None if factors is None else Scales.of(*factors, a, b, ctas, multiply.wait)
    refusal = None
    if view_of(C) and multiply.family in (None, "tcgen05", "tcgen05.ws"):
        try:
            plan = tmem_multiply.plan(multiply, A, C, ctas, issuer, scales)
        except ValueError as error:
            if multiply.family or ctas == 2 or scales or not tmem_multiply.may_use_registers(A, C):
                raise
            refusal = error
        else:
            return tmem_multiply.emit(plan, A, b_region, C, clear, scales)
    elif ctas == 2 or scales:
        raise ValueError("only tcgen05 takes ctas=2 or scales; use it, with a tl_mma.alloc_accumulator as C")

    tmem_multiply.keep_in_registers(A, C)
    a_region, c_region = as_region(storage_of(unpacked(A)), "A"), as_region(storage_of(C), "C")
    trace.holders[c_region.buffer] = working_threads(trace, "the multiply")
    multiply = replace(multiply, a=_as_packed(A, describe("A", a_region, not transpose_A, trace)))
    multiply = replace(multiply, widths=narrowing[1] if narrowing else ())
    chooses = narrowing and not isinstance(narrowing[0], int | tvm.tirx.IntImm)
    if chip := known_target():
        try:
            chosen = plan_multiply(multiply, chip, threads)
        except MultiplyError as error:
            raise refusal or error from None
        planned = chosen.tiling
        if planned.atom.family == "wgmma" and trace.watchers and chooses:  # a Pipeline's waits count the laps
            multiply = replace(multiply, laps=wgmma.fewest_laps(chosen))
        if planned.atom.family != "wgmma" and (isinstance(A, PackedTile) or isinstance(B, PackedTile)):
            raise ValueError(f"{planned.atom.family} cannot read a Pipeline that has size_bytes; drop it, or use wgmma")
        earlier = trace.tilings.setdefault(c_region.buffer, planned)
        if (earlier.waves, earlier.atom.m) != (planned.waves, planned.atom.m):
            raise ValueError(
                f"this multiply shares C out as {planned}, but an earlier one as {earlier}; give both the same "
                "policy and instruction"
            )
    else:
        _check_some_target_can(multiply, threads)

    if narrowing:
        clear = clear_with(clear, narrowing[0])
    marks = annotations(multiply, caller="" if chip else caller_line())
    gemm = T.gemm(a_region, b_region, c_region, bool(transpose_A), bool(transpose_B), policy, clear, annotations=marks)
    build.evaluate(gemm)
    trace.idle_in = None
    if not multiply.wait:
        trace.unfinished_operands += [
            region.buffer for region in (a_region, b_region) if "shared" in region.buffer.scope()
        ]
    for watcher in trace.watchers:
        if multiply.wait:
            watcher.on_wait(0)
        else:
            for _ in range(multiply.laps):
                watcher.on_issue()


def describe(name: str, region: Any, k_is_last_axis: bool, trace: Trace, in_tmem: bool = False) -> OperandRecord:
    """What is known about A or B while tracing."""
    buffer = region.buffer
    if not in_tmem and buffer.scope() not in _SPACES:
        raise ValueError(
            f"{name} is `{buffer.name}` in {buffer.scope()} memory, but tensor cores read shared memory or registers; "
            "copy a tile of it to a T.alloc_shared buffer"
        )

    def mn_k(row: int, column: int) -> tuple[int, int]:
        return (row, column) if k_is_last_axis else (column, row)

    extents, starts = matrix_extents(region, name), origin(region)
    buffer_extents = int(buffer.shape[-2]), int(buffer.shape[-1])
    for start, extent, limit in zip(starts, extents, buffer_extents, strict=True):
        if isinstance(start, tvm.tirx.IntImm) and not 0 <= start.value <= limit - extent:
            raise ValueError(f"{name} is the slice {start}:{start + extent} of an axis of {limit}; keep it inside")
    operand = OperandRecord(
        name,
        as_dtype(buffer.dtype).name,
        "tmem" if in_tmem else _SPACES[buffer.scope()],
        mn_k(*extents),
        mn_k(*buffer_extents),
        mn_k(*map(alignment, starts)),
        k_is_last_axis,
    )
    if operand.space == "registers" and len(buffer.shape) > 2:
        raise ValueError(f"{name} is a fragment of shape {buffer.shape}, but must have two axes; allocate one a stage")
    annotated = annotated_layout(trace, buffer)
    if operand.space == "shared" and annotated is not None:
        return with_layout(operand, buffer, annotated)
    return operand


def _as_packed(given: Any, operand: OperandRecord) -> OperandRecord:
    if not isinstance(given, PackedTile):
        return operand
    tile = given.layout
    return replace(
        operand, swizzle_bytes=tile.swizzle_bytes, column_major=tile.major == "MN", page_dense=tile.page_dense
    )


def _cta_group(ctas: int | None, atom: MmaAtom | None, trace: Trace) -> int:
    leads_pair = bool(trace.role and trace.role.leads_pair)
    ctas = getattr(atom, "cta_group", 1 + leads_pair) if ctas is None else ctas
    require_one_of(ctas, (2,) if leads_pair else (1, 2), "ctas" + ", in a role that has ctas=2," * leads_pair)
    if ctas == 2:
        require_pairs("the multiply")
    return int(ctas)


def _check_shapes(a: OperandRecord, b: OperandRecord, c_region: Any, ctas: int, c_in_tmem: bool) -> None:
    (m, a_k), (n, b_k), c = a.extents, b.extents, c_region.buffer
    if not c_in_tmem and c.scope() != "local.fragment":
        raise ValueError(f"C is `{c.name}` in {c.scope()} memory; use tl_mma.alloc_accumulator or T.alloc_fragment")
    c_shape = matrix_extents(c_region, "C")
    if a_k != b_k or c_shape != (m, n * ctas):
        raise ValueError(
            f"A is {m}x{a_k} and B is {b_k}x{n} after any transposes, and C is {c_shape[0]}x{c_shape[1]}, but they "
            f"must be MxK, Kx{'N' if ctas == 1 else '(N/2)'} and MxN; check the shapes, transpose_A and transpose_B"
        )
    if c.scope() == "local.fragment" and c_shape != tuple(int(extent) for extent in c.shape):
        raise ValueError(f"C is a {c_shape} slice of {c.shape}, but must be a whole fragment; allocate one a slice")


def _chosen_atom(instruction: Any, tiling: MmaTiling | None, shape: tuple[int, int], threads: int) -> MmaAtom | None:
    if tiling is None:
        return instruction if isinstance(instruction, MmaAtom) else None
    if not isinstance(tiling, MmaTiling):
        raise ValueError(f"tiling is {tiling!r}, but must be a schedules.MmaTiling")
    if instruction is not None:
        raise ValueError(f"instruction={instruction} was given with a tiling, which has its own atom; give only one")
    if isinstance(tiling.atom, Tcgen05Atom):  # one thread issues it, for a block or a pair
        shape, threads = (shape[0] * tiling.atom.cta_group, shape[1]), 1
    if (tiling.shape, tiling.threads) != (shape, threads):
        raise ValueError(
            f"the tiling covers {tiling.shape} with {tiling.threads} threads, but the multiply is {shape} on {threads} "
            "threads; change macro_tiling or wave_tiling to match"
        )
    return tiling.atom


def _check_some_target_can(multiply: Multiply, threads: range) -> None:
    """With no target yet, refuse what no chip could do, for the reason that Hopper gives."""
    errors = {}
    for chip in CHIPS.values():
        try:
            plan_multiply(multiply, chip, threads)
            return
        except MultiplyError as error:
            errors[chip.target] = str(error)
    raise MultiplyError(errors["sm_90a"])


def _as_policy(policy: Any) -> Any:
    policies = T.GemmWarpPolicy.__members__
    if isinstance(policy, str) and policy not in policies:
        raise unknown("policy", policy, policies)
    return policies[policy] if isinstance(policy, str) else T.GemmWarpPolicy(policy)


def _as_condition(value: Expr) -> Expr:
    value = getattr(value, "asobject", lambda: value)()
    if not isinstance(value, tvm.tirx.PrimExpr):
        return bool(value)
    return value if value.dtype == "bool" else tvm.tirx.NE(value, tvm.tirx.const(0, value.dtype))
