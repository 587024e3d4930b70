"""The public description of an engine's KV: layers, gathered in groups."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from kvlift.errors import LayoutError
from kvlift.layout.layer import Layer, capture, describe

if TYPE_CHECKING:
    from torch import Tensor

    Buffers = Iterable[Tensor | Sequence[Tensor]]

MAX_LAYERS = 1024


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
        count = len(self._tensors)
        each = [axes] * count if isinstance(axes, str) else list(axes)
        if not 0 < count <= MAX_LAYERS:
            raise LayoutError(f"a group holds 1 to {MAX_LAYERS} layers, not {count}")
        if len(each) != count:
            raise LayoutError(f"axes has {len(each)} entries for {count} layers")
        for name, value in (("window", window), ("block_size", block_size)):
            if value is not None and not (isinstance(value, int) and value > 0):
                raise LayoutError(f"{name} must be a positive number of tokens, not {value!r}")
        if window and state:
            raise LayoutError("a group has a window or recurrent state, not both")
        if layer_ids is not None and not (
            isinstance(layer_ids, Sized) and len(layer_ids) == count and list(layer_ids) == sorted(layer_ids)
        ):
            raise LayoutError(f"layer_ids must be {count} ascending numbers, not {layer_ids!r}")

        self._axes = each
        self._layers: tuple[Layer, ...] = tuple(map(capture, self._tensors, each))
        self._layer_ids = None if layer_ids is None else tuple(layer_ids)
        self._blocks = self._layers[0].blocks
        self.window = window
        self.state = state
        self._check_layers_agree()
        self.block_size = self._find_block_size(block_size)

    def _check_layers_agree(self) -> None:
        starts = []
        for number, layer in enumerate(self._layers):
            if layer.blocks != self._blocks:
                raise self._refusal(number, f"has {layer.blocks} blocks where layer 0 has {self._blocks}")
            if self.state and not layer.opaque:
                raise self._refusal(number, "holds recurrent state, so its axes must end in opaque:NAME")
            for plane in layer.planes:
                block, within = divmod(plane.address, plane.block_stride) if plane.block_stride else (0, plane.address)
                starts.append(((plane.block_stride, within), block, number))
        # The usual slip: two views of the same memory, or of it some blocks apart.
        for (grid, block, number), (next_grid, next_block, other) in pairwise(sorted(starts)):
            if grid == next_grid and next_block - block < self._blocks:
                raise self._refusal(other, f"overlaps layer {number}")

    def _find_block_size(self, given: int | None) -> int:
        tokens = {number: layer.rows for number, layer in enumerate(self._layers) if not layer.opaque}
        if given is None and not tokens:
            raise self._refusal(0, "doesn't say how many tokens a block stands for; pass block_size")
        size = given or max(tokens.values())
        for number, rows in tokens.items():
            # Fewer rows than tokens is a compressed layer, which only the caller can vouch for.
            if size % rows if given else size != rows:
                raise self._refusal(number, f"has {rows} tokens a block where the group has {size}")
        return size

    def _refusal(self, number: int, problem: str) -> LayoutError:
        return LayoutError(f"layer {number} {problem}: {describe(self._tensors[number][0])}")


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
            if axes is not None or not layers or not all(isinstance(g, Group) for g in layers.values()):
                raise LayoutError("the full form takes {name: kvlift.Group(layers, axes)}, and no axes of its own")
            self.groups: dict[str, Group] = dict(layers)
        elif axes is None:
            raise LayoutError("name each dimension of a layer's tensor, as in axes='kv block token head dim'")
        else:
            self.groups = {"kv": Group(layers, axes)}
        self.shard = shard

        devices = {t.device for group in self.groups.values() for layer in group._tensors for t in layer}
        self.device = next(iter(devices))
        if len(devices) > 1 or self.device.type not in ("cpu", "cuda"):
            names = ", ".join(sorted(map(str, devices)))
            raise LayoutError(f"the KV must be on the CPU or on one CUDA device, not on {names}")


def _tensors_of(layer: Any) -> tuple["Tensor", ...]:
    tensors = tuple(layer) if isinstance(layer, tuple | list) else (layer,)
    if not tensors or not all(hasattr(tensor, "data_ptr") for tensor in tensors):
        raise LayoutError(f"a layer is a torch tensor or a (K, V) pair of them, not a {type(layer).__name__}")
    return tensors
