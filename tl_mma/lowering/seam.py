"""The seam into TileLang. Multiplies that carry our annotation come here; all else goes to TileLang untouched."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import tilelang
import tvm_ffi
from tilelang import tvm
from tilelang.language.eager.builder import Builder
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as build

from tl_mma.lowering import block_scales, lean, tmem_kernel, tmem_moves, tmem_ops, wgmma
from tl_mma.lowering.buffers import shared_layout
from tl_mma.lowering.descriptor_operands import with_layout
from tl_mma.lowering.device_pass import Survey, finish_kernel, prefetch_maps_apart, relax_first_cluster_sync
from tl_mma.lowering.families import FAMILIES, plan_multiply
from tl_mma.lowering.host_values import move_to_host
from tl_mma.lowering.multiply import Multiply, MultiplyError, Plan, Site, carried
from tl_mma.lowering.operand_layouts import withheld_layouts, withholding
from tl_mma.lowering.records import CALLER, MEMORY_MAP, RECORD, SOURCE_DIGEST, Record
from tl_mma.lowering.targets import chip_of
from tl_mma.lowering.teams import renumber_teams
from tl_mma.lowering.tmem_map import TMEM_TARGET, MemoryMap
from tl_mma.lowering.tmem_records import Move
from tl_mma.lowering.uniform_branches import branch_on_warps

_recorded_plans: ContextVar[list[Plan] | None] = ContextVar("recorded_plans", default=None)

_stock_infer_layout = tvm_ffi.get_global_func("tl.gemm.infer_layout")
_stock_lower = tvm_ffi.get_global_func("tl.gemm.lower")
_stock_pipelined = tilelang._ffi_api.Pipelined
_stock_first_pass = tilelang.transform.MaterializeKernelLaunch
_stock_verify_buffers = tilelang.transform.VerifyBufferInit
_stock_layout_inference = tilelang.transform.LayoutInference
_stock_mark_launches = tilelang.transform.AnnotateDeviceRegions
_stock_merge_shared_memory = tilelang.transform.MergeSharedMemoryAllocations
_stock_last_pass = tilelang.cuda.transform.PersistThreadblock


@contextmanager
def recording_plans() -> Iterator[list[Plan]]:
    """Collect the plan of every multiply that is lowered inside."""
    plans: list[Plan] = []
    token = _recorded_plans.set(plans)
    try:
        yield plans
    finally:
        _recorded_plans.reset(token)


@contextmanager
def _blaming(op: Any) -> Iterator[None]:
    """Give a refusal the line of the user's call."""
    try:
        yield
    except ValueError as error:
        raise MultiplyError(f"{op.annotations[CALLER].value}: {error}") from None


def _threads(bounds: Any) -> range:
    return range(int(bounds.min), int(bounds.min + bounds.extent))


def _plan(op: Any, multiply: Multiply, target: Any, bounds: Any) -> Plan:
    with _blaming(op):
        return plan_multiply(multiply, chip_of(target), _threads(bounds))


def _site(op: Any, bounds: Any, thread_index: Any = None) -> Site:
    memory = MemoryMap.from_json(op.annotations[MEMORY_MAP].value) if MEMORY_MAP in op.annotations else None
    clear, *values = carried(op.clearAccum)
    return Site(op.aRegion, op.bRegion, op.cRegion, clear, thread_index, _threads(bounds), memory, tuple(values))


@tvm_ffi.register_global_func("tl.gemm.infer_layout", override=True)
def _infer_layout(op: Any, target: Any, bounds: Any) -> Any:
    if RECORD not in op.annotations:
        return _stock_infer_layout(op, target, bounds)
    multiply: Any = Record.from_json(op.annotations[RECORD].value)
    if isinstance(multiply, Move):
        with _blaming(op):
            return withheld_layouts(op.a, op.b) | tmem_moves.fragments(multiply, _site(op, bounds))
    plan = _plan(op, multiply, target, bounds)
    layouts = FAMILIES[plan.tiling.atom.family].fragments(plan, _site(op, bounds))
    wishes = [(op.a, multiply.a, plan.a_tile), (op.b, multiply.b, plan.b_tile)]
    free = [(buffer, tile.swizzle_bytes) for buffer, operand, tile in wishes if tile and operand.swizzle_bytes is None]
    for buffer, swizzle_bytes in sorted(free, key=lambda wish: -wish[1]):  # if A and B are one buffer, the narrower
        layouts[buffer] = shared_layout(buffer, swizzle_bytes)
    return layouts | withheld_layouts(op.a, op.b)


@tvm_ffi.register_global_func("tl.gemm.lower", override=True)
def _lower(op: Any, layout_map: Any, target: Any, bounds: Any, thread_index: Any, phase: Any) -> Any:
    if RECORD not in op.annotations:
        return _stock_lower(op, layout_map, target, bounds, thread_index, phase)
    record: Any = Record.from_json(op.annotations[RECORD].value)
    site = _site(op, bounds, thread_index)
    with IRBuilder() as builder, build.prim_func():
        build.func_name("mma")
        if isinstance(record, Move):
            (block_scales if record.scales else tmem_moves).emit(record, site)
        else:
            plan = _final_plan(op, record, layout_map, target, bounds)
            FAMILIES[plan.tiling.atom.family].emit(plan, site)
            if plan.tiling.atom.family != "wgmma":
                wgmma.keep_count(record, chip_of(target), site.threads)
    return builder.get()


