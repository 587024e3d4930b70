"""Timing a cache beside the link that it has to cross. `kvlift bench` and `benchmarks/` are built on this."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from kvlift import memory
from kvlift.cache import Cache
from kvlift.errors import KVLiftError, UsageError
from kvlift.layout import PagedKV
from kvlift.units import format_size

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


class Comparison(NamedTuple):
    own: Rates
    link: Rates

    def figures(self) -> dict[str, float]:
        own, link = self
        return {
            "load_gbps": own.load / 1e9,
            "save_gbps": own.save / 1e9,
            "load_to_link": own.load / link.load,
            "save_to_link": own.save / link.save,
        }


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


class Link:
    """The ceiling for raw bytes: one contiguous copy, to and from pinned memory if the device is a GPU."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.host = torch.ones(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device = torch.ones(size, dtype=torch.uint8, device=device)

    def load(self) -> None:
        self._device.copy_(self.host)

    def save(self) -> None:
        self.host.copy_(self._device)

    def beside(self, load: Callable[[], object], save: Callable[[], object], size: int, repeats: int) -> Comparison:
        """Medians after a warm-up. The link's speed drifts, so its copies take turns with the ones compared."""
        rounds = [[timed(way) for way in (self.save, save, self.load, load)] for _ in range(repeats + 1)]
        link_saving, saving, link_loading, loading = map(median, zip(*rounds[1:], strict=True))
        return Comparison(
            Rates(size / loading, size / saving), Rates(len(self.host) / link_loading, len(self.host) / link_saving)
        )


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


def _check_room(size: int, device: torch.device) -> None:
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory.available() // 2
    if 4 * size > room:
        raise UsageError(f"moving {format_size(size)} takes four times that, of {format_size(room)}: lower --size")


def _name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def _rows(raw: Comparison, packed: Comparison) -> dict[str, dict[str, float]]:
    return {"link": Comparison(raw.link, raw.link).figures(), "raw": raw.figures(), "packed": packed.figures()}


def survey(size: int, device: torch.device, repeats: int = 5) -> dict[str, Any]:
    """What `kvlift bench` reports: the link, and a cache with packing off and on. GB/s are 10**9 bytes."""
    _check_room(size, device)
    work = Workload(LLAMA_3_8B, size, device)
    link = Link(work.size, device)
    comparisons = []
    for packing in ("off", "on"):
        with Cache(
            work.kv, "bench", host_size=2 * size, packing=packing, chunk_tokens=64, cluster_master="off"
        ) as cache:
            comparisons.append(work.compare(cache, link, repeats))
    return {"device": _name(device), "bytes": work.size} | _rows(*comparisons)
