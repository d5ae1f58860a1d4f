"""An op under `torch.vmap` and `torch.func`."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten


def mapped(operator: Any, info: Any, in_dims: Any, *inputs: Any) -> tuple[Any, Any]:
    """The rule for `vmap`: one call if the op can take the new axis itself, and otherwise one for each index."""
    values, structure = tree_flatten(inputs)
    axes = structure.flatten_up_to(in_dims)
    if operator.written and any(
        axis is None for axis, name in zip(axes, operator.tensors, strict=False) if name in operator.written
    ):
        raise ValueError(f"{operator.name} writes to {', '.join(operator.written)}, which vmap must therefore map over")
    if operator.stacks and all(axis is None for axis in axes[1:]) and operator.stacks(operator.decoded(inputs)):
        return operator.op(inputs[0].movedim(axes[0], 0), *inputs[1:]), 0

    def at(index: int) -> Any:
        parts = [value if axis is None else value.select(axis, index) for value, axis in zip(values, axes, strict=True)]
        return operator.op(*tree_unflatten(parts, structure))

    if not info.batch_size:
        raise ValueError(
            f"vmap is over an axis of size 0, but {operator.name} needs one index to find its result's shape"
        )
    results = [at(index) for index in range(info.batch_size)]
    return (None, None) if operator.written else (tree_map(lambda *parts: torch.stack(parts), *results), 0)


class _WithGradient(torch.autograd.Function):
    """An op's gradient in the form that `torch.func` takes, which `torch.library` does not give it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        *tensors, options, operator = inputs
        return operator.op(*tensors, [], options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *tensors, ctx.options, ctx.operator = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return *ctx.operator.backward(ctx, *grads)[:-2], None, None


class RefuseTangents(torch.autograd.Function):
    """`apply(name, *tensors)` raises if any transform in force gives one a tangent, which an op would drop."""

    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, *tensors: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.op_name = inputs[0]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise ValueError(
            f"an input has a tangent, but {ctx.op_name} has no forward-mode derivative; use backward() or jacrev"
        )


def call(operator: Any, inputs: tuple[Any, ...]) -> Any:
    """Call the op on its encoded arguments."""
    *tensors, _, options = inputs
    if not torch.is_grad_enabled() or not any(map(_is_differentiated, tree_leaves(inputs))):
        return operator.op(*inputs)
    operator.require_gradient(inputs)
    return _WithGradient.apply(*tensors, options, operator)


def _is_differentiated(value: Any) -> bool:
    """By any of the transforms in force. Each wraps the tensors of the one outside it."""
    while (
        isinstance(value, Tensor) and not value.requires_grad and torch._C._functorch.is_functorch_wrapped_tensor(value)
    ):
        value = torch._C._functorch.get_unwrapped(value)
    return isinstance(value, Tensor) and value.requires_grad
