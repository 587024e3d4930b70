"""The lifecycle of a request in an engine that schedules for all its ranks, as vLLM does. No torch."""

from kvlift.scheduler.request import StateBlock
from kvlift.scheduler.scheduler import OffloadScheduler

__all__ = ["OffloadScheduler", "StateBlock"]
