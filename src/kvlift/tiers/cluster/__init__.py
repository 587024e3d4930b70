"""The cluster tier: a Mooncake pool, reached only through child processes."""

from kvlift.tiers.cluster.options import ClusterOptions
from kvlift.tiers.cluster.tier import ClusterTier

__all__ = ["ClusterOptions", "ClusterTier"]
