"""Checks the bucket or folder of `object_url`, with one small object that is removed again. No chunk is touched."""

import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import median

from kvlift.config import Settings
from kvlift.errors import ConfigError
from kvlift.tiers.encryption import ChunkCipher
from kvlift.tiers.object_store import ObjectOptions, aws
from kvlift.tiers.object_store.bucket import ROOT, Bucket, BucketRefused
from kvlift.tiers.object_store.folder import FolderBucket
from kvlift.tiers.object_store.names import CHUNKS, ObjectNames, parse_chunk_name
from kvlift.tiers.object_store.objects import SECRET, SECRET_BYTES, ChunkObjects
from kvlift.tiers.object_store.upkeep import KEEPS_VERSIONS
from kvlift.tiers.private import refuse_another_owner
from kvlift.tiers.tier import TierFull
from kvlift.tools.doctor.disk import file_system_type
from kvlift.tools.doctor.finding import TIER_OF_SHARED_STORE, Finding
from kvlift.units import format_size

NUM_ROUND_TRIPS = 5
SLOW_ROUND_TRIP_SECONDS = 0.1
"""A lookup of a long prompt takes four of them, and has a deadline."""
NUM_SAMPLED_CHUNKS = 1000
_UNSHARED_FILE_SYSTEMS = ("tmpfs", "ramfs", "overlay")
_FOLDER_ADVICE = "mount or make the folder, with room, and run all its hosts as the user who owns it"


def check(settings: Settings, root: Path = Path("/")) -> Iterator[Finding]:
    if settings.store:
        yield TIER_OF_SHARED_STORE
        return
    options = ObjectOptions.of(settings)
    if not options:
        advice = "to share KV among hosts, set object_url to a bucket or a shared folder"
        if not find_spec("obstore"):
            advice += "; a bucket needs the extra [s3]"
        yield Finding("note", "off", advice)
        return
    bucket = options.open_bucket()
    if isinstance(bucket, FolderBucket):
        findings = _check_folder(options, root)
        advice = _FOLDER_ADVICE
    else:
        findings = _check_s3(options, bucket, is_encrypted=bool(settings.encryption_key_file))
        advice = "check the service, the network and AWS_ENDPOINT_URL"
    try:
        yield from findings
        # The check of the key file says what is wrong with it.
        with suppress(ConfigError):
            yield from _check_stored_chunks(bucket, settings.encryption_key_file)
    except TierFull:
        yield Finding("failure", f"{options.url!r} is full", "free some room, or lower object_size")
    except OSError as error:
        problem, _, fix = str(error.strerror or error).partition(": ")
        yield Finding("failure", f"can't use {options.url!r}: {problem}", fix or advice)


def refuse_wrong_settings(settings: Settings) -> None:
    """Raise the ConfigError that a store would, for a wrong key file, bucket or key. A service may be down."""
    if settings.encryption_key_file:
        ChunkCipher.from_file(settings.encryption_key_file)
    options = ObjectOptions.of(settings)
    if not options:
        return
    bucket = options.open_bucket()
    try:
        bucket.check_access()
        keeps_versions = bucket.keeps_versions()
    except BucketRefused as error:
        raise ConfigError(f"object_url: can't use {options.url!r}: {error}") from None
    except OSError:
        return
    if keeps_versions and options.max_age:
        raise ConfigError(f"max_age can't hold in {options.url!r}: {KEEPS_VERSIONS}")


def _check_s3(options: ObjectOptions, bucket: Bucket, is_encrypted: bool) -> Iterator[Finding]:
    bucket.check_access()
    yield from _check_trial_object(options.url, bucket)
    if bucket.keeps_versions():
        advice = "use one that never had versioning"
        if options.max_age:
            yield Finding("failure", "the bucket keeps versions, so max_age can't hold", advice)
        else:
            yield Finding("warning", "the bucket keeps versions, so neither its quota nor a clear holds", advice)
    is_plain_http = aws.check_variables()
    if is_plain_http and not is_encrypted:
        yield Finding("note", "KV crosses the network unencrypted", "use an https endpoint, or set encryption_key_file")


def _check_folder(options: ObjectOptions, root: Path) -> Iterator[Finding]:
    """A store would make the folder and set its mode, but this check must not. So it works in a scratch folder."""
    folder = Path(options.url.removeprefix("file://"))
    own_folder = folder / ROOT
    existing_folder = next(filter(os.path.lexists, (own_folder, folder)), folder.parent)
    if existing_folder == own_folder:
        if own_folder.is_symlink():
            raise BucketRefused(f"{ROOT} in it is a link: name the folder that it leads to")
        refuse_another_owner("object_url", own_folder, own_folder.stat())
    with tempfile.TemporaryDirectory(prefix="kvlift-doctor-", dir=existing_folder) as scratch:
        scratch_bucket = FolderBucket(Path(scratch))
        scratch_bucket.check_access()
        yield from _check_trial_object(options.url, scratch_bucket)

    usage = shutil.disk_usage(existing_folder)
    file_system = file_system_type(existing_folder, root)
    fact = f"it is on {file_system}, with {format_size(usage.free)} free"
    if file_system in _UNSHARED_FILE_SYSTEMS:
        yield Finding("warning", f"{fact}, which no other host sees", "mount a shared file system there")
    else:
        yield Finding("ok", fact)
    if options.quota and options.quota > usage.total:
        yield Finding("warning", f"its file system holds only {format_size(usage.total)}", "lower object_size")


def _check_trial_object(url: str, bucket: Bucket) -> Iterator[Finding]:
    name = f"trial/{secrets.token_hex(8)}"
    content = secrets.token_bytes(64)
    copy = bytearray(len(content))
    round_trips = []
    bucket.write(name, [memoryview(content)])
    try:
        for _ in range(NUM_ROUND_TRIPS):
            started_at = time.perf_counter()
            bucket.head(name)
            round_trips.append(time.perf_counter() - started_at)
        bucket.read_into(name, [memoryview(copy)])
    finally:
        bucket.delete([name])
    if copy != content:
        raise BucketRefused("an object didn't read back as it was written: use a service whose reads see its writes")
    seconds = median(round_trips)
    fact = f"{url!r} can be listed, written, read and deleted from, and a round trip takes {1000 * seconds:.1f} ms"
    if seconds > SLOW_ROUND_TRIP_SECONDS:
        yield Finding("warning", f"{fact}, so lookups may come too late", "use storage in this host's region")
    else:
        yield Finding("ok", fact)


def _check_stored_chunks(bucket: Bucket, key_file: Path | None) -> Iterator[Finding]:
    """A chunk's name tells whether it was written under this host's key."""
    names = (parse_chunk_name(info.name) for info in islice(bucket.list(CHUNKS), NUM_SAMPLED_CHUNKS))
    secret_ids = [name.secret_id for name in names if name]
    if not secret_ids:
        return
    num_foreign = len(secret_ids) - secret_ids.count(_own_secret_id(bucket, key_file))
    if num_foreign:
        fact = f"{num_foreign:,} of {len(secret_ids):,} sampled chunks would miss: they have another key, or none"
        yield Finding("warning", fact, "give all hosts the same encryption_key_file")
    else:
        yield Finding("ok", f"all {len(secret_ids):,} sampled chunks were written with this host's encryption settings")


def _own_secret_id(bucket: Bucket, key_file: Path | None) -> str:
    if key_file:
        return ChunkObjects(bucket, ChunkCipher.from_file(key_file), max_age=None).names.secret_id
    secret = bytearray(SECRET_BYTES)
    bucket.read_into(SECRET, [memoryview(secret)])
    return ObjectNames(bytes(secret)).secret_id
