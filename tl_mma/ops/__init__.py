"""The PyTorch face of the ready kernels: argument checks and dispatch."""

from tl_mma.ops.attention import attention
from tl_mma.ops.grouped import grouped_matmul
from tl_mma.ops.int4 import PackedInt4, int4_linear, pack_int4
from tl_mma.ops.matmul import gated_matmul, matmul
from tl_mma.ops.microscaled import pack_scales
from tl_mma.ops.planning import plan
from tl_mma.ops.scaled import scaled_matmul
from tl_mma.ops.tuning import tune
from tl_mma.ops.user_kernels import register_op

__all__ = [
    "PackedInt4",
    "attention",
    "gated_matmul",
    "grouped_matmul",
    "int4_linear",
    "matmul",
    "pack_int4",
    "pack_scales",
    "plan",
    "register_op",
    "scaled_matmul",
    "tune",
]
