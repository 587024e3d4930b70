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


class ListedFile(NamedTuple):
    path: Path
    name: str
    """The path within the checkpoint's folder."""
    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def from_stat(cls, path: Path, name: str, status: os.stat_result) -> "ListedFile":
        return cls(path, name, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class FileListing:
    """Two listings are equal only if no file was written or replaced between them, and no symlink switched."""

    source: Path
    config_names: tuple[str, ...]
    with_code: bool
    weights: tuple[ListedFile, ...]
    configs: tuple[ListedFile, ...]
    others: tuple[ListedFile, ...]
    """The other files that may change the KV: processor configs, indexes, weights in subfolders, and code."""
    symlinks_ctime_ns: int
    """When the newest symlink on the way to any file was made."""
    folder_moved_ns: int = field(compare=False)
    """When the folder was last renamed, as far as its times still show. Otherwise 0."""

    @property
    def model_weights(self) -> tuple[ListedFile, ...]:
        """The files in `weights` that are not a trainer's state."""
        return tuple(file for file in self.weights if not _matches(file.name, _TRAINING_STATE))

    @property
    def has_two_sets_of_weights(self) -> bool:
        """Whether the weights are there in two formats. The engine's load format then decides which are loaded."""
        formats = {(file.path.suffix, file.name.startswith("consolidated")) for file in self.model_weights}
        return len(formats) > 1

    def is_older_than(self, time_ns: int) -> bool:
        """Whether the path has led to these very files, unchanged, since that time."""
        ctimes = [file.ctime_ns for file in (*self.weights, *self.configs, *self.others)]
        return max(*ctimes, self.symlinks_ctime_ns, self.folder_moved_ns) < time_ns


def list_files(source: Path, config_names: Sequence[str], with_code: bool = False) -> FileListing | None:
    """List a folder or a single file of weights. None if it has no weights, or can't be read."""
    try:
        return _list_files(source, config_names, with_code)
    except (OSError, ValueError):
        return None


def _list_files(source: Path, config_names: Sequence[str], with_code: bool) -> FileListing | None:
    if source.is_file():
        folder = source.parent
        weights = [source]
        configs = []
        others = []
    else:
        folder = source
        entries = sorted(folder.iterdir())
        weights = [path for path in entries if path.suffix in WEIGHT_SUFFIXES]
        configs = [folder / name for name in config_names if (folder / name).is_file()]
        others = _other_files(folder, entries, with_code, listed={*weights, *configs})
    if not weights:
        return None
    return FileListing(
        source,
        tuple(config_names),
        with_code,
        weights=_stat_all(weights, folder),
        configs=_stat_all(configs, folder),
        others=_stat_all(others, folder),
        symlinks_ctime_ns=_newest_symlink_ns([*weights, *configs, *others]),
        folder_moved_ns=_last_rename_ns(source),
    )


def _other_files(folder: Path, entries: list[Path], with_code: bool, listed: set[Path]) -> list[Path]:
    """The files that may change the KV, besides those that are `listed` already."""
    suffixes = {".json"}
    if with_code:
        suffixes.add(".py")
    others = {path for path in entries if path.suffix in suffixes and not _matches(path.name, _NO_EFFECT_ON_KV)}
    indexes = [path for path in others if path.name.endswith(".index.json")]
    for index in indexes:
        indexed_files = {folder / name for name in _names_in_index(index)}
        if indexed_files and indexed_files == _weights_in_same_format(entries, indexed_files):
            # The index only lists the folder's weights, and so adds nothing to them.
            others.remove(index)
        else:
            others |= indexed_files
    return sorted(path for path in others - listed if path.is_file())


def _names_in_index(index: Path) -> set[str]:
    """The weight files that an index such as `model.safetensors.index.json` refers to."""
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        return {name for name in weight_map.values() if isinstance(name, str)}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()


def _weights_in_same_format(entries: list[Path], weights: set[Path]) -> set[Path]:
    suffixes = {path.suffix for path in weights}
    return {path for path in entries if path.suffix in suffixes and not _matches(path.name, _TRAINING_STATE)}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _stat_all(paths: Iterable[Path], folder: Path) -> tuple[ListedFile, ...]:
    return tuple(ListedFile.from_stat(path, os.path.relpath(path, folder), path.stat()) for path in paths)


def _newest_symlink_ns(paths: Iterable[Path]) -> int:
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


def _last_rename_ns(source: Path) -> int:
    """When a folder was last renamed, or 0 if its times don't show that."""
    status = source.stat()
    # Renaming a folder sets only its ctime. Adding a file to it, which is harmless, sets its mtime too.
    if status.st_ctime_ns == status.st_mtime_ns:
        return 0
    return status.st_ctime_ns
