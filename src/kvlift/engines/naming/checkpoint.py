"""Naming a checkpoint or a LoRA adapter by its files: by the hub's commit, or by a digest of every byte."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import file_digest, sha256
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from kvlift.engines.naming.file_hashes import FileHashes
from kvlift.engines.naming.listing import File, Listing, list_files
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
        self._source, self._revision, self._config_names = source, revision, config_names
        self._snapshot = hub_snapshot(source, config_names[0], revision)
        listing = None if self._snapshot else list_files(Path(source), config_names, with_code)
        self._digest = Digest(listing, with_configs) if listing else None

    def name(self, engine_started_ns: int) -> CheckpointName | None:
        """None if the files may not be those that the engine has read since it started."""
        if self._snapshot:
            if hub_snapshot(self._source, self._config_names[0], self._revision) != self._snapshot:
                return None
            name = f"{self._source}@{self._snapshot.name}"
            downloaded = list_files(self._snapshot, self._config_names)
            return CheckpointName(name, name, bool(downloaded and downloaded.has_two_sets_of_weights))
        if not self._digest:
            return None
        name_by_files = self._digest.result()
        before = self._digest.listing
        after = list_files(before.source, before.config_names, before.with_code)
        return name_by_files if after == before and after.is_older_than(engine_started_ns) else None


class Digest:
    """Starts to hash a listing's files in the background. Times and the folder's path don't count, so copies agree."""

    def __init__(self, listing: Listing, with_configs: bool = True) -> None:
        self.listing = listing
        configs = listing.configs if with_configs else ()
        self._former_files = (*listing.weights, *configs)
        self.is_small = sum(file.size for file in self._former_files) <= SMALL_BYTES
        self._files = listing.others if self.is_small else (*listing.model_weights, *configs, *listing.others)
        self._hashes = FileHashes(self._files)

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
        parts = [former] if self.is_small else []
        parts += [f"{file.name!a} {file.size} {own}" for file, own in zip(self._files, hashes, strict=True)]
        current = former if former and not self._files else sha256(ascii(parts).encode()).hexdigest()
        two_sets = self.listing.has_two_sets_of_weights
        return CheckpointName(current, None if two_sets else former, two_sets)

    def _former_name(self) -> str | None:
        if self.is_small:
            return _sha256_name(self._former_files)
        return None if has_placeholder_mtimes(self.listing) else sampled_name(self._former_files)


def hub_snapshot(source: str, file_name: str, revision: str | None = None) -> Path | None:
    """The hub cache's folder for a model, which is named after its commit."""
    with suppress(ValueError, OSError):
        if not os.path.exists(source):
            found = try_to_load_from_cache(source, file_name, revision=revision)
            return Path(found).parent if isinstance(found, str) else None
    return None


def _sha256_name(files: Sequence[File]) -> str:
    total = sha256()
    for file in files:
        with file.path.open("rb", buffering=0) as opened:
            content = file_digest(opened, sha256).digest()
        total.update(b"%a %d %b" % (file.name, file.size, sha256(content).digest()))
    return total.hexdigest()
