"""An S3 bucket, through obstore."""

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from kvlift.errors import ConfigError
from kvlift.tiers.executor import DEADLINE_SECONDS
from kvlift.tiers.object_store import aws
from kvlift.tiers.object_store.bucket import ROOT, BucketRefused, ObjectInfo, front_of
from kvlift.tiers.tier import Views
from kvlift.units import GIB, KIB

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import S3Store

AUTOMATIC_QUOTA = 1024 * GIB
SMALL_CALL_SECONDS = 3.0
MAX_RETRIES = 3
"""For 503 and the like, with pauses from 50 ms up. obstore's default would take 11 seconds to give a dead server up."""
RETRY_SECONDS = 2.0
PIECE_BYTES = 256 * KIB
"""An object is copied to the arena in pieces of about this size, as they arrive."""
NAMES_PER_PAGE = 1000


class S3Bucket:
    """A `Bucket`, whose docstrings say what the methods do."""

    def __init__(self, location: str) -> None:
        """`location` is the bucket's name, and then any prefix."""
        try:
            from obstore import exceptions
        except ImportError:
            raise ConfigError("object_url needs obstore for S3: install kvlift's extra [s3]") from None
        self._exceptions = exceptions
        self._transfers = self._connect(location, DEADLINE_SECONDS)
        self._small_calls = self._connect(location, SMALL_CALL_SECONDS)

    def check_access(self) -> None:
        # Only a listing tells a missing bucket from a missing object. And on some servers a put would create one.
        with self._translated_errors():
            self._small_calls.list("trial").collect()

    def keeps_versions(self) -> bool:
        name = f"trial/{secrets.token_hex(8)}"
        with self._translated_errors():
            version = self._small_calls.put(name, b"")["version"]
            self._small_calls.delete([name])
        if not version:
            return False
        # Some services name a version without keeping any. A bucket whose versioning is suspended calls it "null".
        if version == "null":
            return True
        try:
            with self._translated_errors(), suppress(FileNotFoundError):
                self._small_calls.get(name, options={"version": version, "head": True})
                return True
        except BucketRefused:
            # A policy that denies reading versions doesn't remove them.
            return True
        except OSError as error:
            # These say that the service has no reads by version. Any other failure leaves the question open.
            if not re.search("status (400|405|501)", str(error)):
                raise
        return False

    def automatic_quota(self, used_bytes: int) -> int:
        return AUTOMATIC_QUOTA

    def head(self, name: str) -> ObjectInfo | None:
        with self._translated_errors(), suppress(FileNotFoundError):
            return _info_of(self._small_calls.head(name))
        return None

    def read_into(self, name: str, views: Views) -> ObjectInfo | None:
        with self._translated_errors(), suppress(FileNotFoundError):
            response = self._transfers.get(name)
            info = _info_of(response.meta)
            if info.size <= sum(map(len, views)):
                _fill(front_of(views, info.size), response.stream(PIECE_BYTES))
            return info
        return None

    def write(self, name: str, views: Views) -> None:
        content = views[0] if len(views) == 1 else b"".join(views)
        with self._translated_errors():
            self._transfers.put(name, content, use_multipart=False)

    def create(self, name: str, content: bytes) -> None:
        lost_race = (self._exceptions.AlreadyExistsError, self._exceptions.PreconditionError)
        try:
            with self._translated_errors(), suppress(*lost_race):
                self._small_calls.put(name, content, mode="create")
        except OSError as error:
            if "status 501" not in str(error):
                raise
            # The service has no conditional puts. Hosts that race then agree at their next check.
            self.write(name, [memoryview(content)])

    def list(self, folder: str) -> Iterator[ObjectInfo]:
        with self._translated_errors():
            for page in self._transfers.list(folder, chunk_size=NAMES_PER_PAGE):
                yield from map(_info_of, page)

    def delete(self, names: Sequence[str]) -> None:
        if names:
            with self._translated_errors():
                self._transfers.delete(list(names))

    def _connect(self, location: str, timeout_seconds: float) -> "S3Store":
        from obstore.store import S3Store

        bucket, _, prefix = location.partition("/")
        is_plain_http = aws.check_variables()
        try:
            return S3Store(
                bucket,
                prefix=f"{prefix}/{ROOT}".lstrip("/"),
                client_options={
                    "allow_http": is_plain_http,
                    "timeout": timedelta(seconds=timeout_seconds),
                    "connect_timeout": timedelta(seconds=RETRY_SECONDS),
                },
                retry_config={
                    "max_retries": MAX_RETRIES,
                    "retry_timeout": timedelta(seconds=RETRY_SECONDS),
                    "backoff": {"init_backoff": timedelta(milliseconds=50), "max_backoff": timedelta(seconds=0.5)},
                },
            )
        except self._exceptions.BaseError:
            raise ConfigError("object_url: the S3 client refuses its settings: check the AWS_ variables") from None

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise BucketRefused("the bucket is gone: create it again") from None
        except (self._exceptions.BaseError, OSError, ValueError) as error:
            raise aws.translate_error(error) from None
        except BaseException as error:
            # A panic in obstore's Rust is no `Exception`, so it would end the thread. Its class can't be imported.
            if type(error).__name__ != "PanicException":
                raise
            raise OSError("the S3 client has failed: check the service, and the AWS_ variables") from None


def _info_of(meta: "ObjectMeta") -> ObjectInfo:
    return ObjectInfo(meta["path"], meta["size"], meta["last_modified"].timestamp())


def _fill(views: Views, pieces: Iterator[bytes]) -> None:
    """Copy the pieces to the views, which are cut in other places."""
    piece = memoryview(b"")
    for view in views:
        while view:
            piece = piece or memoryview(next(pieces, b""))
            if not piece:
                raise OSError("the response has ended early")
            size = min(len(view), len(piece))
            view[:size] = piece[:size]
            view = view[size:]
            piece = piece[size:]
    # A connection is used again only if its response was read to the end.
    next(pieces, None)
