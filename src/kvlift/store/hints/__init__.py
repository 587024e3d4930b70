"""What clients ask the store to do with a prefix: retain, release, invalidate or prefetch it."""

from kvlift.store.hints.manager import HintManager

__all__ = ["HintManager"]
