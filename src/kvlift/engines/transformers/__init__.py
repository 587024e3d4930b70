"""Prefix reuse for Transformers' `generate`. `PrefixCache` is the only public name."""

from kvlift.engines.transformers.prefix_cache import PrefixCache

__all__ = ["PrefixCache"]
