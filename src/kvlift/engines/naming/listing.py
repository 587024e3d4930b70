"""The files of a checkpoint or a LoRA adapter, with enough of their metadata to tell later whether any has changed."""

import json
import os
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors", ".npz"}
# Trainers leave these beside the weights, and no engine loads them.
_TRAINING_STATE = ("training_args.bin", "optimizer.*", "scheduler.pt", "scaler.pt", "rng_state*.pth")
# What these decide is in the tokens, or comes after the KV.
_NO_EFFECT_ON_KV = (
    "tokenizer*.json",
    "tekken.json",
    "vocab.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.json",
    "generation_config.json",
    "trainer_state.json",
    "*_results.json",
)


class File(NamedTuple):
    path: Path
    name: str
    """The path within the checkpoint's folder."""
    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


@dataclass(frozen=True)
class Listing:
    """Two listings are equal only if no file was written or replaced between them, and no symlink switched."""

    source: Path
    config_names: tuple[str, ...]
    with_code: bool
    weights: tuple[File, ...]
    configs: tuple[File, ...]
    others: tuple[File, ...]
    """The other files that may change the KV: processor configs, indexes, weights in subfolders, and code."""
    symlinks_ctime_ns: int
    """When the newest symlink on the way to any file was made."""
    folder_moved_ns: int = field(compare=False)
    """When the folder was last renamed, as far as its times still show. Otherwise 0."""

    @property
    def model_weights(self) -> tuple[File, ...]:
        """`weights`, less a trainer's state."""
        return tuple(file for file in self.weights if not _matches(file.name, _TRAINING_STATE))

    @property
    def has_two_sets_of_weights(self) -> bool:
        """If so, the engine's load format decides which are loaded."""
        formats = {(file.path.suffix, file.name.startswith("consolidated")) for file in self.model_weights}
        return len(formats) > 1

    def is_current(self) -> bool:
        """Whether the path still leads to these very files, unchanged."""
        return list_files(self.source, self.config_names, self.with_code) == self

    def is_older_than(self, time_ns: int) -> bool:
        """Whether the path has led to these very files, unchanged, since that time."""
        ctimes = [file.ctime_ns for file in (*self.weights, *self.configs, *self.others)]
        return max(*ctimes, self.symlinks_ctime_ns, self.folder_moved_ns) < time_ns


def list_files(source: Path, config_names: Sequence[str], with_code: bool = False) -> Listing | None:
    """List a folder or a single file of weights. None if it has no weights, or can't be read."""
    try:
        if source.is_file():
            folder, weights, configs, others = source.parent, [source], [], []
        else:
            folder = source
            entries = sorted(folder.iterdir())
            weights = [path for path in entries if path.suffix in WEIGHT_SUFFIXES]
            configs = [folder / name for name in config_names if (folder / name).is_file()]
            others = _other_files(folder, entries, with_code, listed={*weights, *configs})
        if not weights:
            return None
        return Listing(
            source,
            tuple(config_names),
            with_code,
            weights=_stat_all(weights, folder),
            configs=_stat_all(configs, folder),
            others=_stat_all(others, folder),
            symlinks_ctime_ns=_newest_symlink([*weights, *configs, *others]),
            folder_moved_ns=_moved_at(source),
        )
    except (OSError, ValueError):
        return None


def _other_files(folder: Path, entries: list[Path], with_code: bool, listed: set[Path]) -> list[Path]:
    suffixes = (".json", ".py") if with_code else (".json",)
    others = {path for path in entries if path.suffix in suffixes and not _matches(path.name, _NO_EFFECT_ON_KV)}
    for index in [path for path in others if path.name.endswith(".index.json")]:
        shards = {folder / name for name in _shard_names(index)}
        formats = {shard.suffix for shard in shards}
        of_that_format = {own for own in entries if own.suffix in formats and not _matches(own.name, _TRAINING_STATE)}
        if shards and shards == of_that_format:
            # It only lists the folder's weights, and so adds nothing to them.
            others.remove(index)
        else:
            others |= shards
    return sorted(path for path in others - listed if path.is_file())


def _shard_names(index: Path) -> set[str]:
    try:
        return {name for name in json.loads(index.read_bytes())["weight_map"].values() if isinstance(name, str)}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _stat_all(paths: Iterable[Path], folder: Path) -> tuple[File, ...]:
    return tuple(file_of(path, os.path.relpath(path, folder), path.stat()) for path in paths)


def file_of(path: Path, name: str, status: os.stat_result) -> File:
    return File(path, name, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _newest_symlink(paths: Iterable[Path]) -> int:
    """The latest ctime of the symlinks that lead to these paths, or 0. A symlink is switched by making a new one."""
    newest = 0
    unvisited = [path.absolute() for path in paths]
    visited = set()
    while unvisited:
        path = unvisited.pop()
        if path in visited:
            continue
        visited.add(path)
        unvisited.append(path.parent)
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            newest = max(newest, status.st_ctime_ns)
            unvisited.append(path.parent / path.readlink())
    return newest


def _moved_at(source: Path) -> int:
    """Renaming a folder sets only its ctime. Adding a file to it, which is harmless, sets its mtime too."""
    status = source.stat()
    return status.st_ctime_ns if status.st_ctime_ns != status.st_mtime_ns else 0
