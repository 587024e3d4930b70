"""The public description of an engine's KV: layers, gathered in groups."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from kvlift.errors import LayoutError
from kvlift.layout.layer import LayerLayout, capture_layer, describe

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    Buffers = Iterable[Tensor | Sequence[Tensor]]

MAX_LAYERS = 1024


class _PlaneStart(NamedTuple):
    """A plane's address, counted in its own blocks. Sorting these brings views of the same memory together."""

    block_stride: int
    offset_in_block: int
    block: int
    layer_index: int


class Group:
    """Layers that share a block table and a rule for what a hit needs.

    Args:
        layers: One entry a layer: a tensor, or a `(K, V)` pair whose widths may differ. Indexer and
            draft layers are entries like any other. The tensors are never copied, and must stay in place.
        axes: The name of each dimension, for all layers or one string a layer: `block`, `token`, `dim`,
            and optionally `head` and `kv`. A last axis `opaque:NAME` stands for all remaining dimensions
            of a page that can only be copied whole.
        window: For sliding-window attention, the tokens that a hit needs before its end.
        state: For recurrent layers: block `i` holds the state after `(i + 1) * block_size` tokens, and a
            hit needs only the state at its end.
        block_size: The tokens that a block stands for, where the `token` axis doesn't say.
        layer_ids: The model's numbers for these layers, ascending, where groups interleave.
    """

    def __init__(
        self,
        layers: "Buffers",
        axes: str | Sequence[str],
        *,
        window: int | None = None,
        state: bool = False,
        block_size: int | None = None,
        layer_ids: Sequence[int] | None = None,
    ) -> None:
        if not isinstance(layers, Iterable):
            raise LayoutError(f"layers must hold one tensor a layer, not be a {type(layers).__name__}")
        # Holding the tensors is what keeps the captured addresses valid.
        self._tensors = [_tensors_of(layer) for layer in layers]
        num_layers = len(self._tensors)
        self._axes = [axes] * num_layers if isinstance(axes, str) else list(axes)
        if not 0 < num_layers <= MAX_LAYERS:
            raise LayoutError(f"a group holds 1 to {MAX_LAYERS} layers, not {num_layers}")
        if len(self._axes) != num_layers:
            raise LayoutError(f"axes has {len(self._axes)} entries for {num_layers} layers")
        _check_token_count("window", window)
        _check_token_count("block_size", block_size)
        if window and state:
            raise LayoutError("a group has a window or recurrent state, not both")

        self._layer_ids = _checked_layer_ids(layer_ids, num_layers)
        self._layers: tuple[LayerLayout, ...] = tuple(map(capture_layer, self._tensors, self._axes))
        self._blocks = self._layers[0].num_blocks
        self.window = window
        self.state = state
        self._check_layers_agree()
        self._check_no_overlap()
        self.block_size = self._find_block_size(block_size)

    def _check_layers_agree(self) -> None:
        for index, layer in enumerate(self._layers):
            if layer.num_blocks != self._blocks:
                raise self._layer_error(index, f"has {layer.num_blocks} blocks where layer 0 has {self._blocks}")
            if self.state and not layer.opaque:
                raise self._layer_error(index, "holds recurrent state, so its axes must end in opaque:NAME")

    def _check_no_overlap(self) -> None:
        """Catch the usual slip: two views of the same memory, starting at the same block or a few blocks apart."""
        starts = []
        for index, layer in enumerate(self._layers):
            for plane in layer.planes:
                if plane.block_stride:
                    block, offset_in_block = divmod(plane.address, plane.block_stride)
                else:
                    block = 0
                    offset_in_block = plane.address
                starts.append(_PlaneStart(plane.block_stride, offset_in_block, block, index))
        for earlier, later in pairwise(sorted(starts)):
            in_step = earlier.block_stride == later.block_stride and earlier.offset_in_block == later.offset_in_block
            if in_step and later.block - earlier.block < self._blocks:
                raise self._layer_error(later.layer_index, f"overlaps layer {earlier.layer_index}")

    def _find_block_size(self, given: int | None) -> int:
        rows_by_layer = {index: layer.page_rows for index, layer in enumerate(self._layers) if not layer.opaque}
        if given is None and not rows_by_layer:
            raise self._layer_error(0, "doesn't say how many tokens a block stands for; pass block_size")
        block_size = given or max(rows_by_layer.values())
        for index, rows in rows_by_layer.items():
            # Fewer rows than tokens is a compressed layer, which only the caller can vouch for.
            is_compressed = given is not None and block_size % rows == 0
            if rows != block_size and not is_compressed:
                raise self._layer_error(index, f"has {rows} tokens a block where the group has {block_size}")
        return block_size

    def _layer_error(self, index: int, problem: str) -> LayoutError:
        return LayoutError(f"layer {index} {problem}: {describe(self._tensors[index][0])}")


class PagedKV:
    """An engine's KV cache, on one device.

    The simple form is one tensor a layer, with the names of its axes::

        PagedKV(layers, axes="kv block token head dim")

    The full form names its groups::

        PagedKV({"full": Group(...), "window": Group(..., window=512)})

    `shard` names the part of the model that these tensors hold, such as a tensor- or pipeline-parallel
    rank. Ranks that hold different data and share a store must differ in it.
    """

    def __init__(self, layers: "Buffers | Mapping[str, Group]", axes: str | None = None, *, shard: str = "") -> None:
        if isinstance(layers, Mapping):
            if axes is not None or not layers or not all(isinstance(group, Group) for group in layers.values()):
                raise LayoutError("the full form takes {name: kvlift.Group(layers, axes)}, and no axes of its own")
            self.groups: dict[str, Group] = dict(layers)
        elif axes is None:
            raise LayoutError("name each dimension of a layer's tensor, as in axes='kv block token head dim'")
        else:
            self.groups = {"kv": Group(layers, axes)}
        self.shard = shard

        devices: set[torch.device] = set()
        for group in self.groups.values():
            for tensors in group._tensors:
                devices.update([tensor.device for tensor in tensors])
        self.device = next(iter(devices))
        if len(devices) > 1 or self.device.type not in ("cpu", "cuda"):
            names = ", ".join(sorted(map(str, devices)))
            raise LayoutError(f"the KV must be on the CPU or on one CUDA device, not on {names}")


def _tensors_of(layer: Any) -> tuple["Tensor", ...]:
    tensors = tuple(layer) if isinstance(layer, tuple | list) else (layer,)
    if not tensors or not all(hasattr(tensor, "data_ptr") for tensor in tensors):
        raise LayoutError(f"a layer is a torch tensor or a (K, V) pair of them, not a {type(layer).__name__}")
    return tensors


def _check_token_count(name: str, value: int | None) -> None:
    if value is not None and not (isinstance(value, int) and value > 0):
        raise LayoutError(f"{name} must be a positive number of tokens, not {value!r}")


def _checked_layer_ids(layer_ids: Sequence[int] | None, num_layers: int) -> tuple[int, ...] | None:
    if layer_ids is None:
        return None
    if not isinstance(layer_ids, Sized) or len(layer_ids) != num_layers or list(layer_ids) != sorted(layer_ids):
        raise LayoutError(f"layer_ids must be {num_layers} ascending numbers, not {layer_ids!r}")
    return tuple(layer_ids)
