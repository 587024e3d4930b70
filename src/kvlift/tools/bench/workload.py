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
from kvlift.tools.bench.link import Comparison, Link

Values = Callable[[int, torch.Size], torch.Tensor]
"""Given a layer's number, its values in the shape [kv, token, head, dim]."""


class Shape(NamedTuple):
    layers: int
    halves: int
    heads: int
    dim: int


LLAMA_3_8B = Shape(32, 2, 8, 128)


@dataclass
class Workload:
    """A prefix at random blocks of a pool, and as many other random blocks to restore it into."""

    shape: Shape
    size: int
    device: torch.device
    block_size: int = 16
    dtype: torch.dtype = torch.bfloat16
    values: Values | None = None
    """Gaussian by default."""

    def __post_init__(self) -> None:
        layers, halves, heads, dim = self.shape
        self.token_bytes = layers * halves * heads * dim * self.dtype.itemsize
        self.tokens = np.arange(self.size // self.token_bytes // 64 * 64)
        self.size = len(self.tokens) * self.token_bytes
        blocks = len(self.tokens) // self.block_size
        self.source, self.target = np.random.default_rng(0).permutation(2 * blocks).reshape(2, blocks)
        self._salts = map(str, count())

        flat = torch.Size((halves, len(self.tokens), heads, dim))
        self._bytes = torch.zeros(
            (layers, halves, 2 * blocks, self.block_size, heads, dim * self.dtype.itemsize),
            dtype=torch.uint8,
            device=self.device,
        )
        for number, layer in enumerate(self._bytes):
            values = self.values(number, flat) if self.values else torch.randn(flat, device=self.device)
            layer[:, self.source] = values.to(self.dtype).view(torch.uint8).reshape(halves, blocks, *layer.shape[2:])
        self.kv = PagedKV(self._bytes.view(self.dtype), axes="kv block token head dim")

    def save(self, cache: Cache, tokens: int | None = None) -> str:
        """Save the prefix, or its first `tokens`, as one that was never seen. Returns the salt that makes it so."""
        salt = next(self._salts)
        _expect(cache.save(self.tokens[:tokens], self.source, salt).result().tokens, len(self.tokens[:tokens]))
        return salt

    def load(self, cache: Cache, salt: str, layers: range | None = None) -> None:
        _expect(cache.load(self.tokens, self.target, salt, layers=layers).result().tokens, len(self.tokens))

    def compare(self, cache: Cache, link: Link, repeats: int, layers: range | None = None) -> Comparison:
        """Timed from each call to its result. Raises unless the KV comes back bit for bit."""
        salts: list[str] = []

        def load() -> None:
            self.load(cache, salts[-1], layers)

        comparison = link.beside(load, lambda: salts.append(self.save(cache)), self.size, repeats)
        self.check(load)
        return comparison

    def check(self, load: Callable[[], object]) -> None:
        self._bytes[:, :, self.target] = 0
        load()
        if not all(torch.equal(layer[:, self.source], layer[:, self.target]) for layer in self._bytes):
            raise KVLiftError("the restored KV differs from what was saved")


def _expect(tokens: int, wanted: int) -> None:
    if tokens != wanted:
        raise KVLiftError(f"only {tokens} of {wanted} tokens were transferred")
