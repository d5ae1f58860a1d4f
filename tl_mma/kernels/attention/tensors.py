"""The tensors of an attention kernel, whose sizes and strides are run-time values."""

from typing import Any

import tilelang.language as T

from tl_mma.kernels.attention.scores import Variant
from tl_mma.schedules.attention_config import padded_head_size

# exp2 and tanh become one instruction each, and TileLang adds no bounds checks to the kernels' own.
PASS_CONFIGS = {"tl.enable_fast_math": True, "tl.disable_safe_memory_legalize": True}
VECTOR_ELEMENTS = 8  # 16 bytes: every row of every tensor starts at a multiple of this


def strided_parameter(name: str, shape: tuple[Any, ...], dtype: str) -> Any:
    """Add a tensor whose last axis is contiguous to the kernel's parameters."""
    strides = [T.dynamic(f"{name.lower()}_stride{axis}", "int64") for axis in range(len(shape) - 1)]
    return T.arg(name, T.StridedTensor(shape, (*strides, 1), dtype))


class Tensors:
    """Adds Q, K, V, Out and, if the variant has them, Lse, Lengths and Pages to the kernel's parameters.

    With `partial`, Out is f32, Out and Lse are indexed by pieces of sequences, and Pieces gives each row's first
    and last.
    """

    def __init__(self, variant: Variant, head_sizes: tuple[int, int] | None = None, partial: bool = False) -> None:
        self.batches, self.heads, self.queries, self.kv_heads = T.dynamic("batches, heads, queries, kv_heads")
        key_size, value_size = head_sizes or T.dynamic("key_size, value_size")
        self.padded_size: Any = padded_head_size(max(head_sizes)) if head_sizes else None
        if variant.page_keys:
            pages_a_sequence = T.dynamic("pages_a_sequence")
            self.keys = pages_a_sequence * variant.page_keys
            key_rows = T.dynamic("pages"), self.kv_heads, variant.page_keys
        else:
            self.keys = T.dynamic("keys")
            key_rows = self.batches, self.kv_heads, self.keys
        out_rows = T.dynamic("pieces") if partial else self.batches, self.heads, self.queries

        self.Q = strided_parameter("Q", (self.batches, self.heads, self.queries, key_size), variant.dtype)
        self.K = strided_parameter("K", (*key_rows, key_size), variant.dtype)
        self.V = strided_parameter("V", (*key_rows, value_size), variant.dtype)
        self.Out = strided_parameter("Out", (*out_rows, value_size), "float32" if partial else variant.dtype)
        self.Lse: Any = None
        if variant.writes_lse or partial:
            self.Lse = T.arg("Lse", T.Tensor(out_rows, T.float32))
        if partial:
            self.Pieces = T.arg("Pieces", T.Tensor((self.batches, self.heads, self.queries, 2), T.int32))
        if variant.has_lengths:
            self.Lengths = T.arg("Lengths", T.Tensor((self.batches,), "int32"))
        if variant.page_keys:
            self.Pages = strided_parameter("Pages", (self.batches, pages_a_sequence), "int32")

    def assume_aligned_rows(self) -> None:
        """Replace Q, K, V and Out by views whose strides show that 16-byte accesses are allowed."""
        for name in "Q", "K", "V", "Out":
            tensor = getattr(self, name)
            strides = [stride // VECTOR_ELEMENTS * VECTOR_ELEMENTS for stride in list(tensor.strides)[:-1]]
            setattr(self, name, T.StridedTensor(tensor.shape, (*strides, 1), tensor.dtype, data=tensor.data))
