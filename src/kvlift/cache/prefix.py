"""A call's arguments, checked and turned into keys and block tables. Nothing is written before this passes."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import islice
from math import lcm
from typing import Any, NamedTuple

import numpy as np

from kvlift import keys
from kvlift.cache.runs import parts
from kvlift.errors import LayoutError, UsageError
from kvlift.layout import Group, PagedKV
from kvlift.planner import NOT_HELD, Rule, longest_hit
from kvlift.store.protocol import MAX_KEYS
from kvlift.transfer.chunk import VERSION, ChunkFormat, round_up
from kvlift.transfer.codec import Array
from kvlift.transfer.mover import Batch


@dataclass(frozen=True)
class Track:
    """One group's side of a cache: what its chunks look like, and the space that their keys are in."""

    name: str
    format: ChunkFormat
    reach: int | None
    layer_ids: Sequence[int]
    space: bytes
    layout: Mapping[str, object]
    """What the space is made of, besides the model."""


class Prefix:
    """The keys of a prefix's whole chunks: for each chunk, head first, one key a group.

    They are hashed as they are asked for, so that a job's head can be on its way while its tail is hashed.
    """

    def __init__(self, tracks: Sequence[Track], rules: Sequence[Rule], hashes: Iterator[bytes], tokens: int) -> None:
        self.tracks, self.rules, self.tokens = tracks, rules, tokens
        self.chunks = tokens // rules[0].chunk_tokens
        self._hashes = hashes
        self._keys: list[bytes] = []

    def keys(self, chunks: int, start: int = 0) -> list[bytes]:
        """Those of the first `chunks` chunks, from chunk `start` on."""
        spaces = [track.space for track in self.tracks]
        more = islice(self._hashes, max(0, chunks - len(self._keys) // len(spaces)))
        self._keys += [space + digest for digest in more for space in spaces]
        return self._keys[start * len(spaces) : chunks * len(spaces)]

    def parts(self, first_bytes: int, growth: float, limit: int = MAX_KEYS) -> Iterator[range]:
        return parts(self.chunks, first_bytes / sum(track.format.kv_bytes for track in self.tracks), growth, limit)

    def hit(self, stored: bytes | bytearray, held: Sequence[bytes | None] | None = None) -> int:
        """The longest hit in chunks, given a flag for each key."""
        return longest_hit(self.rules, [stored[n :: len(self.tracks)] for n in range(len(self.tracks))], held)

    def needed(self, hit: int, start: int = 0) -> list[range]:
        """For each group, the positions among the keys of what a hit needs from chunk `start` on."""
        step = len(self.tracks)
        return [
            range(max(start, rule.needed(hit).start) * step + n, hit * step, step) for n, rule in enumerate(self.rules)
        ]


class Pages(NamedTuple):
    """Where one group's part of a prefix lies on the device: `table[chunk, block]`."""

    group: Group
    format: ChunkFormat
    table: Array

    @property
    def blocks(self) -> Array:
        """The blocks that each chunk is made of. A state's is the one at the chunk's end."""
        return self.table[:, -1:] if self.group.state else self.table

    @property
    def held(self) -> bytes | None:
        return (self.table != NOT_HELD).tobytes() if _reach(self.group) else None

    def batch(self, chunks: slice | list[int]) -> Batch:
        return Batch(self.group, self.format, self.blocks[chunks])


class Geometry:
    """How one model's KV is cut into chunks and named."""

    def __init__(self, kv: PagedKV, model: str, chunk_tokens: int) -> None:
        if not isinstance(kv, PagedKV):
            raise LayoutError(f"describe the tensors with kvlift.PagedKV(layers, axes); got a {type(kv).__name__}")
        if not isinstance(model, str) or not model:
            raise UsageError("model must name the weights, as in model='org/name@revision'")
        self.kv = kv
        step = lcm(*(group.block_size for group in kv.groups.values()))
        self.chunk_tokens = round_up(chunk_tokens, step)
        self._shapes = self._shapes_of(kv)
        self.tracks: list[Track] = []
        first_layer = 0
        for name, group in kv.groups.items():
            format = ChunkFormat(group, self.chunk_tokens)
            layer_ids = group._layer_ids or range(first_layer, first_layer + len(format.segments))
            first_layer += len(format.segments)
            layers = [[int(n), *astuple(segment)] for n, segment in zip(layer_ids, format.segments, strict=True)]
            layout = {
                "shard": str(kv.shard),
                "chunk_tokens": self.chunk_tokens,
                "group": name,
                "window": group.window,
                "state": group.state,
            }
            space = keys.space([VERSION, model, *layout.values(), layers])
            shown = layout | {"format": VERSION, "layer_ids": [own[0] for own in layers], "layers": [*format.segments]}
            self.tracks.append(Track(name, format, _reach(group), layer_ids, space, shown))

    def prefix(self, tokens: Any, salt: str | None, kv: PagedKV) -> Prefix:
        if not isinstance(salt, str | None):
            raise UsageError(f"salt must be text or None, not a {type(salt).__name__}")
        if isinstance(tokens, keys.Hashes):
            if self.chunk_tokens % tokens.tokens_each:
                raise UsageError(f"tokens_each must divide a chunk's {self.chunk_tokens}, but is {tokens.tokens_each}")
            length = self._checked(len(tokens.values) * tokens.tokens_each)
            hashes = keys.of_hashes(tokens, self.chunk_tokens, salt)
        else:
            ids = _integers(tokens, "tokens")
            length = self._checked(len(ids))
            if not 0 <= int(np.bitwise_or.reduce(ids)) < 1 << 32:
                raise UsageError(f"tokens must be from 0 to 2**32 - 1, but run from {ids.min()} to {ids.max()}")
            hashes = keys.of_tokens(ids.astype("<u4").tobytes(), self.chunk_tokens, salt)
        rules = [Rule(self.chunk_tokens, kv.groups[t.name].block_size, t.reach) for t in self.tracks]
        return Prefix(self.tracks, rules, hashes, length)

    def pages(self, blocks: Any, chunks: int, kv: PagedKV) -> list[Pages]:
        names = [track.name for track in self.tracks]
        if not isinstance(blocks, Mapping) and len(names) == 1:
            blocks = {names[0]: blocks}
        if not isinstance(blocks, Mapping) or blocks.keys() != set(names):
            raise UsageError(f"blocks must map each of the groups {names} to its block ids")
        return [self._pages(track, kv.groups[track.name], blocks[track.name], chunks) for track in self.tracks]

    def accept(self, kv: PagedKV | None) -> PagedKV:
        """The tensors for one job: the cache's own, or others that its chunks fit."""
        if kv is None or kv is self.kv:
            return self.kv
        if not isinstance(kv, PagedKV) or kv.device != self.kv.device or kv.shard != self.kv.shard:
            raise LayoutError(f"kv must be a PagedKV on {self.kv.device}, of shard {self.kv.shard!r}")
        if any(self.chunk_tokens % group.block_size for group in kv.groups.values()):
            raise LayoutError(f"kv's block sizes must divide the {self.chunk_tokens} tokens of a chunk")
        if self._shapes_of(kv) != self._shapes:
            raise LayoutError("kv must have the groups, windows, layers, dtypes, heads and widths of the cache's own")
        return kv

    def check_layers(self, layers: range | None) -> None:
        if layers is None:
            return
        first = min(track.layer_ids[0] for track in self.tracks)
        end = max(track.layer_ids[-1] for track in self.tracks) + 1
        if not (isinstance(layers, range) and layers.step == 1 and first <= layers.start < layers.stop <= end):
            raise UsageError(f"layers must be a part of range({first}, {end}), not {layers!r}")

    def _shapes_of(self, kv: PagedKV) -> dict[str, tuple[object, ...]]:
        # Strides and block sizes are left out: chunks are in one canonical order, whichever layout saved them.
        return {
            name: (group.window, group.state, group._layer_ids, ChunkFormat.segments_of(group, self.chunk_tokens))
            for name, group in kv.groups.items()
        }

    def _checked(self, tokens: int) -> int:
        if tokens > (limit := MAX_KEYS // len(self.tracks) * self.chunk_tokens):
            raise UsageError(f"a prefix may have {limit:,} tokens at this chunk size, and this one has {tokens:,}")
        return tokens

    def _pages(self, track: Track, group: Group, blocks: Any, chunks: int) -> Pages:
        label = "blocks" if len(self.tracks) == 1 else f"blocks[{track.name!r}]"
        ids = _integers(blocks, label)
        each = self.chunk_tokens // group.block_size
        if len(ids) < chunks * each:
            raise UsageError(
                f"too few {label}: {chunks * self.chunk_tokens} tokens need {chunks * each} blocks of "
                f"{group.block_size}, but got {len(ids)}"
            )
        real = np.sort(ids[ids != NOT_HELD] if track.reach else ids)
        if len(real) and not 0 <= real[0] <= real[-1] < group._blocks:
            wrong = real[0] if real[0] < 0 else real[-1]
            raise UsageError(f"block id {wrong} is out of range: {label} must be from 0 to {group._blocks - 1}")
        if np.count_nonzero(repeated := real[1:] == real[:-1]):
            raise UsageError(f"block id {real[repeated.argmax()]} is repeated in {label}")
        # A copy, since the caller may change its array while the job waits.
        return Pages(group, track.format, ids[: chunks * each].astype(np.int32).reshape(chunks, each))


def _reach(group: Group) -> int | None:
    return 1 if group.state else group.window


def _integers(values: Any, name: str) -> Array:
    try:
        if isinstance(values, list | tuple | range):
            return np.frombuffer(array("q", values), np.int64)
        found = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except (TypeError, OverflowError, RuntimeError) as error:
        raise UsageError(f"{name} must be a flat sequence of integers: {error}") from None
    if found.ndim != 1 or (found.size and found.dtype.kind not in "iu"):
        raise UsageError(f"{name} must be a flat sequence of integers, not {found.dtype} of shape {found.shape}")
    return found if found.size else np.zeros(0, np.int64)
