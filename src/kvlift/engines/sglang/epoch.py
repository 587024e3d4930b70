"""Which weights an engine has now, as a salt for its page hashes. This imports no SGLang."""

import logging
from collections.abc import Callable

from kvlift.core import namespaces

log = logging.getLogger("kvlift")


class KeyEpoch:
    """The part of an engine's keys that changes with its weights, and when its cache is cleared.

    The salt is empty while the weights are those that the model's name stands for.
    The scheduler's thread changes the epoch, and any thread may ask for a salt.
    """

    def __init__(
        self,
        run_id: str = "",
        fingerprint: str = "",
        count_forward_passes: Callable[[], int] = lambda: 0,
        logs_changes: bool = False,
    ) -> None:
        """`fingerprint` is as for `set_weights`. `count_forward_passes` tells how many the engine has run."""
        self._run_id = run_id
        self._fingerprint = fingerprint
        self._count_forward_passes = count_forward_passes
        self._logs_changes = logs_changes
        self._num_resets = 0
        self._num_unnamed_updates = 0
        self._passes_at_flush = count_forward_passes()
        self._passes_at_update: int | None = None
        """None unless an update is under way."""
        self._has_loaded_since_flush = False
        self._engine_has_stale_kv = False

    @property
    def is_updating(self) -> bool:
        return self._passes_at_update is not None

    @property
    def label(self) -> str:
        """The epoch as operators see it. It is empty while the salt is."""
        if self._is_private:
            return namespaces.private_epoch(self._run_id)
        if self._fingerprint:
            return f"weights #{self._fingerprint[:12]}"
        return ""

    def load_salt(self) -> str:
        """The salt for lookups and loads. From this call on, the engine counts as holding KV."""
        if self.is_updating:
            # Nothing is ever saved under this one.
            return f"{self._run_id} updating"
        self._has_loaded_since_flush = True
        return self._salt()

    def save_salt(self) -> str | None:
        """The salt for saves, or None while the engine's KV may come from other weights."""
        if self.is_updating or self._engine_has_stale_kv:
            return None
        return self._salt()

    def begin_update(self) -> None:
        """The weights may change at any time from now until `set_weights`."""
        if not self.is_updating:
            self._passes_at_update = self._count_forward_passes()

    def set_weights(self, fingerprint: str | None) -> None:
        """`fingerprint` is empty for the weights in the model's name, and None for new ones that can't be named."""
        num_passes = self._count_forward_passes()
        has_run_during_update = self.is_updating and num_passes != self._passes_at_update
        outdates_kv = fingerprint != self._fingerprint or has_run_during_update
        engine_has_kv = num_passes != self._passes_at_flush or self._has_loaded_since_flush
        if outdates_kv and engine_has_kv:
            self._engine_has_stale_kv = True
        if fingerprint is None:
            self._num_unnamed_updates += 1
        else:
            self._fingerprint = fingerprint
        self._passes_at_update = None
        if outdates_kv and self._logs_changes:
            self._log_new_weights()

    def keep_weights(self) -> None:
        """End an update that has changed nothing."""
        self.set_weights(self._fingerprint)

    def note_flush(self) -> None:
        """The engine has emptied its own caches, and has no request running."""
        self._passes_at_flush = self._count_forward_passes()
        self._has_loaded_since_flush = False
        self._engine_has_stale_kv = False

    def reset(self) -> None:
        """Move to keys that no other engine or later run has."""
        self._num_resets += 1
        if self._logs_changes:
            log.info("kvlift: the cache was cleared, and keys are now %s.", self._describe_keys())

    @property
    def _is_private(self) -> bool:
        """Whether the keys are this run's alone."""
        return self._num_resets > 0 or self._num_unnamed_updates > 0

    def _salt(self) -> str:
        if self._is_private:
            return f"{self._run_id} {self._num_resets} {self._num_unnamed_updates} {self._fingerprint}"
        return self._fingerprint

    def _log_new_weights(self) -> None:
        advice = ""
        if self._engine_has_stale_kv:
            advice = " It saves nothing until /flush_cache succeeds."
        log.info("kvlift: the weights have changed, and keys are now %s.%s", self._describe_keys(), advice)

    def _describe_keys(self) -> str:
        if self._is_private:
            return self.label
        weights = self.label or "the weights loaded at start"
        return f"those of {weights}"
