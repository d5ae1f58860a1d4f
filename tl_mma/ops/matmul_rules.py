"""What autograd, vmap and DTensor need to know about `matmul` and `gated_matmul`."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tl_mma import ops

Choice = dict[str, int | str | None]  # for "out" and each tensor: its sharded axis, "partial", or None for a replica

_aten = torch.ops.aten


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    if torch.is_grad_enabled():  # a second derivative is wanted, and the fused op has none
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))
    return _aten.silu_backward(grad, x)


# Each activation, and its backward pass from (grad, its input).
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "none": (lambda x: x, lambda grad, x: grad),
    "relu": (F.relu, lambda grad, x: _aten.threshold_backward(grad, x, 0)),
    "gelu": (F.gelu, _aten.gelu_backward),
    "gelu_tanh": (
        lambda x: F.gelu(x, approximate="tanh"),
        lambda grad, x: _aten.gelu_backward(grad, x, approximate="tanh"),
    ),
    "silu": (F.silu, _silu_backward),
}


def stacks(arguments: dict[str, Any]) -> bool:
    """If the weights have batch axes, those would line up with a new axis of `a`."""
    return all(arguments[name].ndim <= 2 for name in ("b", "w_gate", "w_up") if name in arguments)


def matmul_refusal(arguments: dict[str, Any]) -> str | None:
    if arguments.get("epilogue") is None:
        return None
    return "tl_mma cannot differentiate an epilogue, so to train, apply the function to the result with PyTorch's ops"


def matmul_gradients(
    grad: Tensor, needed: set[str], a: Tensor, b: Tensor, bias: Tensor | None, **options: Any
) -> dict[str, Tensor]:
    """The forward pass kept no sums, so an activation's input is computed again."""
    shared = _shared(options)
    if options.get("activation") is not None:
        sums = ops.matmul(a, b, bias=bias, out_dtype=torch.float32, **shared)
        grad = _ACTIVATIONS[str(options["activation"]).lower()][1](grad.float(), sums)
    gradients = {"bias": grad.sum_to_size(bias.shape).to(bias.dtype)} if bias is not None and "bias" in needed else {}
    grad = grad.to(a.dtype)
    gradients |= {"a": _left_gradient(grad, a, b, shared)} if "a" in needed else {}
    return gradients | ({"b": _right_gradient(grad, a, b, shared)} if "b" in needed else {})


def gated_gradients(
    grad: Tensor, needed: set[str], a: Tensor, w_gate: Tensor, w_up: Tensor, **options: Any
) -> dict[str, Tensor]:
    shared, weights = _shared(options), {"w_gate": w_gate, "w_up": w_up}
    forward, backward = _ACTIVATIONS[str(options.get("activation", "silu")).lower()]
    gate, up = (ops.matmul(a, weight, out_dtype=torch.float32, **shared) for weight in weights.values())
    grads = {"w_gate": backward(grad * up, gate).to(a.dtype), "w_up": (grad * forward(gate)).to(a.dtype)}
    gradients = {name: _right_gradient(grads[name], a, weights[name], shared) for name in weights if name in needed}
    if "a" in needed:
        first, second = (_left_gradient(grads[name], a, weights[name], shared) for name in weights)
        gradients["a"] = first + second
    return gradients


def _shared(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the backward products share. A config suits only the shape that it was chosen for."""
    return {name: options[name] for name in ("target", "batch_invariant") if name in options}


def _as_matrices(grad: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if b.ndim == 1:
        grad, b = grad.unsqueeze(-1), b.unsqueeze(-1)
    if a.ndim == 1:
        grad, a = grad.unsqueeze(-2), a.unsqueeze(-2)
    return grad, a, b


def _left_gradient(grad: Tensor, a: Tensor, b: Tensor, options: dict[str, Any]) -> Tensor:
    grad, left, right = _as_matrices(grad, a, b)
    return ops.matmul(grad, right.mT, **options).sum_to_size(left.shape).view(a.shape)


def _right_gradient(grad: Tensor, a: Tensor, b: Tensor, options: dict[str, Any]) -> Tensor:
    grad, left, right = _as_matrices(grad, a, b)
    if right.ndim == 2:  # one product sums over the whole batch
        grad, left = grad.flatten(0, -2), left.flatten(0, -2)
    if b.ndim == 2 and b.stride(0) < b.stride(1):  # stored as b is, so that an (N, K) weight's needs no copy
        return ops.matmul(grad.mT, left, **options).mT
    product = ops.matmul(left.mT, grad, **options).sum_to_size(right.shape)
    return product.squeeze(-1) if b.ndim == 1 else product


def _choices(a: Any, weights: dict[str, Any], others: dict[str, Any], is_linear: bool) -> Iterator[Choice]:
    """Shard any one axis of the result, or K. Axes count from the end, and each tensor has only a `shape`."""
    b = next(iter(weights.values()))
    has_m, has_n = len(a.shape) > 1, len(b.shape) > 1
    batch_axes = max(len(a.shape), len(b.shape), 2) - 2
    # For each axis of the result, that of `a` and that of the weights.
    axes: list[tuple[int | None, int | None]] = [(axis, axis) for axis in range(-2 - batch_axes, -2)]
    axes += [(-2, None)] * has_m + [(None, -1)] * has_n

    def unless_broadcast(tensor: Any, axis: int | None) -> int | None:
        varies = axis is not None and -axis <= len(tensor.shape) and tensor.shape[axis] > 1
        return len(tensor.shape) + axis if varies else None  # type: ignore[operator]

    for index, (left, right) in enumerate(axes):
        choice: Choice = {"a": unless_broadcast(a, left)} | dict.fromkeys(weights, unless_broadcast(b, right))
        if any(axis is not None for axis in choice.values()):
            yield choice | {name: unless_broadcast(x, index - len(axes)) for name, x in others.items()} | {"out": index}
    if is_linear:
        k_axes: Choice = {"a": len(a.shape) - 1, **dict.fromkeys(weights, len(b.shape) - 1 - has_n)}
        yield k_axes | dict.fromkeys([*others, "out"], "partial")


def matmul_choices(a: Any, b: Any, bias: Any, captured: dict[str, Any], **options: Any) -> Iterator[Choice]:
    is_linear = options.get("activation") is None and options.get("epilogue") is None
    return _choices(a, {"b": b}, ({} if bias is None else {"bias": bias}) | captured, is_linear)


def gated_choices(a: Any, w_gate: Any, w_up: Any, **options: Any) -> Iterator[Choice]:
    return _choices(a, {"w_gate": w_gate, "w_up": w_up}, {}, is_linear=False)
