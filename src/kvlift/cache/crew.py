"""All that moves one device's KV, started and ended together: a mover, a link to a store, a loader and a saver."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from kvlift.cache.herald import Herald
from kvlift.cache.link import Link
from kvlift.cache.loading import Loader
from kvlift.cache.saving import Saver
from kvlift.config import Settings
from kvlift.errors import ConfigError
from kvlift.layout import Group
from kvlift.metrics import Recorder
from kvlift.namespaces import Origin
from kvlift.store.launch import Launcher, PrivateStore
from kvlift.store.protocol import PAGE, Name
from kvlift.transfer import mover_for, selfcheck
from kvlift.transfer.chunk import ChunkFormat, round_up
from kvlift.units import format_size

if TYPE_CHECKING:
    import torch

ENGINE_FLUSH_SECONDS = 3.0

log = logging.getLogger("kvlift")


class Crew:
    def __init__(
        self,
        device: "torch.device",
        groups: Sequence[tuple[Group, ChunkFormat]],
        settings: Settings,
        launcher: Launcher,
        name: Name,
        origin: Origin | None = None,
        layouts: Sequence[Mapping[str, object]] = (),
        offers: Mapping[bytes, bytes] | None = None,
        *,
        for_engine: bool = False,
    ) -> None:
        """`origin` and the groups' `layouts` say what the spaces in `name` are made of.

        `offers` maps former spaces to those of `name` that should adopt their chunks.
        """
        self.packs = settings.packing == "on" or (settings.packing == "auto" and device.type == "cuda")
        self.chunk_bytes = sum(room_for(format) for _, format in groups)
        self.metrics = Recorder()
        self.herald = Herald(name, origin, layouts, device, self.metrics, offers or {})
        if settings.store and (
            ignored := [
                key for key in ("disk_path", "max_age", "cluster_master", "trace_path") if getattr(settings, key)
            ]
        ):
            log.warning("kvlift ignores %s beside `store`: give them to that store instead", " and ".join(ignored))
        with ExitStack() as parts:
            self.mover = mover_for(device, settings.pin_memory)
            parts.callback(self.mover.close)
            for group, format in groups:
                selfcheck.run(self.mover, group, format.tokens, self.packs)
                self.mover.prepare(group, format)
            self.link = Link(launcher, self.mover, self.metrics, self.herald, for_engine)
            parts.callback(self.link.close)
            # An engine that is told to stop is soon killed, and its store finishes the writes by itself.
            within = ENGINE_FLUSH_SECONDS if for_engine else float("inf")
            parts.callback(self.link.flush, isinstance(launcher, PrivateStore), within)
            self.loader = Loader(self.link, self.mover, self.metrics)
            parts.callback(self.loader.close)
            self.saver = Saver(self.link, self.mover, self.metrics, self.packs)
            parts.callback(self.saver.close)
            self.close = parts.pop_all().close


def room_for(format: ChunkFormat) -> int:
    """The most that a chunk takes in the store."""
    return round_up(format.raw_size, PAGE)


def holds(capacity: int, chunk_bytes: int, chunk_tokens: int, packs: bool) -> str:
    """For the start-up line. A store that holds nothing is refused."""
    if chunk_bytes > capacity:
        raise ConfigError(
            f"host_size is {format_size(capacity)}, but one chunk of {chunk_tokens} tokens takes "
            f"{format_size(chunk_bytes)}: raise host_size or lower chunk_tokens"
        )
    tokens = capacity // chunk_bytes * chunk_tokens
    return f"{format_size(capacity)} of host memory holds {tokens:,} tokens{' before packing' * packs}"
