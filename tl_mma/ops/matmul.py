"""`matmul` and `gated_matmul`: checking arguments, and reducing them to batches of matrices."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch

from tl_mma.kernels.epilogue import ACTIVATIONS, Epilogue, Formula
from tl_mma.layouts import as_dtype
from tl_mma.layouts.checks import listed, unknown
from tl_mma.ops import matmul_rules as rules
from tl_mma.ops.matmul_launch import Options, launch
from tl_mma.ops.operator import checked_out, operator, shapes_only
from tl_mma.ops.strided import Named
from tl_mma.runtime.devices import choose_chip, device_of
from tl_mma.schedules import MatmulConfig

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
MAX_EXTENT = 2**31 - 2**17  # TMA's coordinates are 32-bit, and tiles may run a little past the end


@operator(
    autocast=("a", "b"),
    gradient=rules.matmul_gradients,
    refusal=rules.matmul_refusal,
    sharding=rules.matmul_choices,
    stacks=rules.stacks,
)
def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_inputs: Sequence[torch.Tensor] = (),
    out: torch.Tensor | None = None,
    out_dtype: Any = None,
    config: MatmulConfig | None = None,
    batch_invariant: bool = False,
    target: Any = None,
) -> torch.Tensor:
    """`epilogue(activation(a @ b + bias), *epilogue_inputs)` in one kernel, with `a @ b` as in `torch.matmul`.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu". `epilogue` is traced on f32 values, one element at a time.
    `bias` and `epilogue_inputs` broadcast to the result. With `batch_invariant`, a row's result does not depend on how
    many rows there are. CPU tensors need `target`, and are simulated.
    """
    inputs = [epilogue_inputs] if isinstance(epilogue_inputs, torch.Tensor) else list(epilogue_inputs)
    if inputs and epilogue is None:
        raise ValueError(f"{len(inputs)} epilogue_inputs were given, but no epilogue; pass the function that uses them")
    formula = None if epilogue is None else Formula.trace(epilogue, 1 + len(inputs))
    extras = ({} if bias is None else {"bias": bias}) | {f"epilogue_inputs[{i}]": x for i, x in enumerate(inputs)}
    options = Options(Epilogue(bias is not None, as_activation(activation), formula), config, batch_invariant)
    return _multiply({"a": a, "b": b}, extras, out, out_dtype, options, target)


@operator(
    autocast=("a", "w_gate", "w_up"), gradient=rules.gated_gradients, sharding=rules.gated_choices, stacks=rules.stacks
)
def gated_matmul(
    a: torch.Tensor,
    w_gate: torch.Tensor,
    w_up: torch.Tensor,
    *,
    activation: str | None = "silu",
    out: torch.Tensor | None = None,
    out_dtype: Any = None,
    config: MatmulConfig | None = None,
    batch_invariant: bool = False,
    target: Any = None,
) -> torch.Tensor:
    """`activation(a @ w_gate) * (a @ w_up)` in one kernel. The other arguments are as in `matmul`."""
    options = Options(Epilogue(activation=as_activation(activation)), config, batch_invariant)
    return _multiply({"a": a, "w_gate": w_gate, "w_up": w_up}, {}, out, out_dtype, options, target)


def as_activation(name: Any) -> str | None:
    if name is not None and str(name).lower() not in ACTIVATIONS:
        raise unknown("activation", name, ACTIVATIONS)
    return None if name is None else str(name).lower()


def _multiply(
    operands: dict[str, torch.Tensor],
    extras: dict[str, torch.Tensor],
    out: torch.Tensor | None,
    out_dtype: Any,
    options: Options,
    target: Any,
) -> torch.Tensor:
    tensors = operands | extras | ({} if out is None else {"out": out})
    _check_tensors(tensors, operands)
    chip = choose_chip(device_of(tensors.values()), target)
    a, *weights = operands.values()
    batch, (m, n, k) = _problem_shape(operands)
    shape = (*batch, *(m,) * (a.ndim > 1), *(n,) * (weights[0].ndim > 1))
    result = output(a, shape, out, out_dtype)
    expanded = [broadcast(name, extra, shape) for name, extra in extras.items()]
    if shapes_only() or not result.numel():
        return result
    if k == 0:  # the epilogue still applies, to sums of zero
        a, weights, k = a.new_zeros(()), [a.new_zeros(())] * len(weights), 1

    def named(tensor: torch.Tensor, **matrix: int) -> Named:
        full = (*batch, *matrix.values())
        return Named(tensor if tensor.shape == full else tensor.expand(full), (*map(str, range(len(batch))), *matrix))

    def like_result(tensor: torch.Tensor) -> Named:
        return named(tensor if len(shape) == len(batch) + 2 else tensor.view(*batch, m, n), m=m, n=n)

    matrices = [named(a, m=m, k=k), *(named(b[:, None] if b.ndim == 1 else b, k=k, n=n) for b in weights)]
    launch(matrices, like_result(result), [like_result(extra) for extra in expanded], options, chip)
    return result


def check_tensor(name: str, tensor: Any, dtypes: Sequence[Any] = FLOATS) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise TypeError(f"{name} is a {getattr(tensor, 'layout', type(tensor).__name__)}, but must be a dense tensor")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} is {tensor.dtype}, but must be {listed(dtypes)}; convert it with .to()")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which this has not; use torch.no_grad() or {name}.detach()")


def check_shapes(rule: str, holds: bool, **tensors: torch.Tensor) -> None:
    if not holds:
        raise ValueError(f"{' and '.join(f'{name} is {tuple(x.shape)}' for name, x in tensors.items())}, but {rule}")


def _check_tensors(tensors: dict[str, Any], operands: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
    if len({tensor.dtype for tensor in operands.values()}) > 1:
        types = " and ".join(f"{name} is {tensor.dtype}" for name, tensor in operands.items())
        raise ValueError(f"{types}, but they must have one type; convert with .to()")


def _problem_shape(operands: dict[str, torch.Tensor]) -> tuple[tuple[int, ...], tuple[int, int, int]]:
    """The batch's shape, and (M, N, K)."""
    a, b, *others = operands.values()

    check_shapes("each needs at least one axis; use * for a scalar", a.ndim > 0 and b.ndim > 0, **operands)
    check_shapes("the weights must have one shape", all(other.shape == b.shape for other in others), **operands)
    m, k = (1, *a.shape)[-2:]
    b_k, n = b.shape[-2:] if b.ndim > 1 else (b.shape[0], 1)
    rule = "they must be (..., M, K) and (..., K, N); for a weight stored as (N, K), pass weight.T"
    check_shapes(rule, k == b_k, **operands)
    pairs = list(zip_longest(reversed(a.shape[:-2]), reversed(b.shape[:-2]), fillvalue=1))[::-1]
    check_shapes("their batch axes must be equal or 1", all(x == y or x == 1 or y == 1 for x, y in pairs), **operands)
    batch = [y if x == 1 else x for x, y in pairs]
    rule = f"N, K, and M times the batch may each be at most {MAX_EXTENT}; split the product"
    check_shapes(rule, all(extent <= MAX_EXTENT for extent in (m * math.prod(batch), n, k)), **operands)
    return tuple(batch), (m, n, k)


def output(a: torch.Tensor, shape: tuple[int, ...], out: torch.Tensor | None, out_dtype: Any) -> torch.Tensor:
    dtype = (a if out is None else out).dtype if out_dtype is None else getattr(torch, as_dtype(out_dtype).tilelang)
    if dtype not in FLOATS:
        raise ValueError(f"out_dtype is {out_dtype}, but must be {listed(FLOATS)}")
    return a.new_empty(shape, dtype=dtype) if out is None else checked_out(out, shape, dtype)


def broadcast(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    try:
        return tensor.expand(shape)
    except RuntimeError:
        raise ValueError(f"{name} is {tuple(tensor.shape)}, but must broadcast to the result's {shape}") from None
