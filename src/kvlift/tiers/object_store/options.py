"""The `object_*` settings, in the form in which they reach the store."""

from pathlib import Path
from typing import Self

import msgspec

from kvlift.config import Settings
from kvlift.tiers.object_store.bucket import Bucket
from kvlift.tiers.object_store.folder import FolderBucket
from kvlift.tiers.object_store.s3 import S3Bucket


class ObjectOptions(msgspec.Struct, frozen=True):
    url: str
    quota: int | None = None
    always_loads: bool = False
    max_age: float | None = None

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        """None if the settings name no object tier."""
        if not settings.object_url:
            return None
        return cls(settings.object_url, settings.object_size, settings.object_loads == "always", settings.max_age)

    def open_bucket(self) -> Bucket:
        """This sends nothing yet."""
        scheme, _, location = self.url.partition("://")
        if scheme == "s3":
            return S3Bucket(location)
        return FolderBucket(Path(location))
