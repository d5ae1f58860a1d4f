"""What a kernel author calls."""

from tl_mma.language.accumulator import Accumulator, Operand, alloc_accumulator, alloc_operand, wait
from tl_mma.language.bulk_mma_ws import bulk_mma_ws
from tl_mma.language.cluster import cluster_position
from tl_mma.language.cluster_sum import ClusterSum
from tl_mma.language.copy_async import copy_async
from tl_mma.language.copy_ring import CopyRing
from tl_mma.language.derived import as_f32, lay_out_like
from tl_mma.language.fast_math import fast_exp2, fast_reciprocal, maximum, minimum
from tl_mma.language.grid import persistent_grid, tiles
from tl_mma.language.grouped_tiles import grouped_tiles
from tl_mma.language.halved_tiles import halved_tiles
from tl_mma.language.int4 import Int4Reader
from tl_mma.language.macros import method
from tl_mma.language.mma import mma
from tl_mma.language.narrowest import narrowest
from tl_mma.language.pipeline import Pipeline
from tl_mma.language.prefetch import prefetch_rows
from tl_mma.language.roles import role
from tl_mma.language.shifted import ShiftedReader
from tl_mma.language.slots import Slot
from tl_mma.language.store import store
from tl_mma.language.target import current_target
from tl_mma.language.tensors import transposed
from tl_mma.language.tiled_mma import TiledMma
from tl_mma.language.turns import HeadStart, Turns
from tl_mma.lowering.buffers import shared_layout
from tl_mma.lowering.host_values import on_host

__all__ = [
    "Accumulator",
    "ClusterSum",
    "CopyRing",
    "HeadStart",
    "Int4Reader",
    "Operand",
    "Pipeline",
    "ShiftedReader",
    "Slot",
    "TiledMma",
    "Turns",
    "alloc_accumulator",
    "alloc_operand",
    "as_f32",
    "bulk_mma_ws",
    "cluster_position",
    "copy_async",
    "current_target",
    "fast_exp2",
    "fast_reciprocal",
    "grouped_tiles",
    "halved_tiles",
    "lay_out_like",
    "maximum",
    "method",
    "minimum",
    "mma",
    "narrowest",
    "on_host",
    "persistent_grid",
    "prefetch_rows",
    "role",
    "shared_layout",
    "store",
    "tiles",
    "transposed",
    "wait",
]
