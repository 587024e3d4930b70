"""What to load and what to save. Pure Python: no torch, no I/O, and no engine's types."""

from kvlift.planner.hits import Rule, longest_hit
from kvlift.planner.jobs import NOT_HELD, Load, Orders, Save, Stretch
from kvlift.planner.lanes import Lane
from kvlift.planner.planner import Planner
from kvlift.planner.request import State

__all__ = ["NOT_HELD", "Lane", "Load", "Orders", "Planner", "Rule", "Save", "State", "Stretch", "longest_hit"]
