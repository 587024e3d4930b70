"""Transformers' `generate` with prefix reuse, or with sparse decode from host memory."""

from kvlift.engines.transformers.prefix_cache import PrefixCache
from kvlift.engines.transformers.sparse import SparseModel

__all__ = ["PrefixCache", "SparseModel"]
