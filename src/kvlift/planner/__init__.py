"""What to load and what to save. Pure Python: no torch, no I/O."""

from kvlift.planner.hits import Rule, longest_hit

__all__ = ["Rule", "longest_hit"]
