"""`attention`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tl_mma.kernels.attention.hopper import hopper_attention
from tl_mma.kernels.attention.portable import portable_attention
from tl_mma.kernels.attention.score_mod import ScoreMod
from tl_mma.kernels.attention.scores import Variant
from tl_mma.kernels.attention.shares import merge_pieces
from tl_mma.kernels.attention.tensors import VECTOR_ELEMENTS
from tl_mma.layouts.checks import as_int
from tl_mma.ops.operator import operator, shapes_only
from tl_mma.runtime.devices import choose_chip, device_of
from tl_mma.schedules import Chip
from tl_mma.schedules.attention_config import (
    MAX_HEAD_SIZE,
    AttentionConfig,
    HopperAttentionConfig,
    choose_attention_config,
    padded_head_size,
)

_DTYPES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_MAX_LENGTH = 1 << 29  # a position plus a window stays within 32 bits
_LEAST_POSITIVE_SCALE = 2.0**-40  # the kernel divides a bias by a positive scale, which is f32 there


@operator(autocast=("q", "k", "v"))
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    attn_mask: None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | tuple[int | None, int | None] | None = None,
    bottom_right: bool | None = None,
    score_mod: Callable[..., Any] | None = None,
    kv_lengths: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    return_lse: bool = False,
    enable_gqa: bool = True,
    config: AttentionConfig | HopperAttentionConfig | None = None,
    target: Any = None,
) -> Any:
    """The forward pass of `scaled_dot_product_attention` on (batch, heads, length, dim) tensors.

    `window` is a width that counts the query's own position, or how far it sees into (past, future). `bottom_right`
    puts the last query at the last key, and is the default with `kv_lengths`, which gives each sequence's keys.
    With a (batch, pages) `page_table`, k and v are (pages, heads, keys a page, dim). `score_mod(score, batch, head,
    query, key)` is FlexAttention's. `return_lse` also gives each row's log-sum-exp. A row that sees no key gives zeros.
    """
    _check_tensors(q, k, v, kv_lengths, page_table, enable_gqa)
    if attn_mask is not None:
        raise ValueError(
            f"attn_mask is {_described(attn_mask)}, but must be None; use is_causal, window or kv_lengths, or index "
            "the mask in score_mod, as in torch.where(mask[query, key], score, -torch.inf)"
        )
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p!r}, but tl_mma.attention has no dropout; pass 0")
    (batches, heads, queries, key_size), (_, kv_heads, keys, value_size) = q.shape, v.shape
    page_keys, keys = (0, keys) if page_table is None else (keys, keys * page_table.shape[1])
    past, future = _reach(window, is_causal, queries, keys)
    if isinstance(scale, torch.Tensor):
        raise ValueError(f"scale is {_described(scale)}, but must be a number; multiply by a tensor in score_mod")
    scale = key_size**-0.5 if scale is None else float(scale)
    modifier, tables = ScoreMod.record(score_mod) if score_mod is not None else (None, [])
    if kv_lengths is not None and kv_lengths.dtype == torch.int64:
        kv_lengths = kv_lengths.clamp(0, keys)  # before the conversion can wrap it round
    cache_tensors = [each.int().contiguous() for each in (kv_lengths, page_table) if each is not None]
    chip = choose_chip(device_of((q, k, v, *cache_tensors, *tables)), target)
    if torch.is_grad_enabled() and any(each.requires_grad for each in (q, k, v, *tables)):
        raise ValueError(
            "an input requires a gradient, but tl_mma.attention has no backward pass; call it under torch.no_grad(), "
            "or detach the inputs"
        )

    # As in PyTorch, the output is stored as the queries are, so that joining its heads again needs no copy.
    if q.stride(1) < q.stride(2):
        out = q.new_empty(batches, queries, heads, value_size).transpose(1, 2)
    else:
        out = q.new_empty(batches, heads, queries, value_size)
    lse = [q.new_empty(batches, heads, queries, dtype=torch.float32)] if return_lse else []
    if shapes_only():
        return (out, *lse) if lse else out
    if not out.numel() or not keys or not k.numel():
        return (out.zero_(), lse[0].fill_(-math.inf)) if lse else out.zero_()

    variant = Variant(
        _DTYPES[q.dtype],
        limits_past=past is not None,
        limits_future=future is not None,
        bottom_right=kv_lengths is not None if bottom_right is None else bool(bottom_right),
        score_mod=modifier,
        scale_is_positive=scale >= _LEAST_POSITIVE_SCALE,
        writes_lse=bool(lse),
        has_lengths=kv_lengths is not None,
        page_keys=page_keys,
    )
    group, head_size = heads // kv_heads, max(key_size, value_size)
    if config is None:
        seen = keys if past is None or future is None else min(keys, past + future + queries)
        config = choose_attention_config(chip, batches, kv_heads, group, queries, seen, head_size, variant.has_lengths)
    else:
        _check_config(config, variant, head_size, chip)

    by_tma = isinstance(config, HopperAttentionConfig)
    operands = [_with_aligned_rows(each, by_tma) for each in (q, k, v)]
    rest = *cache_tensors, scale, past or 0, future or 0, *tables
    if isinstance(config, HopperAttentionConfig):
        hopper_attention(variant, config, target=chip)(*operands, out, *lse, *rest)
    elif (shares := config.shares_of(batches, keys)) is None:
        kernel = portable_attention(variant, config, (key_size, value_size), group, False, target=chip)
        kernel(*operands, out, *lse, *rest)
    else:
        parts = q.new_empty(shares + batches - 1, heads, queries, value_size, dtype=torch.float32)
        pieces = parts, parts.new_empty(parts.shape[:-1]), q.new_empty(batches, heads, queries, 2, dtype=torch.int32)
        tiling = replace(config, splits=1, shares=None)  # the shares are counted at run time, so one kernel serves
        portable_attention(variant, tiling, (key_size, value_size), group, True, target=chip)(*operands, *pieces, *rest)
        at_once = 4 if shares <= 3 * batches else 16
        merge_pieces(variant.dtype, value_size, variant.writes_lse, at_once, target=chip)(*pieces, out, *lse)
    return (out, *lse) if lse else out


def _with_aligned_rows(tensor: torch.Tensor, by_tma: bool) -> torch.Tensor:
    """The tensor itself if its rows start on 16 bytes, and otherwise a copy. TMA cannot broadcast either."""
    batch, head, row, column = tensor.stride()
    is_aligned = column == 1 and (batch | head | row) % VECTOR_ELEMENTS == 0 and tensor.data_ptr() % 16 == 0
    if is_aligned and (min(batch, head, row) or not by_tma):
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _reach(window: Any, is_causal: bool, queries: int, keys: int) -> tuple[int | None, int | None]:
    """How far a query sees into the past and the future; None for no limit."""
    if max(queries, keys) > _MAX_LENGTH:
        raise ValueError(f"there are {queries} queries and {keys} keys, but each can be at most {_MAX_LENGTH}")
    if window is None:
        return None, 0 if is_causal else None
    if not isinstance(window, tuple | list):
        window = (as_int(window, "window") - 1,) * 2
    if len(window) != 2:
        raise ValueError(f"window is {window}, but must be a width, or a pair (past, future) with None for no limit")
    past, future = (
        None if side in (None, -1) else min(as_int(side, "each side of window", minimum=0), queries + keys)
        for side in window
    )
    return past, 0 if is_causal else future


def _check_tensors(q: Any, k: Any, v: Any, kv_lengths: Any, page_table: Any, enable_gqa: bool) -> None:
    for name, tensor in ("q", q), ("k", k), ("v", v):
        if not isinstance(tensor, torch.Tensor) or tensor.ndim != 4:
            raise ValueError(f"{name} is {_described(tensor)}, but must be a tensor of (batch, heads, length, dim)")
    if q.dtype not in _DTYPES or not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; cast all to float16, or all to bfloat16")
    (batches, heads, _, key_size), k_shape, v_shape = q.shape, k.shape, v.shape
    if k_shape[:3] != v_shape[:3] or k_shape[3] != key_size or (page_table is None and k_shape[0] != batches):
        raise ValueError(
            f"q, k and v are {tuple(q.shape)}, {tuple(k_shape)} and {tuple(v_shape)}, but k and v may differ only in "
            "dim, and k needs q's dim and, unless it is paged, q's batch; the axes are (batch, heads, length, dim)"
        )
    if heads != k_shape[1] and not (enable_gqa and k_shape[1] and heads % k_shape[1] == 0):
        raise ValueError(
            f"q has {heads} heads and k has {k_shape[1]}, but q's must be {'a multiple' if enable_gqa else 'as many'}; "
            "the axes are (batch, heads, length, dim), so a (batch, length, heads, dim) tensor needs .transpose(1, 2)"
        )
    for size in key_size, v_shape[3]:
        if size % VECTOR_ELEMENTS or not 0 < size <= MAX_HEAD_SIZE:
            raise ValueError(
                f"a head's size is {size}, but must be a multiple of {VECTOR_ELEMENTS}, up to {MAX_HEAD_SIZE}; pad a "
                "smaller one with zeros, and pass its scale"
            )
    if page_table is not None and kv_lengths is None:
        raise ValueError("page_table was given without kv_lengths; pass the number of keys in each sequence")
    for name, tensor, axes in ("kv_lengths", kv_lengths, 1), ("page_table", page_table, 2):
        if tensor is not None and not (
            isinstance(tensor, torch.Tensor)
            and tensor.dtype in (torch.int32, torch.int64)
            and (tensor.ndim, tensor.shape[:1]) == (axes, (batches,))
        ):
            shape = f"({batches},)" if axes == 1 else f"({batches}, pages a sequence)"
            raise ValueError(f"{name} is {_described(tensor)}, but must be an int32 or int64 tensor of shape {shape}")


def _check_config(config: Any, variant: Variant, head_size: int, chip: Chip) -> None:
    if not isinstance(config, AttentionConfig | HopperAttentionConfig):
        raise TypeError(f"config is {config!r}, but must be an AttentionConfig or a HopperAttentionConfig")
    if isinstance(config, HopperAttentionConfig) and (
        chip.target != "sm_90a" or variant.has_lengths or config.head_size != padded_head_size(head_size)
    ):
        raise ValueError(
            f"{config} is for sm_90a, with no kv_lengths and heads that pad to {config.head_size}, but this call is "
            f"on {chip} with heads of {head_size}; use an AttentionConfig, or none"
        )
    if isinstance(config, AttentionConfig):
        needed_bytes = config.shared_bytes(padded_head_size(head_size))
        if needed_bytes > chip.shared_bytes_per_block:
            raise ValueError(
                f"{config} needs {needed_bytes} bytes of shared memory with heads of {head_size}, but {chip} has "
                f"{chip.shared_bytes_per_block}; use fewer stages or smaller tiles"
            )


def _described(value: Any) -> str:
    return f"a {value.dtype} tensor of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
