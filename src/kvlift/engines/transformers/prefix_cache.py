"""`generate`, with the prompt's longest known prefix restored instead of computed."""

import logging
import threading
from collections import Counter
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor
from transformers import DynamicCache, LogitsProcessorList

from kvlift.cache import Cache, Loaded, Saved
from kvlift.core.namespaces import EngineIdentity
from kvlift.engines.transformers import batch, slots
from kvlift.engines.transformers.adapters import unwrapped
from kvlift.engines.transformers.calls import Call, parse
from kvlift.engines.transformers.checks import check_causal, check_model, probe
from kvlift.engines.transformers.forward import extend, forget_images
from kvlift.engines.transformers.identity import Identity
from kvlift.engines.transformers.recorder import Recorder, ReplySnapshots
from kvlift.engines.transformers.spans import allocate, paged
from kvlift.errors import UsageError
from kvlift.layout import PagedKV
from kvlift.logs import announce
from kvlift.stats import Stats

log = logging.getLogger("kvlift")


@dataclass(frozen=True, kw_only=True)
class PrefixStats(Stats):
    uncached_calls: int = 0
    """Calls that went straight to the model, because its code or their input has no name."""


class _Scope(NamedTuple):
    """All that a call's keys hold besides its tokens."""

    model: str
    salt: str | None
    variant: str | None

    @property
    def key(self) -> str:
        # The model can change while the Cache lives, so it goes in the Cache's salt and not in its namespace.
        return f"{self.model}:{self.salt!r}" + ("" if self.variant is None else f":{self.variant!r}")


class _ModelCache(Cache):
    """One whose store is told what the model is, whenever that changes."""

    def __init__(self, kv: PagedKV, model: str, origin: EngineIdentity, /, **settings: object) -> None:
        self._identity, self._has_announced = origin, False
        super().__init__(kv, model=model, **settings)

    def follow(self, origin: EngineIdentity) -> None:
        if origin is not self._identity:
            if "epoch" in origin.model and not self._has_announced:
                self._has_announced = True
                announce("the model's weights or adapters have changed: KV hits only under those that made it")
            self._identity = origin
            self._worker.set_identity(origin)


