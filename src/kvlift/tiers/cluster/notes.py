"""What a host keeps of a pool's clears and adoptions, for the day when the pool and all its hosts have restarted."""

import logging
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

log = logging.getLogger("kvlift")


class Notes(msgspec.Struct):
    clears: dict[str, int] = {}
    takers: dict[bytes, bytes] = {}


class Notebook:
    """A copy in each of the disk's folders, which a container keeps, and one among the user's state."""

    def __init__(self, pool: str, folders: Sequence[Path]) -> None:
        state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "kvlift")
        self._paths = [folder / f"kvlift.pool-{pool}" for folder in (*folders, state)]
        self._written, self._warned = Notes(), False

    def read(self) -> Notes:
        notes = Notes()
        for path in self._paths:
            with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
                found = msgspec.msgpack.decode(path.read_bytes(), type=Notes)
                notes.clears |= {scope: n for scope, n in found.clears.items() if n > notes.clears.get(scope, 0)}
                notes.takers = found.takers | notes.takers
        return notes

    def write(self, notes: Notes) -> None:
        """If they have changed. This waits for the disk."""
        if notes == self._written:
            return
        # Another of this user's stores may have noted more.
        known = self.read()
        known.clears |= {scope: n for scope, n in notes.clears.items() if n > known.clears.get(scope, 0)}
        known.takers |= notes.takers
        errors = [error for path in self._paths if (error := _replace(path, msgspec.msgpack.encode(known)))]
        if len(errors) < len(self._paths):
            self._written = notes
        elif not self._warned:
            self._warned = True
            log.warning("kvlift can't keep the pool's clears over a restart: %s; set XDG_STATE_HOME", errors[-1])


def _replace(path: Path, content: bytes) -> OSError | None:
    try:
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
    except OSError as error:
        return error
    return None
