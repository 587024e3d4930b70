"""A `Cache`'s hints. Its caller is trusted, so they name their chunks by key and not by session."""

from hashlib import sha256

from kvlift.core.context import RequestContext
from kvlift.core.hints import HintAction
from kvlift.core.match import match_prefix
from kvlift.core.prefix import PrefixKeys
from kvlift.core.tenants import SESSION_BYTES
from kvlift.core.tiers import IN_HOST
from kvlift.worker.worker import OffloadWorker


class PrefixHints:
    def __init__(self, worker: OffloadWorker, prefix: PrefixKeys, num_chunks: int, context: RequestContext) -> None:
        self._worker = worker
        self._prefix = prefix
        self._num_chunks = num_chunks
        self._context = context
        self._keys = prefix.keys(num_chunks)

    def retain(self, seconds: float) -> int:
        """Return how many tokens are kept."""
        positions = self._prefix.needed_positions(self._stored_chunks())
        num_kept = self._send("retain", self._prefix.keys_at(positions), seconds) or 0
        kept_flags = bytearray(len(self._keys))
        for position in positions[:num_kept]:
            kept_flags[position] = IN_HOST
        return match_prefix(self._prefix, kept_flags).num_tokens

    def release(self) -> None:
        self._send("release", self._keys)

    def invalidate(self) -> bool:
        return self._send("invalidate", self._keys) is not None

    def prefetch(self) -> int:
        """Return how many tokens are stored."""
        stored_chunks = self._stored_chunks()
        self._send("prefetch", self._prefix.needed_keys(stored_chunks))
        return stored_chunks * self._prefix.chunk_tokens

    def _stored_chunks(self) -> int:
        return self._worker.lookup(self._prefix, self._num_chunks, self._context, promises=False).num_chunks

    def _send(self, action: HintAction, keys: list[bytes], seconds: float = 0.0) -> int | None:
        if not keys:
            return 0
        # The last key stands for the model, the salt and all the tokens.
        name = sha256(self._keys[-1]).digest()[:SESSION_BYTES]
        return self._worker.hint(action, name, keys, self._context, seconds)
