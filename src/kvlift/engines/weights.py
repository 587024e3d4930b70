"""Naming a checkpoint or an adapter by its files, in milliseconds whatever its size."""

import json
import logging
import os
from contextlib import suppress
from hashlib import file_digest, sha256
from pathlib import Path
from typing import BinaryIO, NamedTuple

from huggingface_hub import try_to_load_from_cache

from kvlift.units import MIB

WHOLE_BYTES = 256 * MIB
"""Up to this size, every byte counts and nothing else does."""
SAMPLE_BYTES, EVEN_SAMPLES = 256, 256
MAX_HEADER = 100 * MIB
_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors", ".npz"}

log = logging.getLogger("kvlift")


class File(NamedTuple):
    path: Path
    size: int
    modified: int
    changed: int


def identify(source: str, revision: str | None, started: float, config: str, *also: str) -> str | None:
    """What an engine that `started` then has loaded from a path or a hub's name. None if there is no telling.

    The hub cache is searched for the file `config`. At a path, the files named `also` count with the weights.
    """
    if folder := snapshot(source, config, revision):
        return f"{source}@{folder.name}"
    files = listing(Path(source), *also)
    with suppress(OSError):
        if files and older_than(files, started):
            return fingerprint(files)
    return None


def unidentified(source: str, run: str) -> str:
    """The name for weights that can't be identified: that of the engine's `run`."""
    log.info("kvlift can't tell these weights from others, so their KV is this engine's alone: %r", source)
    return run


def snapshot(source: str, file: str, revision: str | None = None) -> Path | None:
    """The hub cache's folder for a model, which is named after its commit."""
    with suppress(ValueError, OSError):
        if not Path(source).exists():
            found = try_to_load_from_cache(source, file, revision=revision)
            return Path(found).parent if isinstance(found, str) else None
    return None


def older_than(files: list[File], started: float) -> bool:
    """If not, they may not be what an engine loaded that `started` then, in nanoseconds since 1970."""
    return all(file.changed < started for file in files)


def listing(path: Path, *also: str) -> list[File]:
    """The weights at `path`, a file or a folder, and any files beside them named `also`. Empty without weights."""
    try:
        paths = [path] if path.is_file() else sorted(own for own in path.iterdir() if own.suffix in _WEIGHTS)
        paths += [path / name for name in also if paths and (path / name).is_file()]
        return [File(own, (stat := own.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for own in paths]
    except (OSError, ValueError):
        return []


def fingerprint(files: list[File]) -> str:
    """Large files are told apart by their size and time, and by a sample of each tensor in case those are kept."""
    whole = sum(file.size for file in files) <= WHOLE_BYTES
    total = sha256()
    for path, size, modified, _ in files:
        with path.open("rb", buffering=0) as file:
            content = (
                file_digest(file, sha256).digest() if whole else b"%d %b" % (modified // 10**9, _samples(file, size))
            )
        total.update(b"%a %d %b" % (path.name, size, sha256(content).digest()))
    return total.hexdigest()


def _samples(file: BinaryIO, size: int) -> bytes:
    offsets = [size * n // EVEN_SAMPLES for n in range(EVEN_SAMPLES)]
    length = int.from_bytes(file.read(8), "little")
    try:
        tensors = json.loads(file.read(length) if length <= MAX_HEADER else "")
        spans = [entry["data_offsets"] for name, entry in tensors.items() if name != "__metadata__"]
        offsets += [8 + length + int(max(start, (start + end - SAMPLE_BYTES) // 2)) for start, end in spans]
    except (ValueError, LookupError, TypeError, AttributeError):
        pass  # It is not a safetensors file.
    return b"".join(os.pread(file.fileno(), SAMPLE_BYTES, offset) for offset in sorted(offsets) if 0 <= offset < size)
