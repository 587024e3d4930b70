"""Measures the link between host and device, and compares a load and a save with it."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch


class TransferRates(NamedTuple):
    """In bytes of KV a second."""

    load: float
    save: float


class LinkComparison(NamedTuple):
    measured: TransferRates
    link: TransferRates
    """Of plain copies that were made in turn with the measured ones."""

    def figures(self) -> dict[str, float]:
        """One row of a report. A GB is 10**9 bytes here."""
        return {
            "load_gbps": self.measured.load / 1e9,
            "save_gbps": self.measured.save / 1e9,
            "load_to_link": self.measured.load / self.link.load,
            "save_to_link": self.measured.save / self.link.save,
        }


def timed(action: Callable[[], object]) -> float:
    """Call `action`, and return the seconds that it took."""
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


class HostLink:
    """The ceiling for raw bytes: one contiguous copy, to and from pinned memory if the device is a GPU."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.host = torch.ones(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._on_device = torch.ones(size, dtype=torch.uint8, device=device)

    def load(self) -> None:
        self._on_device.copy_(self.host)

    def save(self) -> None:
        self.host.copy_(self._on_device)

    def beside(self, load: Callable[[], object], save: Callable[[], object], size: int, repeats: int) -> LinkComparison:
        """Time a load and a save of `size` bytes, and return the medians after one round of warm-up.

        The link's speed drifts, so its plain copies take turns with the measured ones.
        """
        actions = (self.save, save, self.load, load)
        rounds = []
        for _ in range(1 + repeats):
            rounds.append([timed(action) for action in actions])
        seconds_by_action = zip(*rounds[1:], strict=True)
        plain_save_seconds, save_seconds, plain_load_seconds, load_seconds = map(median, seconds_by_action)
        plain_size = len(self.host)
        return LinkComparison(
            measured=TransferRates(load=size / load_seconds, save=size / save_seconds),
            link=TransferRates(load=plain_size / plain_load_seconds, save=plain_size / plain_save_seconds),
        )
