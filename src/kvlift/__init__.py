"""kvlift keeps an LLM's KV cache in host RAM, on disk and across a cluster, to restore instead of recomputing it."""

from importlib import import_module
from typing import TYPE_CHECKING

from kvlift.errors import ConfigError, KVLiftError, LayoutError, UsageError

if TYPE_CHECKING:
    from kvlift.cache import Cache
    from kvlift.core.keys import Hashes
    from kvlift.layout import Group, PagedKV

__all__ = ["Cache", "ConfigError", "Group", "Hashes", "KVLiftError", "LayoutError", "PagedKV", "UsageError"]

# Imported on first use: the store process and `kvlift --help` pass through here and must not load torch.
_LAZY = {"Cache": "cache", "Group": "layout", "Hashes": "core.keys", "PagedKV": "layout"}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'kvlift' has no attribute {name!r}")
    return getattr(import_module(f"kvlift.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