def _final_plan(op: Any, multiply: Multiply, layout_map: Any, target: Any, bounds: Any) -> Plan:
    multiply = replace(multiply, family=_plan(op, multiply, target, bounds).tiling.atom.family)
    for name, buffer in ("a", op.a), ("b", op.b):
        operand = getattr(multiply, name)
        if operand.space == "shared" and operand.swizzle_bytes is None:  # another use may have narrowed the swizzle
            changes: Any = {name: with_layout(operand, buffer, layout_map[buffer])}
            multiply = replace(multiply, **changes)
    plan = _plan(op, multiply, target, bounds)
    if (plans := _recorded_plans.get()) is not None and plan not in plans:
        plans.append(plan)
    return plan


def _first_pass(*arguments: Any, **options: Any) -> Any:
    def run(module: Any) -> Any:
        if lean.is_lean(module):
            lean.skip_passes()
        return _stock_first_pass(*arguments, **options)(module)

    return run


def _verify_buffers() -> Any:
    """TileLang's pass, after tensor memory is laid out. It is the last before loops are split among threads."""

    def run(module: Any) -> Any:
        placed = {
            name: tmem_ops.place_tiles(function)
            for name, function in module.functions.items()
            if function.attrs["target"].attrs.get("arch") == TMEM_TARGET
        }
        for name, function in placed.items():
            module.update_func(name, function)
        # The check would take a tile of tensor memory for a buffer that nothing writes.
        uses_tmem = bool(placed) and MEMORY_MAP in module.script()
        return module if uses_tmem else _stock_verify_buffers()(module)

    return run


def _layout_inference() -> Any:
    """TileLang's pass, with the errors of our multiplies freed from its C++ frames."""

    def run(module: Any) -> Any:
        try:
            with withholding(module) as lighter:
                return _stock_layout_inference()(lighter)
        except MultiplyError as error:
            message = str(error)
        except tvm.error.InternalError as error:
            if not any(words in str(error).lower() for words in ("different layout", "layout infer conflict")):
                raise
            if SOURCE_DIGEST not in module.script():
                raise
            message = (
                f"{str(error).splitlines()[0].strip()}: two uses need different layouts. A fragment can go from one "
                "multiply's C to another's A only if both put all their waves along M (policy=T.GemmWarpPolicy.FullRow "
                "and enough rows for the threads); otherwise copy it through shared memory"
            )
        raise MultiplyError(message)

    return run


def _mark_launches() -> Any:
    """TileLang's pass, after which the host's code and the device's part ways."""

    def run(module: Any) -> Any:
        for name, function in list(module.functions.items()):
            module.update_func(name, move_to_host(function))
        return _stock_mark_launches()(module)

    return run


def _merge_shared_memory(**options: Any) -> Any:
    """TileLang's pass, after ours on the kernels that use our instructions."""

    def run(module: Any) -> Any:
        disable_reuse = options.get("disable_reuse", False)
        for name, function in list(module.functions.items()):
            survey = Survey.of(function) if "tirx.is_global_func" in function.attrs else Survey()
            disable_reuse |= bool(survey.instructions) and survey.orders_its_own_memory
            if tmem_kernel.BASE in survey.instructions:
                function = tmem_kernel.supply_state(function)
                survey = Survey.of(function)
            if survey.instructions:
                module.update_func(name, finish_kernel(function, survey))
        return _stock_merge_shared_memory(**options | {"disable_reuse": disable_reuse})(module)

    return run


def _last_pass() -> Any:
    """TileLang's last pass, and then ours on the kernels that use our instructions."""

    def run(module: Any) -> Any:
        module = _stock_last_pass()(module)
        for name, function in list(module.functions.items()):
            if "tirx.is_global_func" in function.attrs:
                function = relax_first_cluster_sync(renumber_teams(branch_on_warps(function)))
                module.update_func(name, prefetch_maps_apart(function))
        return module

    return run


def in_pipelined_loop() -> bool:
    builder = Builder.current()
    return any(frame in builder.frames for frame in getattr(builder, "tl_mma_pipelined_loops", ()))


def _pipelined(*arguments: Any) -> Any:
    """TileLang's frame for a T.Pipelined loop, which otherwise cannot be told from any other loop's."""
    frame = _stock_pipelined(*arguments)
    if builder := Builder.current():
        vars(builder).setdefault("tl_mma_pipelined_loops", []).append(frame)
    return frame


tilelang._ffi_api.Pipelined = _pipelined
tilelang.transform.MaterializeKernelLaunch = _first_pass
tilelang.transform.VerifyBufferInit = _verify_buffers
tilelang.transform.LayoutInference = _layout_inference
tilelang.transform.AnnotateDeviceRegions = _mark_launches
tilelang.transform.MergeSharedMemoryAllocations = _merge_shared_memory
tilelang.cuda.transform.PersistThreadblock = _last_pass
