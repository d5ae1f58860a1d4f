"""Tensors as kernels take them: few axes, each with a name."""

from dataclasses import dataclass

import torch

from tl_mma.kernels.elementwise import ROW_BYTES, repack, repack_columns
from tl_mma.kernels.signature import TensorType
from tl_mma.runtime.plans import span
from tl_mma.schedules import Chip

_VECTOR_BYTES = 16
_MAX_STRIDE_BYTES = 1 << 36  # a CopyRing's; TMA's is 16 times that
_BRIEF_COPY_BYTES = 1 << 18  # latency is all of its time, so it is spread over as many threads as can be


@dataclass(frozen=True)
class Named:
    """A tensor and the names of its axes."""

    tensor: torch.Tensor
    axes: tuple[str, ...]

    def stride(self, axis: str) -> int:
        return self.tensor.stride(self.axes.index(axis)) if axis in self.axes else 0

    def size(self, axis: str) -> int:
        return self.tensor.size(self.axes.index(axis))

    def restrided(self, layout: dict[str, tuple[int, int]]) -> "Named":
        """A view with these (size, stride) axes; the tensor itself if it already has them."""
        sizes, strides = zip(*layout.values(), strict=True)
        unchanged = (sizes, strides) == (self.tensor.shape, self.tensor.stride())
        return Named(self.tensor if unchanged else self.tensor.as_strided(sizes, strides), tuple(layout))

    @property
    def layout(self) -> dict[str, tuple[int, int]]:
        return dict(zip(self.axes, zip(self.tensor.shape, self.tensor.stride(), strict=True), strict=True))

    def without_broadcast(self, keep: tuple[str, ...] = ()) -> "Named":
        """Drop the axes along which nothing changes."""
        layout = {axis: each for axis, each in self.layout.items() if axis in keep or (each[0] > 1 and each[1])}
        return self.restrided(layout or {"one": (1, 1)})

    def type(self, dtype: str | None = None) -> TensorType:
        unit_axis = next((axis for axis in reversed(self.axes[-2:]) if self.stride(axis) == 1), None)
        return TensorType(dtype or str(self.tensor.dtype).removeprefix("torch."), self.axes, unit_axis)

    def as_rows(self, unit_axis: str) -> "Named | None":
        """The same matrix with 16-byte aligned rows along `unit_axis`, if it is stored so. TMA needs that."""
        layout, element_bytes = self.layout, self.tensor.element_size()
        length, unit_stride = layout[unit_axis]
        padded = -(-length * element_bytes // _VECTOR_BYTES) * _VECTOR_BYTES // element_bytes
        # The stride of an axis of size 1 can be anything.
        layout = {axis: (size, stride if size > 1 else padded) for axis, (size, stride) in layout.items()}
        strides_bytes = [stride * element_bytes for axis, (_, stride) in layout.items() if axis != unit_axis]
        if (length > 1 and unit_stride != 1) or self.tensor.data_ptr() % _VECTOR_BYTES:
            return None
        if any(
            each % _VECTOR_BYTES or not length * element_bytes <= each < _MAX_STRIDE_BYTES for each in strides_bytes
        ):
            return None
        return self.restrided(layout | {unit_axis: (length, 1)})

    def repacked(self, unit_axis: str, chip: Chip, low_part: bool = False, in_fragment_order: bool = False) -> "Named":
        """A copy with aligned rows along `unit_axis`."""
        flip = unit_axis != self.axes[-1]
        source = Named(self.tensor.mT if flip else self.tensor, (*self.axes[:-2], "row", "column"))
        *outer, length = source.tensor.shape
        chunk = ROW_BYTES // self.tensor.element_size()
        packed = self.tensor.new_empty(*outer, -(-length // chunk), chunk)
        options = source.type(), low_part, in_fragment_order
        if source.type().unit_axis == "row":
            repack_columns(*options, target=chip)(source.tensor, packed)
        else:
            repack(*options, 1 if packed.nbytes <= _BRIEF_COPY_BYTES else 4, target=chip)(source.tensor, packed)
        rows = packed.flatten(-2)[..., : None if in_fragment_order else length]
        return Named(rows.mT if flip else rows, self.axes)


def merge_axes(tensors: list[Named], outer: str, inner: str) -> list[Named] | None:
    """The tensors with `outer` folded into `inner`, if every one of them steps evenly across the two."""
    sizes = {axis: size for tensor in tensors for axis, (size, _) in tensor.layout.items()}
    merged = []
    for tensor in tensors:
        layout = tensor.layout
        step = tensor.stride(inner if sizes[inner] > 1 or inner not in layout else outer)
        if sizes[outer] > 1 and tensor.stride(outer) != step * sizes[inner]:
            return None
        layout.pop(outer, None)
        merged.append(
            tensor.restrided(layout | ({inner: (sizes[outer] * sizes[inner], step)} if inner in layout else {}))
        )
    return merged


def byte_range(tensor: torch.Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + span(tensor) * tensor.element_size())


def may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    one, other = byte_range(first), byte_range(second)
    return max(one.start, other.start) < min(one.stop, other.stop)
