"""The object tier: an S3 bucket or a shared folder, which many hosts fill and evict with no coordinator."""

from kvlift.tiers.object_store.options import ObjectOptions
from kvlift.tiers.object_store.tier import ObjectTier

__all__ = ["ObjectOptions", "ObjectTier"]
