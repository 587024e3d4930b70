"""The errors that a caller can cause. Misses and dropped saves are results, never errors."""


class KVLiftError(Exception):
    """Base of every error that kvlift raises on purpose."""


class ConfigError(KVLiftError):
    """A setting is unknown, unreadable, or more than this machine can give."""


class LayoutError(KVLiftError):
    """The tensors, or the model that owns them, can't be served as described."""


class UsageError(KVLiftError):
    """A call's arguments are wrong, or the cache is closed. Nothing was written."""
