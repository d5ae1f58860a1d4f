"""PyTorch modules on the ready kernels."""

from typing import Any, TypeVar

import torch

from tl_mma.ops import matmul

Module = TypeVar("Module", bound=torch.nn.Module)


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` by `tl_mma.matmul`, with the same parameters. `target` is for simulating on the CPU."""

    def __init__(self, *arguments: Any, batch_invariant: bool = False, target: Any = None, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.batch_invariant, self.target = batch_invariant, target

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        bias = self.bias
        if bias is None and self.target is None and not self.batch_invariant:  # a call with no options is the quickest
            return matmul(input, self.weight.T)
        return matmul(input, self.weight.T, bias=bias, batch_invariant=self.batch_invariant, target=self.target)


def swap_linears(model: Module, *, batch_invariant: bool = False, target: Any = None) -> Module:
    """Make every `torch.nn.Linear` in `model` a `Linear`, in place. Subclasses compute their own way, and stay.

    Each is still the same object, so the state dict, tied weights, hooks and optimisers are as they were.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    for layer in model.modules():
        if type(layer) in (torch.nn.Linear, Linear):
            layer.__class__ = Linear
            vars(layer).update(batch_invariant=batch_invariant, target=target)
    return model
