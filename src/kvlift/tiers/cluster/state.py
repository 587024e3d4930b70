"""What a host keeps of a pool's clears and adoptions, for the day when the pool and all its hosts have restarted."""

import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from kvlift.tiers.cluster.generations import since_last_full_clear

log = logging.getLogger("kvlift")


class PoolState(msgspec.Struct):
    """It is stored as a msgpack map with the keys `clears`, `takers` and `tenant_clears`."""

    clears: dict[str, int] = {}
    """As in `ClearGenerations.clears`."""
    adopters: dict[bytes, bytes] = msgspec.field(default_factory=dict, name="takers")
    """By former space."""
    tenant_clears: dict[str, int] = {}
    """As in `ClearGenerations.tenant_clears`."""


class PoolStateFiles:
    """A copy in each of the disk's folders, which a container keeps, and one in the user's state folder."""

    def __init__(self, pool_id: str, folders: Sequence[Path]) -> None:
        state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self._paths = [folder / f"kvlift.pool-{pool_id}" for folder in (*folders, Path(state_home, "kvlift"))]
        self._written = PoolState()
        self._has_warned = False

    def read(self) -> PoolState:
        """Merge all copies that can be read."""
        state = PoolState()
        for path in self._paths:
            with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
                copy = msgspec.msgpack.decode(path.read_bytes(), type=PoolState)
                _merge_clears(state, copy)
                state.adopters = copy.adopters | state.adopters
        return state

    def write(self, state: PoolState) -> None:
        """Write all copies, if the state has changed. This waits for the disk."""
        if state == self._written:
            return
        # Another of this user's stores may have written more.
        merged = self.read()
        _merge_clears(merged, state)
        merged.adopters |= state.adopters
        content = msgspec.msgpack.encode(merged)
        errors = []
        for path in self._paths:
            try:
                _replace_file(path, content)
            except OSError as error:
                errors.append(str(error))
        if len(errors) < len(self._paths):
            self._written = state
        elif not self._has_warned:
            self._has_warned = True
            log.warning("kvlift can't keep the pool's clears over a restart: %s; set XDG_STATE_HOME", errors[-1])


def _merge_clears(state: PoolState, other: PoolState) -> None:
    _raise_counts(state.clears, other.clears)
    _raise_counts(state.tenant_clears, other.tenant_clears)
    state.tenant_clears = since_last_full_clear(state.tenant_clears, state.clears)


def _raise_counts(counts: dict[str, int], other_counts: Mapping[str, int]) -> None:
    for scope, count in other_counts.items():
        if count > counts.get(scope, 0):
            counts[scope] = count


def _replace_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
