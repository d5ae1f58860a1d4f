"""One stage of a `Pipeline`, as its producers and consumers see it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilelang import tvm

from tl_mma.language.stage_pool import unpacked
from tl_mma.language.tensors import as_region
from tl_mma.language.trace import active_threads
from tl_mma.layouts.checks import listed
from tl_mma.lowering.emitter import Expr

if TYPE_CHECKING:
    from tl_mma.language.pipeline import Pipeline


class Stage:
    """One stage's tiles, under the names that the `Pipeline` was given."""

    def __init__(self, ring: "Pipeline", index: Expr) -> None:
        self._ring, self.index, self._has_gathered = ring, index, False
        vars(self).update({name: slot.stage(index) for name, slot in ring._tmem_slots.items()})

    def __getattr__(self, name: str) -> Any:
        slots = self._ring._slots
        if name not in slots:
            names = listed([*slots, *self._ring._tmem_slots] or ["none"])
            raise AttributeError(f"a stage has no tile {name!r}; this pipeline's are {names}")
        return slots[name].stage(self.index)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def load(self, source: Any, tile: Any, columns: Expr | None = None) -> None:
        """Fill one of this stage's tiles by TMA, from the place in a global tensor where `source` starts.

        `columns` is how many this load needs: the rest may hold anything. Blocks that share the tile give the same.
        """
        ring, tile = self._ring, as_region(unpacked(tile), "the destination of a load")
        buffer = tile.buffer
        name = next((name for name, slot in ring._slots.items() if slot.buffer.same_as(buffer)), None)
        if name is None:
            raise ValueError(f"`{buffer.name}` is not a tile of this stage; load into stage.{listed(ring._slots)}")
        if not tvm.ir.structural_equal(tile, unpacked(self[name])):
            raise ValueError(f"a load fills all of this stage's `{name}`, but was given {tile}; pass stage.{name}")
        with ring._on_one_thread():
            ring._slots[name].load(source, self.index, ring._full(self.index), ring._ctas, columns)

    def gather(self, source_of: Callable[[Expr], Any], name: str) -> None:
        """Fill each entry of a gathered slot from the element of a global tensor that `source_of(entry)` gives.

        All the producing threads call it, and write nothing else but by `load`. They may be a role of their own,
        which produces every stage beside the role that loads.
        """
        self._has_gathered = True
        self._ring._gathered[name].gather(source_of, self.index, active_threads(self._ring._trace))

    def gathered(self, name: str, entry: Expr) -> Expr:
        return self._ring._gathered[name].buffer[self.index, entry]

    def release(self) -> None:
        """Free a stage from `acquire`. The multiplies that read it must have been waited for, unless tcgen05's."""
        self._ring._release(self.index)
