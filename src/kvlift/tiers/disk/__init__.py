"""The disk tier: one file of chunks a folder, and one of fixed-size records that say where they lie."""

from kvlift.tiers.disk.tier import DiskTier

__all__ = ["DiskTier"]
