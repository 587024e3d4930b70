"""The errors that a caller can cause. Misses and dropped saves are results, never errors."""

from kvlift.urls import without_secrets


class KVLiftError(Exception):
    """Base of every error that kvlift raises on purpose. Its message shows no password or token of a URL."""

    def __init__(self, *parts: object) -> None:
        masked_parts = [without_secrets(part) if isinstance(part, str) else part for part in parts]
        super().__init__(*masked_parts)


class ConfigError(KVLiftError):
    """A setting is unknown, unreadable, or more than this machine can give."""


class LayoutError(KVLiftError):
    """The tensors, or the model that owns them, can't be served as described."""


class UsageError(KVLiftError):
    """A call's arguments are wrong, or the cache is closed. Nothing was written."""
