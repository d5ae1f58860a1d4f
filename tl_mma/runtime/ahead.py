"""Compiling kernels before they are needed, several at a time. It takes no GPU."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from threading import Thread
from typing import Any

from rich.console import Console
from rich.progress import track

from tl_mma.layouts.checks import as_int
from tl_mma.runtime.devices import choose_chip, intercepted_by
from tl_mma.runtime.kernel import Kernel
from tl_mma.schedules import Chip, as_chip


@dataclass
class Collector:
    """Notes the kernels that calls would launch on `chip`, and launches none."""

    chip: Chip
    kernels: list[Kernel] = field(default_factory=list)  # each once
    launches: list[Kernel] = field(default_factory=list)
    device = None

    def launch(self, kernel: Kernel, arguments: Sequence[Any]) -> Any:
        if kernel not in self.kernels:
            self.kernels.append(kernel)
        self.launches.append(kernel)
        return kernel.empty_outputs(arguments)


def with_progress(items: Iterable[Any], description: str, total: int) -> Iterable[Any]:
    """A bar on a terminal or in a notebook, and nothing in a log."""
    console = Console(stderr=True)
    hidden = not (console.is_terminal or console.is_jupyter)
    return track(items, description, total, console=console, transient=True, disable=hidden)


def compile_all(kernels: Sequence[Kernel]) -> dict[Kernel, BaseException]:
    """Put the kernels in the cache. Gives the error of each one that could not be compiled."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # passes and compilers run without the GIL
        jobs = {pool.submit(getattr, kernel, "library"): kernel for kernel in kernels}
        finished = with_progress(as_completed(jobs), "Compiling", len(jobs))
        return {jobs[job]: error for job in finished if (error := job.exception())}


def compile_side_by_side(kernels: Sequence[Kernel]) -> None:
    """The few kernels of one call. A pool would refuse a thread that has outlived the main one.

    A kernel that fails is compiled again, and raises its error, where it is first used.
    """

    def attempt(kernel: Kernel) -> None:
        with suppress(Exception):
            kernel.library  # noqa: B018

    threads = [Thread(target=attempt, args=(kernel,)) for kernel in dict.fromkeys(kernels)]
    for action in Thread.start, Thread.join:
        for thread in threads:
            action(thread)


@contextmanager
def ahead_of_time(target: Any = None, *, num_sms: int | None = None) -> Iterator[list[Kernel]]:
    """Calls inside launch nothing, and return uninitialised tensors. On leaving, their kernels go into the cache.

    Their tensors may be on the CPU or the meta device. `num_sms` is the GPU's, if it is not the target's flagship.
    """
    chip = choose_chip(None, None) if target is None else as_chip(target)
    collector = Collector(chip if num_sms is None else replace(chip, num_sms=as_int(num_sms, "num_sms")))
    with intercepted_by(collector):
        yield collector.kernels
    for error in compile_all(collector.kernels).values():
        raise error
