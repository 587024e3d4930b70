"""One layer's tensors, reduced to the only form that the movers know.

Whatever the engine's layout, a layer is rows of `width` values, addressed by block, head and row. A row is one token
of one head. Its values come from one or more *planes*, side by side: K and then V where the engine keeps them apart,
and a single plane where it packs them together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import TYPE_CHECKING, NamedTuple

from kvlift.errors import LayoutError

if TYPE_CHECKING:
    from torch import Tensor

AXES = ("kv", "block", "token", "head", "dim")
OPAQUE = "opaque:"
OPAQUE_WIDTH = 128
"""An opaque page is cut into rows of a usual head size, which keeps its channels in line for the codec."""


class TensorPlane(NamedTuple):
    """Where `width` consecutive values of every row are, such as those of K. Strides are in bytes."""

    address: int
    width: int
    block_stride: int
    head_stride: int
    row_stride: int
    column_stride: int


@dataclass(frozen=True)
class LayerLayout:
    dtype: str
    itemsize: int
    num_blocks: int
    num_heads: int
    page_rows: int
    """The rows of one head in a page. They are the page's tokens, unless the layer is compressed or opaque."""
    planes: tuple[TensorPlane, ...]
    opaque: str
    """The identity of a page format that can't be read by axis, or else empty. It is hashed into keys."""
    head_subset: range | None = None
    """Set if the planes have only these of the `num_heads`. A load then skips the others, and there is no save."""

    @property
    def width(self) -> int:
        return sum(plane.width for plane in self.planes)

    @property
    def held_heads(self) -> range:
        """The heads that the planes have. A plane's address is that of the first."""
        return self.head_subset or range(self.num_heads)

    def as_target_for(self, own_heads: range, stored_heads: range) -> "LayerLayout":
        """The layout for loading another rank's chunks. Both ranges count the model's heads, and must overlap."""
        start = max(own_heads.start, stored_heads.start)
        stop = min(own_heads.stop, stored_heads.stop)
        if len(own_heads) != self.num_heads or start >= stop:
            raise LayoutError(f"a layer of {self.num_heads} heads, {own_heads}, can't load heads {stored_heads}")
        first_head = start - own_heads.start
        planes = tuple(plane._replace(address=plane.address + first_head * plane.head_stride) for plane in self.planes)
        subset = range(start - stored_heads.start, stop - stored_heads.start)
        return replace(self, num_heads=len(stored_heads), planes=planes, head_subset=subset)


class _TensorAxis(NamedTuple):
    size: int
    stride: int
    """In bytes."""


# The stride of an axis of size 1 is arbitrary. Any but 0 could only spoil the alignment that kernels rely on.
_UNIT_AXIS = _TensorAxis(size=1, stride=0)


def capture_layer(tensors: Sequence["Tensor"], axes: str) -> LayerLayout:
    """Describe the layer whose rows are those of `tensors`, side by side."""
    layouts = [_capture_tensor(tensor, axes) for tensor in tensors]
    planes: list[TensorPlane] = []
    for layout in layouts:
        if replace(layout, planes=()) != replace(layouts[0], planes=()):
            described = " and ".join(f"{tensor.dtype} {describe(tensor)}" for tensor in tensors)
            raise LayoutError(f"a layer's tensors may differ only in 'dim', but with axes {axes!r} got {described}")
        planes += layout.planes
    return replace(layouts[0], planes=tuple(planes))


def describe(tensor: "Tensor") -> str:
    return f"shape {tuple(tensor.shape)}, strides {tuple(tensor.stride())}"


def _capture_tensor(tensor: "Tensor", axis_names: str) -> LayerLayout:
    itemsize = tensor.element_size()
    axes = [_TensorAxis(size, stride * itemsize) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    names = axis_names.split()
    opaque = ""
    try:
        _check_memory(axes, itemsize)
        if names and names[-1].startswith(OPAQUE) and len(names) <= len(axes):
            num_outer = len(names) - 1
            page_axes = axes[num_outer:]
            opaque = f"{names[-1]} {[tuple(axis) for axis in page_axes]}"
            names = [*names[:num_outer], "token", "dim"]
            axes = [*axes[:num_outer], *_cut_into_rows(page_axes, itemsize)]
        by_name = _axes_by_name(axes, names)
    except ValueError as problem:
        raise LayoutError(f"{problem}: axes {axis_names!r}, {describe(tensor)}") from None

    planes = tuple(
        TensorPlane(
            address=tensor.data_ptr() + kv_index * by_name["kv"].stride,
            width=by_name["dim"].size,
            block_stride=by_name["block"].stride,
            head_stride=by_name["head"].stride,
            row_stride=by_name["token"].stride,
            column_stride=by_name["dim"].stride,
        )
        for kv_index in range(by_name["kv"].size)
    )
    return LayerLayout(
        dtype=str(tensor.dtype).removeprefix("torch."),
        itemsize=itemsize,
        num_blocks=by_name["block"].size,
        num_heads=by_name["head"].size,
        page_rows=by_name["token"].size,
        planes=planes,
        opaque=opaque,
    )


def _check_memory(axes: list[_TensorAxis], itemsize: int) -> None:
    if itemsize > 8:
        raise ValueError("values wider than 8 bytes are not supported")
    if any(axis.size == 0 for axis in axes):
        raise ValueError("the tensor is empty")
    innermost_first = sorted((axis for axis in axes if axis.size > 1), key=lambda axis: axis.stride)
    inner_bytes = itemsize
    for axis in innermost_first:
        if axis.stride < inner_bytes:
            raise ValueError("the strides overlap")
        inner_bytes += (axis.size - 1) * axis.stride


def _cut_into_rows(page_axes: list[_TensorAxis], itemsize: int) -> tuple[_TensorAxis, _TensorAxis]:
    """Return a `token` and a `dim` axis that cover an opaque page in memory order."""
    num_values = prod(axis.size for axis in page_axes)
    last_offset = sum((axis.size - 1) * axis.stride for axis in page_axes)
    if last_offset != (num_values - 1) * itemsize:
        raise ValueError("an opaque page must have no gaps")
    width = gcd(num_values, OPAQUE_WIDTH)
    return _TensorAxis(num_values // width, width * itemsize), _TensorAxis(width, itemsize)


def _axes_by_name(axes: list[_TensorAxis], names: list[str]) -> dict[str, _TensorAxis]:
    """Check the names, and return an axis for each of `AXES`. One that the tensor lacks has size 1."""
    if len(names) != len(axes):
        raise ValueError(f"{len(names)} axes are named for a tensor with {len(axes)}")
    for name in names:
        if name not in AXES:
            raise ValueError(f"unknown axis {name!r}; use {', '.join(AXES)}, or end with {OPAQUE}NAME")
        if names.count(name) > 1:
            raise ValueError(f"axis {name!r} is named twice")
    for name in ("block", "token", "dim"):
        if name not in names:
            raise ValueError(f"axis {name!r} is missing")

    by_name = dict.fromkeys(AXES, _UNIT_AXIS)
    for name, axis in zip(names, axes, strict=True):
        if axis.size > 1:
            by_name[name] = axis
    if by_name["kv"].size > 2:
        raise ValueError(f"axis 'kv' holds K and V, but its size is {by_name['kv'].size}")
    return by_name
