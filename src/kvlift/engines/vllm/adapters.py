"""Naming LoRA adapters by their files. vLLM's own keys have only the name and the path.

The workers read an adapter's files when its id first comes up, and again whenever they have dropped it. So the files
are listed before that, and the listing is checked with each request and again, by the workers, before each save.
"""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from kvlift.engines.naming.checkpoint import Digest, hub_snapshot
from kvlift.engines.naming.listing import Listing, list_files

_CONFIG_NAME = "adapter_config.json"

log = logging.getLogger("kvlift")


def list_adapter(lora_path: str) -> Listing | None:
    folder = hub_snapshot(lora_path, _CONFIG_NAME) or Path(os.path.expanduser(lora_path))
    listing = list_files(folder, [_CONFIG_NAME])
    # vLLM reads no other file of the folder.
    return listing and replace(listing, others=())


@dataclass(eq=False)
class LoadedAdapter:
    """The weights that the workers hold under one id."""

    lora_path: str
    files: Digest
    private_suffix: str
    """Empty unless the workers may have read other files before these were listed."""
    is_lost: bool = False
    """Set once there is no telling which weights they hold."""
    _digest: str | None = None

    @property
    def name(self) -> str | None:
        """None while large files are being hashed, or if they can't be read."""
        if self._digest is None and (self.files.is_small or self.files.done()) and (found := self.files.result()):
            self._digest = found.current
        return self._digest and self._digest + self.private_suffix


@dataclass(frozen=True)
class AdapterUse:
    """One request's adapter."""

    cache_key: tuple[str, str]
    """What vLLM's prefix cache knows it by."""
    loaded: LoadedAdapter | None
    name: str | None
    """For the prefix hash. None if the request runs uncached."""


class Adapters:
    def __init__(self, run: str, started_ns: int, settings: dict[str, object]) -> None:
        """`settings` are the fields of vLLM's `lora_config` that change the KV and are not at their defaults."""
        self._run, self._started_ns, self._settings = run, started_ns, settings
        self._serials = count()
        self._may_have_missed_loads = False
        self._by_id: dict[int, LoadedAdapter] = {}
        self._paths_in_workers: dict[int, str | None] = {}
        self._in_prefix_cache: dict[tuple[str, str], LoadedAdapter | None] = {}
        """Whose KV vLLM may hold under each key since its last reset. None if that is unknown, or mixed."""

    def use(self, lora_request: Any) -> AdapterUse:
        loaded = self.before_load(lora_request)
        name = loaded.name if loaded else None
        settings = self._settings | ({"is_3d": True} if getattr(lora_request, "is_3d_lora_weight", False) else {})
        if name and settings:
            name += f" {json.dumps(settings, sort_keys=True)}"
        use = AdapterUse((lora_request.lora_name, lora_request.lora_path), loaded, name)
        self._note_in_prefix_cache(use)
        return use

    def is_cacheable(self, use: AdapterUse) -> bool:
        """Whether the workers' weights, and vLLM's cached KV, are still those that `use` names."""
        if not use.name or not use.loaded or use.loaded.is_lost:
            return False
        return self._in_prefix_cache.get(use.cache_key) is not None

    def before_load(self, lora_request: Any) -> LoadedAdapter | None:
        """Call this before the workers see a `LoRARequest`. None if it has no files."""
        lora_id, listing = lora_request.lora_int_id, list_adapter(lora_request.lora_path)
        held = self._by_id.get(lora_id)
        if lora_request.load_inplace:
            self._paths_in_workers.pop(lora_id, None)
        if held and not held.is_lost and held.files.listing != listing:
            self.lose_track(lora_id)
            if not lora_request.load_inplace:
                log.warning("kvlift skips the changed adapter %r until it is loaded again", lora_request.lora_name)
        if not listing:
            # The workers may download it.
            self._may_have_missed_loads = True
            return None
        reloads = lora_request.load_inplace and held and (held.is_lost or held.private_suffix)
        if held and not reloads:
            return held
        self.lose_track(lora_id)
        is_certain = not self._may_have_missed_loads or reloads or listing.is_older_than(self._started_ns)
        suffix = "" if is_certain else f" {self._run} {next(self._serials)}"
        self._by_id[lora_id] = LoadedAdapter(lora_request.lora_path, Digest(listing), suffix)
        self._check_path(lora_id)
        return self._by_id[lora_id]

    def note_paths_in_workers(self, paths: Mapping[int, str | None]) -> None:
        """Where the workers really loaded each id from, which a call into them may have changed."""
        self._paths_in_workers = dict(paths)
        for lora_id in self._by_id:
            self._check_path(lora_id)

    def lose_track(self, lora_id: int) -> None:
        """The workers may hold any weights under this id, and vLLM may cache their KV."""
        if held := self._by_id.get(lora_id):
            held.is_lost = True
            self._in_prefix_cache |= {key: None for key, cached in self._in_prefix_cache.items() if cached is held}

    def check_files(self) -> None:
        for lora_id, held in self._by_id.items():
            if not held.is_lost and list_adapter(held.lora_path) != held.files.listing:
                self.lose_track(lora_id)

    def note_removal(self, lora_id: int) -> None:
        self._paths_in_workers.pop(lora_id, None)
        if held := self._by_id.pop(lora_id, None):
            held.is_lost = True

    def note_call(self) -> None:
        """The workers are about to run a method that may load adapters."""
        self._may_have_missed_loads = True

    def note_prefix_cache_reset(self, waiting: Iterable[AdapterUse]) -> None:
        self._in_prefix_cache.clear()
        for use in waiting:
            self._note_in_prefix_cache(use)

    def _check_path(self, lora_id: int) -> None:
        expected = self._by_id[lora_id].lora_path
        if self._paths_in_workers.get(lora_id, expected) != expected:
            self.lose_track(lora_id)

    def _note_in_prefix_cache(self, use: AdapterUse) -> None:
        if not use.loaded:
            return
        loaded = None if use.loaded.is_lost else use.loaded
        cached = self._in_prefix_cache.setdefault(use.cache_key, loaded)
        if cached and not (loaded and _same_weights(cached, loaded)):
            self._in_prefix_cache[use.cache_key] = None
            log.warning("kvlift skips the adapter %r until the prefix cache is reset", use.cache_key[0])


def _same_weights(one: LoadedAdapter, other: LoadedAdapter) -> bool:
    return one.files.listing == other.files.listing and one.private_suffix == other.private_suffix
