"""Following an engine's weights from its scheduler, so that KV is keyed by the weights that computed it.

A call into the workers, or a reset, only casts doubt on the weights. They are fingerprinted once, before the next step.
"""

import logging
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from kvlift.engines.vllm.loaded_model import Fingerprint
from kvlift.engines.vllm.patches import FINGERPRINT_METHOD

_HOOKED = "with hooks"
# They pass KV from a prefill host to a decode host.
_CONNECTORS_THAT_KEEP_NO_KV = ("MooncakeConnector", "MoRIIO", "Nixl")

log = logging.getLogger("kvlift")


class WeightUpdates:
    def __init__(
        self,
        run: str,
        ranks: Sequence[Fingerprint],
        named_by_files: bool,
        caches_prefixes: bool,
        other_connectors: Sequence[str] = (),
    ) -> None:
        """`ranks` are the fingerprints at the start. `run` names this run of the engine."""
        self._run, self._named_by_files, self._caches_prefixes = run, named_by_files, caches_prefixes
        self._first_digest = _digest(ranks)
        self._doubts = 0
        self._executor: Any = None
        """Set while the weights are in doubt."""
        self.ranks = ranks
        self.epoch = self._epoch()
        """What the prefix hashes are seeded with. It is empty while the weights are the checkpoint's."""
        if self.has_hooks:
            self._log_change()
        # What the engine's own caches may hold.
        self._has_kv = self._has_encoder_outputs = False
        self._has_stale_kv = self._has_stale_encoder_outputs = self._has_stale_media_kv = False
        self._beside_a_cache = not all(name.startswith(_CONNECTORS_THAT_KEEP_NO_KV) for name in other_connectors)
        self._other_cache_is_stale = False

    def doubt(self, executor: Any) -> None:
        """The weights may change from now until the next step."""
        self._executor = executor
        self._doubts += 1

    def check(self) -> bool:
        """Fingerprint the weights if they are in doubt, and say whether that was done."""
        # Sleeping weights may not be in memory.
        if self._executor is None or self._executor.is_sleeping:
            return False
        executor, self._executor = self._executor, None
        self.ranks = executor.collective_rpc(FINGERPRINT_METHOD)
        previous, self.epoch = self.epoch, self._epoch()
        if self.epoch != previous:
            self._has_stale_kv = self._has_kv and self._caches_prefixes
            self._has_stale_encoder_outputs = self._has_encoder_outputs
            self._other_cache_is_stale = self._beside_a_cache
            self._log_change()
        return True

    @property
    def has_hooks(self) -> bool:
        """If so, nothing is loaded or saved, since what a hook does can't be named."""
        return self.epoch == _HOOKED

    def may_save(self, has_media: bool) -> bool:
        """KV that is computed on top of other weights' KV, or of their encoder outputs, belongs to neither model."""
        if has_media and (self._has_stale_encoder_outputs or self._has_stale_media_kv):
            return False
        return not (self._has_stale_kv or self._other_cache_is_stale or self.has_hooks)

    def note_kv(self, has_media: bool) -> None:
        """The engine is about to load or compute KV."""
        self._has_kv = True
        self._has_encoder_outputs |= has_media
        self._has_stale_media_kv |= has_media and self._has_stale_encoder_outputs

    def note_prefix_cache_reset(self) -> None:
        self._has_kv = self._has_stale_kv = self._has_stale_media_kv = False

    def note_connector_reset(self) -> None:
        self._other_cache_is_stale = False

    def note_encoder_cache_reset(self) -> None:
        self._has_encoder_outputs = self._has_stale_encoder_outputs = False

    def _epoch(self) -> str:
        # One rank's KV depends on the weights of all.
        digest = _digest(self.ranks)
        if any(rank.has_hooks for rank in self.ranks):
            return _HOOKED
        if self._doubts and not all(rank.is_whole for rank in self.ranks):
            # Data-parallel ranks get the same calls, so counting keeps them on the same keys.
            return f"{self._run} after {self._doubts} calls"
        return "" if digest == self._first_digest and self._named_by_files else digest

    def _log_change(self) -> None:
        if self.has_hooks:
            log.warning("kvlift caches nothing while the model has forward hooks or replaced code")
            return
        if not self.epoch:
            log.info("kvlift: the weights are the checkpoint's again, so its KV hits again")
        elif self.epoch.startswith(self._run):
            log.info("kvlift: some weights can't be checked and may have changed, so earlier KV misses")
        else:
            log.info("kvlift: the weights have changed, so only KV of the new weights hits")
        if self._other_cache_is_stale:
            log.warning("kvlift saves nothing until reset_connector=True has dropped the other connector's old KV")
        if self._has_stale_kv:
            log.warning("kvlift saves nothing until reset_prefix_cache() has dropped the old weights' KV")
        if self._has_stale_encoder_outputs:
            log.warning("kvlift saves no prompt with media until reset_encoder_cache() has dropped the old outputs")


def _digest(ranks: Sequence[Fingerprint]) -> str:
    return sha256(" ".join(rank.digest for rank in ranks).encode()).hexdigest()
