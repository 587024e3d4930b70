"""The link's own speed, and that of a load and a save beside it."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch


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
