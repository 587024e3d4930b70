"""Timing a cache beside the link that it has to cross. `kvlift bench` and `benchmarks/` are built on this."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from kvlift.cache import Cache
from kvlift.errors import KVLiftError
from kvlift.layout import PagedKV

Values = Callable[[int, torch.Size], torch.Tensor]
"""Given a layer's number, its values in the shape [kv, token, head, dim]."""


class Shape(NamedTuple):
    layers: int
    halves: int
    heads: int
    dim: int


LLAMA_3_8B = Shape(32, 2, 8, 128)


class Rates(NamedTuple):
    """Bytes of KV a second."""

    load: float
    save: float


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


class Link:
    """The ceiling for raw bytes: one contiguous copy, to and from pinned memory if the device is a GPU."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.host = torch.ones(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device = torch.ones(size, dtype=torch.uint8, device=device)

    def rates(self, repeats: int) -> Rates:
        load = median(timed(lambda: self._device.copy_(self.host)) for _ in range(repeats))
        save = median(timed(lambda: self.host.copy_(self._device)) for _ in range(repeats))
        return Rates(len(self.host) / load, len(self.host) / save)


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

    def rates(self, cache: Cache, repeats: int, layers: range | None = None) -> Rates:
        """From each call to its result; medians after a warm-up. Raises unless the KV comes back bit for bit."""
        saves, loads = [], []
        for _ in range(repeats + 1):
            start = time.perf_counter()
            salt = self.save(cache)
            saved = time.perf_counter()
            self.load(cache, salt, layers)
            loads.append(time.perf_counter() - saved)
            saves.append(saved - start)
        self.check(lambda: self.load(cache, salt, layers))
        return Rates(self.size / median(loads[1:]), self.size / median(saves[1:]))

    def check(self, load: Callable[[], object]) -> None:
        self._bytes[:, :, self.target] = 0
        load()
        if not all(torch.equal(layer[:, self.source], layer[:, self.target]) for layer in self._bytes):
            raise KVLiftError("the restored KV differs from what was saved")


def _expect(tokens: int, wanted: int) -> None:
    if tokens != wanted:
        raise KVLiftError(f"only {tokens} of {wanted} tokens were transferred")
