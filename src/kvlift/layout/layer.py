"""One layer's tensors, reduced to the only form that the movers know.

Whatever the engine's layout, a layer is rows of `width` values, addressed by block, head and row. A
row is one or more planes side by side: K then V where the engine splits them, one where it packs them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import TYPE_CHECKING, NamedTuple

from kvlift.errors import LayoutError

if TYPE_CHECKING:
    from torch import Tensor

AXES = ("kv", "block", "token", "head", "dim")
OPAQUE = "opaque:"
# An opaque page is cut into rows of a usual head size, which keeps its channels in line for the codec.
OPAQUE_WIDTH = 128


class Plane(NamedTuple):
    """`width` columns of every row. Strides are in bytes."""

    address: int
    width: int
    block_stride: int
    head_stride: int
    row_stride: int
    column_stride: int


@dataclass(frozen=True)
class Layer:
    dtype: str
    itemsize: int
    blocks: int
    heads: int
    rows: int
    """Rows in a page: its tokens, unless the layer is compressed or opaque."""
    planes: tuple[Plane, ...]
    opaque: str
    """The identity of a page format that can't be read by axis, else empty."""

    @property
    def width(self) -> int:
        return sum(plane.width for plane in self.planes)


class _Axis(NamedTuple):
    size: int
    stride: int


def capture(tensors: Sequence["Tensor"], axes: str) -> Layer:
    """The layer whose rows are those of `tensors`, side by side."""
    first, *others = (_capture_one(tensor, axes) for tensor in tensors)
    for other in others:
        if _frame(other) != _frame(first):
            both = " and ".join(f"{tensor.dtype} {describe(tensor)}" for tensor in tensors)
            raise LayoutError(f"a layer's tensors may differ only in 'dim', but with axes {axes!r} got {both}")
    planes = tuple(plane for part in (first, *others) for plane in part.planes)
    return Layer(first.dtype, first.itemsize, first.blocks, first.heads, first.rows, planes, first.opaque)


def describe(tensor: "Tensor") -> str:
    return f"shape {tuple(tensor.shape)}, strides {tuple(tensor.stride())}"


def _frame(layer: Layer) -> tuple[object, ...]:
    return layer.dtype, layer.blocks, layer.heads, layer.rows, layer.opaque


def _capture_one(tensor: "Tensor", axes: str) -> Layer:
    itemsize = tensor.element_size()
    found = [_Axis(size, stride * itemsize) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    try:
        _check_memory(found, itemsize)
        named, opaque = _name(found, axes.split(), itemsize)
    except ValueError as problem:
        raise LayoutError(f"{problem}: axes {axes!r}, {describe(tensor)}") from None
    kv, block, token, head, dim = (named.get(name, _Axis(1, 0)) for name in AXES)
    planes = tuple(
        Plane(tensor.data_ptr() + half * kv.stride, dim.size, block.stride, head.stride, token.stride, dim.stride)
        for half in range(kv.size)
    )
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Layer(dtype, itemsize, block.size, head.size, token.size, planes, opaque)


def _check_memory(axes: list[_Axis], itemsize: int) -> None:
    if itemsize > 8:
        raise ValueError("values wider than 8 bytes are not supported")
    if any(axis.size == 0 for axis in axes):
        raise ValueError("the tensor is empty")
    extent = itemsize
    for size, stride in _innermost_first(axes):
        if stride < extent:
            raise ValueError("the strides overlap")
        extent += (size - 1) * stride


def _innermost_first(axes: list[_Axis]) -> list[_Axis]:
    return sorted((axis for axis in axes if axis.size > 1), key=lambda axis: axis.stride)


def _name(axes: list[_Axis], names: list[str], itemsize: int) -> tuple[dict[str, _Axis], str]:
    opaque = ""
    if names and names[-1].startswith(OPAQUE) and len(names) <= len(axes):
        *outer, label = names
        page = axes[len(outer) :]
        opaque = f"{label} {[tuple(axis) for axis in page]}"
        names, axes = [*outer, "token", "dim"], [*axes[: len(outer)], *_as_rows(page, itemsize)]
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
    named = dict(zip(names, axes, strict=True))
    if "kv" in named and named["kv"].size > 2:
        raise ValueError(f"axis 'kv' holds K and V, but its size is {named['kv'].size}")
    # The stride of an axis of size 1 is arbitrary, and would only spoil the alignment that kernels rely on.
    return {name: axis if axis.size > 1 else _Axis(1, 0) for name, axis in named.items()}, opaque


def _as_rows(page: list[_Axis], itemsize: int) -> tuple[_Axis, _Axis]:
    values = prod(axis.size for axis in page)
    if sum((size - 1) * stride for size, stride in page) != (values - 1) * itemsize:
        raise ValueError("an opaque page must have no gaps")
    width = gcd(values, OPAQUE_WIDTH)
    return _Axis(values // width, width * itemsize), _Axis(width, itemsize)
