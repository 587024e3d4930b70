"""What the caller of a load gets: a future, and its result."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from kvlift.errors import UsageError
from kvlift.transfer.mover import DeviceError, LoadTransfer
from kvlift.worker.jobs import Job
from kvlift.worker.signals import deferred_signals

_ALL_LAYERS = -1


@dataclass(frozen=True)
class Loaded:
    tokens: int = 0
    by_tier: dict[str, int] = field(default_factory=dict)
    """The tokens that each tier served. Tiers that served none are left out."""


class Loading(Job[Loaded]):
    """A load under way, of `tokens` tokens. Its result is final: a failing device or disk makes that fewer."""

    def __init__(
        self, finish: Callable[[bool], Loaded], tokens: int, transfers: Sequence[LoadTransfer], layers: range | None
    ) -> None:
        """`transfers` are given only if they are the whole load."""
        super().__init__(finish, Loaded())
        self.tokens = tokens
        self._transfers = transfers
        self._layers = layers

    def wait_layer(self, layer: int) -> None:
        """Make the current CUDA stream wait until this layer has arrived. For CPU KV, block until then."""
        if self._layers and layer not in self._layers:
            raise UsageError(f"layer {layer!r} is not among those loaded, {self._layers}")
        with deferred_signals:
            wait_for_layer(self, layer)


def wait_for_layer(loading: Loading, layer: int) -> None:
    """`Loading.wait_layer` without its checks, for an engine's forward pass."""
    # Lower tiers deliver whole chunks, so no layer is complete before the end.
    if not loading._transfers:
        loading.result()
    # A failure is for the result to report.
    with suppress(DeviceError):
        make_stream_wait(loading, layer)


def is_all_locked(loading: Loading) -> bool:
    """Whether the mover has all of the load's chunks, so that only a failing device can keep them from arriving."""
    return bool(loading._transfers)


def make_stream_wait(loading: Loading, layer: int = _ALL_LAYERS) -> None:
    """Order the current CUDA stream behind one layer or all of a load that `is_all_locked`. May raise `DeviceError`."""
    for transfer in loading._transfers:
        transfer.wait_layer(layer)


def fraction_done(loading: Loading) -> float:
    """How much is known to have arrived of a load that `is_all_locked`. One of whole chunks shows no progress."""
    # The earlier transfer is a small head.
    return loading._transfers[-1].fraction_done()