class PrefixCache:
    """Keeps the KV of a model's prompts and replies, and restores it when a prompt begins the same way.

        with PrefixCache(model, host_size="8GB") as cache:
            output = cache.generate(**inputs, max_new_tokens=100)

    The keywords are kvlift's settings. The model is not modified. Calls from several threads take turns.
    A model that can't be served raises LayoutError.
    """

    def __init__(self, model: Any, **settings: Any) -> None:
        check_model(model)
        self._outer, self._model = model, unwrapped(model)
        self._placement = (model.device, model.dtype)
        self._template = probe(self._model)
        check_causal(self._model)
        self._probed_config = self._model.config.to_json_string(use_diff=False)
        self._reported_patch: str | None = None
        self._stateful = any(slot.is_state for slot in self._template)
        self._identity = Identity(self._model)
        self._identity.current()  # The digest is paid for here, not by the first request.
        self._lock = threading.RLock()
        self._saving: Future[Saved] | None = None
        self._last = Loaded(0, {})
        self._uncached_calls = 0
        self._closed = False
        kv, _ = paged(allocate(self._template, end=1, chunk=1), end=1, chunk=1)
        self._cache = _ModelCache(kv, f"transformers/{type(self._model).__name__}", self._identity.origin, **settings)
        self._chunk = self._cache.chunk_tokens

    def generate(
        self, inputs: Tensor | None = None, *, salt: str | None = None, variant: str | None = None, **arguments: Any
    ) -> Any:
        """`model.generate`. Calls share KV only if their `salt` is the same.

        Inputs that token ids don't name, such as images, run uncached. So does a model with hooks or other code of
        your own, unless `variant` names all that this code does. Raises UsageError, before any work, for a way of
        decoding that it can't serve.
        """
        for name, value in (("salt", salt), ("variant", variant)):
            if not isinstance(value, str | None):
                raise UsageError(f"{name} must be a string or None, not {type(value).__name__}")
        if inputs is None:
            inputs = arguments.pop("input_ids", None)
        with self._lock:
            self._check_ready()
            call = parse(unwrapped(self._outer), inputs, arguments)
            self._last = Loaded(0, {})
            scope = call and self._scope(salt, variant)
            if call is None or scope is None:
                self._uncached_calls += 1
                self._cache._hit_counter.count_uncached(inputs.numel() if isinstance(inputs, Tensor) else 0)
                return self._outer.generate(inputs, **arguments)
            self._cache.follow(self._identity.origin)
            forget_images(self._model)
            # Transformers skips the cached tokens only when the mask is as long as the prompt.
            arguments["attention_mask"] = call.mask
            return (self._generate_single if call.is_single else self._generate_batch)(call, scope, arguments)

    @property
    def last(self) -> Loaded:
        """What the latest `generate` restored: `last.tokens`, and `last.by_tier`, as in `{"host": 192}`.

        For a batch, they are summed over its prompts.
        """
        return self._last

    def stats(self) -> PrefixStats:
        """The cache's counters, with the latest call's save included."""
        with self._lock:
            self._await_save()
            return PrefixStats(**asdict(self._cache.stats()), uncached_calls=self._uncached_calls)

    def close(self) -> None:
        """Finish the last save and free the cache. Closing again does nothing."""
        with self._lock:
            self._closed = True
            try:
                self._await_save()
            finally:
                self._cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_ready(self) -> None:
        if self._closed:
            raise UsageError("this PrefixCache is closed")
        check_model(self._outer)
        if (now := (self._model.device, self._model.dtype)) != self._placement:
            before, after = (f"{dtype} on {device}" for device, dtype in (self._placement, now))
            raise UsageError(f"the model went from {before} to {after}; make a new PrefixCache")
        if (config := self._model.config.to_json_string(use_diff=False)) != self._probed_config:
            if slots.shapes(probe(self._model)) != slots.shapes(self._template):
                raise UsageError("the model's config now gives its KV other layers or windows; make a new PrefixCache")
            self._probed_config = config

    def _scope(self, salt: str | None, variant: str | None) -> _Scope | None:
        """None if the model can't be named."""
        if variant is None and (patch := self._identity.patch()):
            if patch != self._reported_patch:
                self._reported_patch = patch
                log.warning("kvlift: calls run uncached while the model has %s; variant=NAME caches them", patch)
            return None
        return _Scope(self._identity.current(), salt, variant)

    def _generate_single(self, call: Call, scope: _Scope, arguments: dict[str, Any]) -> Any:
        recorder = self._resume(call.prompts[0], scope)
        if self._stateful:
            snapshots = ReplySnapshots(recorder, self._chunk, call.ids.shape[1])
            arguments["logits_processor"] = LogitsProcessorList([*(arguments.get("logits_processor") or ()), snapshots])
        output = self._model.generate(call.ids, **arguments | {slots.CACHE_ARGUMENT: recorder})
        if isinstance(output, Tensor):
            self._save(recorder, output[0].cpu(), scope)
        else:
            self._save(recorder, output.sequences[0].cpu(), scope)
            self._await_save()  # This output holds the KV, and the caller may overwrite it.
        return output

    def _generate_batch(self, call: Call, scope: _Scope, arguments: dict[str, Any]) -> Any:
        """Replies are not saved: only KV that was computed without padding is shared with other calls."""
        if call.ids.shape[1] > self._chunk:  # Shorter prompts have nothing to share, and prefill sooner together.
            arguments[slots.CACHE_ARGUMENT] = self._prefill_batch(call, scope)
        return self._model.generate(call.ids, **arguments)

    def _prefill_batch(self, call: Call, scope: _Scope) -> DynamicCache:
        """A cache that lacks only each row's last token. A row hits what the rows before it saved."""
        cache, length = DynamicCache(config=self._model.config), call.ids.shape[1] - 1
        contents = batch.padding(self._template, len(call.prompts) * call.copies, length)
        for row, prompt in enumerate(call.prompts):
            recorder = self._resume(prompt, scope)
            extend(self._model, recorder, prompt[:-1])
            self._save(recorder, prompt, scope)
            batch.fill(contents, slice(row * call.copies, (row + 1) * call.copies), slots.read(recorder))
        slots.write(cache, contents, length)
        return cache

    def _resume(self, prompt: Tensor, scope: _Scope) -> Recorder:
        """Restore the longest known prefix. A model with state then goes on to its last snapshot."""
        self._await_save()
        recorder = Recorder(self._model, self._chunk)
        known = prompt[:-1]  # The last token is always computed: its logits give the first new token.
        if hit := self._cache.lookup(known, scope.key):
            spans = allocate(self._template, hit, self._chunk)
            kv, blocks = paged(spans, hit, self._chunk)
            loaded = self._cache.load(known[:hit], blocks, scope.key, kv=kv).result()
            if loaded.tokens:  # Fewer than `hit` if chunks were lost since the lookup.
                recorder.restore(spans, loaded.tokens)
                by_tier = Counter(self._last.by_tier) + Counter(loaded.by_tier)
                self._last = Loaded(by_tier.total(), dict(by_tier))
        if self._stateful:
            for stop in recorder.stops(len(known)):
                extend(self._model, recorder, known[:stop])
                recorder.snapshot(stop)
        return recorder

    def _save(self, recorder: Recorder, tokens: Tensor, scope: _Scope) -> None:
        end = int(recorder.get_seq_length()) // self._chunk * self._chunk
        # A callback or another thread may have changed the model meanwhile, and then the KV is of neither.
        if (spans := recorder.finish(end)) and self._scope(scope.salt, scope.variant) == scope:
            kv, blocks = paged(spans, end, self._chunk)
            self._saving = self._cache.save(tokens[:end], blocks, scope.key, kv=kv)

    def _await_save(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()
