"""Letting a kernel start before the one ahead of it in the stream has finished."""

import tilelang.language as T

from tl_mma import language as tl_mma


def overlap_launches(*, hand_on_first: bool = False) -> None:
    """Wait for the kernel before, and let the next one start. Call it before touching global memory.

    With `hand_on_first` the next one need not wait for the one before, which hides its launch behind a brief kernel.
    """
    if tl_mma.current_target().has_clusters:
        for step in (T.pdl_trigger, T.pdl_sync) if hand_on_first else (T.pdl_sync, T.pdl_trigger):
            T.evaluate(step())
