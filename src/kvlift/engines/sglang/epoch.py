"""Which weights an engine has now, as a salt for its page hashes. This imports no SGLang."""

import logging
from collections.abc import Callable

from kvlift.core import namespaces

log = logging.getLogger("kvlift")


class Epoch:
    """The scheduler's thread changes it, and any thread may ask for a salt.

    The salt is empty while the weights are those that the model's name stands for.
    """

    def __init__(
        self, run: str = "", fingerprint: str = "", forward_passes: Callable[[], int] = int, logs: bool = False
    ) -> None:
        """`fingerprint` is as for `set_weights`. `forward_passes` tells how many the engine has run."""
        self._run, self._weights, self._forward_passes, self._logs = run, fingerprint, forward_passes, logs
        self._resets = self._unnamed_updates = 0
        self._passes_at_flush = forward_passes()
        self._has_loaded_since_flush = False
        self._passes_at_update: int | None = None
        self._engine_has_stale_kv = False

    @property
    def is_updating(self) -> bool:
        return self._passes_at_update is not None

    @property
    def label(self) -> str:
        """For operators. Empty while the salt is."""
        if self._resets or self._unnamed_updates:
            return namespaces.private(self._run)
        return self._weights and f"weights #{self._weights[:12]}"

    def load_salt(self) -> str:
        if self.is_updating:
            # Nothing is ever saved under this one.
            return f"{self._run} updating"
        self._has_loaded_since_flush = True
        return self._salt()

    def save_salt(self) -> str | None:
        """None while the engine's KV may come from other weights."""
        return None if self.is_updating or self._engine_has_stale_kv else self._salt()

    def begin_update(self) -> None:
        """The weights may change at any time from now until `set_weights`."""
        if not self.is_updating:
            self._passes_at_update = self._forward_passes()

    def set_weights(self, fingerprint: str | None) -> None:
        """`fingerprint` is empty for the weights in the model's name, and None for new ones that can't be named."""
        passes = self._forward_passes()
        has_changed = fingerprint != self._weights
        has_run_during_update = self._passes_at_update not in (None, passes)
        holds_kv = passes != self._passes_at_flush or self._has_loaded_since_flush
        if holds_kv and (has_changed or has_run_during_update):
            self._engine_has_stale_kv = True
        if fingerprint is None:
            self._unnamed_updates += 1
        else:
            self._weights = fingerprint
        self._passes_at_update = None
        if self._logs and (has_changed or has_run_during_update):
            until = " It saves nothing until /flush_cache succeeds." * self._engine_has_stale_kv
            log.info("kvlift: the weights have changed, and keys are now %s.%s", self._keys(), until)

    def keep_weights(self) -> None:
        """End an update that has changed nothing."""
        self.set_weights(self._weights)

    def note_flush(self) -> None:
        """The engine has emptied its own caches, and has no request running."""
        self._passes_at_flush = self._forward_passes()
        self._has_loaded_since_flush = self._engine_has_stale_kv = False

    def reset(self) -> None:
        """Move to keys that no other engine or later run has."""
        self._resets += 1
        if self._logs:
            log.info("kvlift: the cache was cleared, and keys are now %s.", self._keys())

    def _salt(self) -> str:
        if self._resets or self._unnamed_updates:
            return f"{self._run} {self._resets} {self._unnamed_updates} {self._weights}"
        return self._weights

    def _keys(self) -> str:
        if self._resets or self._unnamed_updates:
            return self.label
        return f"those of {self.label or 'the weights loaded at start'}"
