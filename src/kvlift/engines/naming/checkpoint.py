"""Naming a checkpoint or a LoRA adapter by its files: by the hub's commit, or by a digest of every byte."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import file_digest, sha256
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from kvlift.engines.naming.file_hashes import FileHashes
from kvlift.engines.naming.listing import FileListing, ListedFile, list_files
from kvlift.engines.naming.migration import has_placeholder_mtimes, sampled_name
from kvlift.units import MIB

SMALL_BYTES = 256 * MIB
"""Up to this size, weights and config are hashed with SHA-256, and above it with XXH3. Stored keys depend on it."""


@dataclass(frozen=True)
class CheckpointName:
    current: str
    former: str | None
    """Its name in release 07e2d2f, which is mostly the same. None if another checkpoint may have had that name too."""
    has_two_sets_of_weights: bool
    """Whether the name covers weights in two formats, of which an engine loads one."""


class Checkpoint:
    """Make one before the engine loads the weights, and call `name` afterwards. The files are hashed meanwhile."""

    def __init__(
        self,
        source: str,
        revision: str | None,
        config_names: Sequence[str],
        with_code: bool = False,
        with_configs: bool = True,
    ) -> None:
        """`source` is a path or a name on the hub. The hub's cache is searched for the first of `config_names`.

        Those files join the name only `with_configs`. Otherwise the caller must name the config that it has parsed.
        """
        self._source = source
        self._revision = revision
        self._config_names = config_names
        self._snapshot = hub_snapshot(source, config_names[0], revision)
        self._digest: FilesDigest | None = None
        if not self._snapshot:
            listing = list_files(Path(source), config_names, with_code)
            if listing:
                self._digest = FilesDigest(listing, with_configs)

    def name(self, engine_started_ns: int) -> CheckpointName | None:
        """Wait for the name. None if the files may not be those that the engine has read since it started."""
        if self._snapshot:
            return self._name_by_commit(self._snapshot)
        if self._digest:
            return self._name_by_content(self._digest, engine_started_ns)
        return None

    def _name_by_commit(self, snapshot: Path) -> CheckpointName | None:
        snapshot_now = hub_snapshot(self._source, self._config_names[0], self._revision)
        if snapshot_now != snapshot:
            return None
        name = f"{self._source}@{snapshot.name}"
        downloaded = list_files(snapshot, self._config_names)
        has_two_sets = downloaded is not None and downloaded.has_two_sets_of_weights
        return CheckpointName(name, name, has_two_sets)

    def _name_by_content(self, digest: "FilesDigest", engine_started_ns: int) -> CheckpointName | None:
        name = digest.result()
        listing = digest.listing
        listing_now = list_files(listing.source, listing.config_names, listing.with_code)
        if listing_now != listing or not listing_now.is_older_than(engine_started_ns):
            return None
        return name


class FilesDigest:
    """Starts to hash a listing's files in the background. Times and the folder's path don't count, so copies agree."""

    def __init__(self, listing: FileListing, with_configs: bool = True) -> None:
        self.listing = listing
        configs = listing.configs if with_configs else ()
        self._former_files = (*listing.weights, *configs)
        """The files that release 07e2d2f named a checkpoint by."""
        self.is_small = sum(file.size for file in self._former_files) <= SMALL_BYTES
        if self.is_small:
            # Its former name covers every byte of the weights and configs, and is part of the current one.
            self._hashed_files = listing.others
        else:
            self._hashed_files = (*listing.model_weights, *configs, *listing.others)
        self._hashes = FileHashes(self._hashed_files)

    def done(self) -> bool:
        return self._hashes.done()

    def result(self) -> CheckpointName | None:
        """Wait for the name. None if a file can't be read. The caller must check that the listing is still current."""
        hashes = self._hashes.result()
        if hashes is None:
            return None
        try:
            former = self._former_name()
        except OSError:
            return None
        current = self._current_name(former, hashes)
        if self.listing.has_two_sets_of_weights:
            # The former name does not say which set was loaded.
            return CheckpointName(current, None, has_two_sets_of_weights=True)
        return CheckpointName(current, former, has_two_sets_of_weights=False)

    def _current_name(self, former: str | None, hashes: Sequence[str]) -> str:
        if former and not self._hashed_files:
            return former
        parts = []
        if self.is_small:
            parts.append(former)
        for file, file_hash in zip(self._hashed_files, hashes, strict=True):
            parts.append(f"{file.name!a} {file.size} {file_hash}")
        return sha256(ascii(parts).encode()).hexdigest()

    def _former_name(self) -> str | None:
        if self.is_small:
            return _sha256_name(self._former_files)
        if has_placeholder_mtimes(self.listing):
            return None
        return sampled_name(self._former_files)


def hub_snapshot(source: str, file_name: str, revision: str | None = None) -> Path | None:
    """The hub cache's folder for a model, which is named after its commit. None for a local path."""
    if os.path.exists(source):
        return None
    try:
        cached_file = try_to_load_from_cache(source, file_name, revision=revision)
    except (ValueError, OSError):
        return None
    if not isinstance(cached_file, str):
        return None
    return Path(cached_file).parent


def _sha256_name(files: Sequence[ListedFile]) -> str:
    total = sha256()
    for file in files:
        with file.path.open("rb", buffering=0) as opened:
            content_digest = file_digest(opened, sha256).digest()
        total.update(b"%a %d %b" % (file.name, file.size, sha256(content_digest).digest()))
    return total.hexdigest()
