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
    def of(cls, status: Status, message: object) -> "Finding":
        """From one of kvlift's own errors, whose last clause is their fix."""
        if parts := re.fullmatch(r"(.*)[:;] (.*)", str(message), re.DOTALL):
            return cls(status, *parts.groups())
        return cls(status, str(message), "put that right, and run this again")
