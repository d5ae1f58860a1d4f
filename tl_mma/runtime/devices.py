"""Which chip a call is for."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from typing import Any, Protocol

import torch

from tl_mma.lowering.targets import chip_of_architecture
from tl_mma.schedules import Chip, as_chip


class Interceptor(Protocol):
    """What takes kernel calls in place of a device, to record or to compile them."""

    @property
    def device(self) -> torch.device | None:
        """The one that meta tensors stand for."""

    @property
    def chip(self) -> Chip | None:
        """The one to use unless a call names another, whatever the device."""

    def launch(self, kernel: Any, arguments: Sequence[Any]) -> Any: ...


interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


@contextmanager
def intercepted_by(taker: Interceptor) -> Iterator[None]:
    token = interceptor.set(taker)
    try:
        yield
    finally:
        interceptor.reset(token)


@cache
def chip_of_gpu(index: int) -> Chip:
    properties = torch.cuda.get_device_properties(index)
    architecture = properties.gcnArchName if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    try:
        chip = chip_of_architecture(architecture)
    except ValueError as error:
        raise ValueError(f"{properties.name} is not supported: {error}") from None
    return replace(chip, num_sms=properties.multi_processor_count)


def default_chip() -> Chip:
    """For calls that run nothing and name no target."""
    return chip_of_gpu(0) if torch.cuda.is_available() else as_chip("sm_90a")


def device_of(arguments: Iterable[Any]) -> torch.device | None:
    """The one device that the tensors among `arguments` are on; None if there are no tensors."""
    devices = {argument.device for argument in arguments if isinstance(argument, torch.Tensor)}
    if (taker := interceptor.get()) and taker.device:
        return taker.device
    if len(devices) > 1:
        raise ValueError(f"the tensors are on {' and '.join(sorted(map(str, devices)))}; move them to one device")
    return next(iter(devices), None)


def choose_chip(device: torch.device | None, target: Any) -> Chip:
    """The tensors' GPU, which `target` must agree with, or for CPU tensors the `target` to simulate."""
    if (taker := interceptor.get()) and taker.chip:
        return taker.chip if target is None or as_chip(target).target == taker.chip.target else as_chip(target)
    if device is None and target is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    if device is not None and device.type == "cuda":
        chip = chip_of_gpu(device.index)
        if target is not None and as_chip(target).target != chip.target:
            raise ValueError(
                f"target is {as_chip(target)}, but the tensors' GPU is {chip}; drop target=, or move the tensors to "
                "the CPU to simulate it"
            )
        return chip
    if device is not None and device.type != "cpu":
        raise ValueError(f"the tensors are on {device}, but must be on a CUDA or ROCm GPU, or on the CPU to simulate")
    if target is None:
        where = "there is no GPU" if device is None else "the tensors are on the CPU"
        raise ValueError(f'{where} and no target was given; use a GPU, or pass target="sm_90a" or another to simulate')
    return as_chip(target)
