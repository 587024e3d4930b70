"""What the object tier needs of S3 or of a shared folder."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from kvlift.tiers.tier import Views

ROOT = "kvlift-1"
"""All of kvlift's objects are under this name, which has the version of their layout."""


class BucketRefused(OSError):
    """The service works, but not with these settings. The message has the fix."""


class ObjectInfo(NamedTuple):
    name: str
    size: int
    modified_at: float
    """In seconds since 1970, by the service's clock."""


class Bucket(Protocol):
    """Names are relative to `ROOT`. Any thread may call, and each call waits.

    A failure is an `OSError` whose text has neither the endpoint nor the credentials.
    """

    def check_access(self) -> None:
        """Raise `BucketRefused` unless the bucket is there and can be listed."""

    def keeps_versions(self) -> bool:
        """Whether a deleted object can still be read. This also tries out writing and deleting."""

    def automatic_quota(self, used_bytes: int) -> int:
        """The quota if none is set, given what kvlift's objects take now."""

    def head(self, name: str) -> ObjectInfo | None:
        """None if there is no such object."""

    def read_into(self, name: str, views: Views) -> ObjectInfo | None:
        """Copy an object to the front of `views`, unless it is too large for them. None if there is no such object."""

    def write(self, name: str, views: Views) -> None:
        """Readers see all of the new object, or all of the one before it."""

    def create(self, name: str, content: bytes) -> None:
        """Write a small object, unless there is one. Of hosts that race, one wins."""

    def list(self, folder: str) -> Iterator[ObjectInfo]:
        """All objects under `folder`, at any depth and in any order."""

    def delete(self, names: Sequence[str]) -> None:
        """Those that don't exist are passed over."""


def front_of(views: Views, size: int) -> Views:
    """The first `size` bytes of these views."""
    front = []
    for view in views:
        if size > 0:
            front.append(view[:size])
        size -= len(view)
    return front
