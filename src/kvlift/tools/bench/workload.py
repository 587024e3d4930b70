"""A prefix to save and load, with a check that it comes back bit for bit."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from kvlift.cache import Cache
from kvlift.errors import KVLiftError
from kvlift.layout import PagedKV
from kvlift.tools.bench.link import HostLink, LinkComparison

CHUNK_TOKENS = 64

LayerValues = Callable[[int, torch.Size], torch.Tensor]
"""Takes a layer's index and the shape [kv, token, head, dim], and returns that layer's values."""


class KVShape(NamedTuple):
    layers: int
    halves: int
    """2 for keys and values, or 1 for MLA's latent."""
    heads: int
    dim: int


LLAMA_3_8B = KVShape(layers=32, halves=2, heads=8, dim=128)


@dataclass
class KVWorkload:
    """A prefix at random blocks of a pool (`source`), and as many other random blocks to load it into (`target`)."""

    shape: KVShape
    size: int
    """The prefix's bytes. It is rounded down to whole chunks."""
    device: torch.device
    block_size: int = 16
    dtype: torch.dtype = torch.bfloat16
    values: LayerValues | None = None
    """Gaussian by default."""

    def __post_init__(self) -> None:
        num_layers, num_halves, num_heads, head_dim = self.shape
        head_bytes = head_dim * self.dtype.itemsize
        self.token_bytes = num_layers * num_halves * num_heads * head_bytes
        num_tokens = self.size // self.token_bytes // CHUNK_TOKENS * CHUNK_TOKENS
        self.tokens = np.arange(num_tokens)
        self.size = num_tokens * self.token_bytes
        self._salts = map(str, count())

        num_blocks = num_tokens // self.block_size
        shuffled_blocks = np.random.default_rng(0).permutation(2 * num_blocks)
        self.source = shuffled_blocks[:num_blocks]
        self.target = shuffled_blocks[num_blocks:]
        block_shape = (self.block_size, num_heads, head_bytes)
        pool_shape = (num_layers, num_halves, 2 * num_blocks, *block_shape)
        self._pool_bytes = torch.zeros(pool_shape, dtype=torch.uint8, device=self.device)

        values_shape = torch.Size((num_halves, num_tokens, num_heads, head_dim))
        for layer_index, layer in enumerate(self._pool_bytes):
            if self.values:
                values = self.values(layer_index, values_shape)
            else:
                values = torch.randn(values_shape, device=self.device)
            value_bytes = values.to(self.dtype).view(torch.uint8)
            layer[:, self.source] = value_bytes.reshape(num_halves, num_blocks, *block_shape)
        self.kv = PagedKV(self._pool_bytes.view(self.dtype), axes="kv block token head dim")

    def save(self, cache: Cache, tokens: int | None = None) -> str:
        """Save the prefix, or its first `tokens`, under a new salt so that all of it is new. Return the salt."""
        salt = next(self._salts)
        token_ids = self.tokens[:tokens]
        saved = cache.save(token_ids, self.source, salt).result()
        _check_complete(saved.tokens, len(token_ids))
        return salt

    def load(self, cache: Cache, salt: str, layers: range | None = None) -> None:
        loaded = cache.load(self.tokens, self.target, salt, layers=layers).result()
        _check_complete(loaded.tokens, len(self.tokens))

    def compare(self, cache: Cache, link: HostLink, repeats: int, layers: range | None = None) -> LinkComparison:
        """Time saves and loads from each call to its result. Raises unless the KV comes back bit for bit."""
        salts: list[str] = []

        def save() -> None:
            salts.append(self.save(cache))

        def load() -> None:
            self.load(cache, salts[-1], layers)

        comparison = link.beside(load, save, self.size, repeats)
        self.check(load)
        return comparison

    def check(self, load: Callable[[], object]) -> None:
        """Clear the target blocks and call `load`. Raises unless they then equal the source blocks."""
        self._pool_bytes[:, :, self.target] = 0
        load()
        for layer in self._pool_bytes:
            if not torch.equal(layer[:, self.source], layer[:, self.target]):
                raise KVLiftError("the restored KV differs from what was saved")


def _check_complete(num_transferred: int, num_tokens: int) -> None:
    if num_transferred != num_tokens:
        raise KVLiftError(f"only {num_transferred} of {num_tokens} tokens were transferred")
