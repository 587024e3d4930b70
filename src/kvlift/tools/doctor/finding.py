"""One thing that a check has found."""

import re
from typing import Literal

import msgspec

Status = Literal["ok", "note", "warning", "failure"]


class Finding(msgspec.Struct, frozen=True):
    status: Status
    """A warning costs speed or hits. After a failure, kvlift won't start with these settings, or lacks a tier."""
    fact: str
    advice: str | None = None
    """What to change. Every warning and failure has it."""

    @classmethod
    def from_error(cls, status: Status, error: Exception) -> "Finding":
        """Split one of kvlift's errors into fact and advice. Their last clause says how to fix them."""
        clauses = re.fullmatch(r"(?P<fact>.*)[:;] (?P<advice>.*)", str(error), re.DOTALL)
        if clauses:
            return cls(status, clauses["fact"], clauses["advice"])
        return cls(status, str(error), "put that right, and run this again")


TIER_OF_SHARED_STORE = Finding("note", "it is the store's: run this with that store's settings, and without `store`")
"""What a lower tier's check finds if the settings name a store, whose tiers they don't describe."""
