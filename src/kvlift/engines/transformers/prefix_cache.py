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
from kvlift.core.context import NO_REQUEST, RequestContext
from kvlift.core.namespaces import EngineIdentity
from kvlift.core.tenants import tenant_of
from kvlift.engines.transformers import patches
from kvlift.engines.transformers.batch import fill_rows, make_padded_batch
from kvlift.engines.transformers.calls import GenerateCall, parse_call
from kvlift.engines.transformers.checks import check_causal, check_model, probe_cache
from kvlift.engines.transformers.forward import extend_cache
from kvlift.engines.transformers.identity import LiveModelIdentity
from kvlift.engines.transformers.peft_adapters import unwrap
from kvlift.engines.transformers.prompt_timer import PromptTimer
from kvlift.engines.transformers.recording_cache import RecordingCache, ReplySnapshotter
from kvlift.engines.transformers.slots import CACHE_ARGUMENT, read_cache, shapes_and_dtypes, write_cache
from kvlift.engines.transformers.spans import allocate_spans, as_paged_kv
from kvlift.errors import UsageError
from kvlift.layout import PagedKV
from kvlift.logs import announce
from kvlift.stats import Stats

log = logging.getLogger("kvlift")


@dataclass(frozen=True, kw_only=True)
class PrefixStats(Stats):
    uncached_calls: int = 0
    """Calls that went straight to the model, because its code or their input has no name."""


class _KeyScope(NamedTuple):
    """All that a call's keys hold besides its tokens."""

    model_name: str
    salt: str | None
    variant: str | None

    @property
    def cache_salt(self) -> str:
        # The model can change while the Cache lives, so it goes in the Cache's salt and not in its namespace.
        cache_salt = f"{self.model_name}:{self.salt!r}"
        if self.variant is not None:
            cache_salt += f":{self.variant!r}"
        return cache_salt


class _LiveModelCache(Cache):
    """A `Cache` that tells its store what the model is, whenever that changes."""

    def __init__(self, kv: PagedKV, model: str, identity: EngineIdentity, /, **settings: object) -> None:
        self._identity = identity
        self.call_context = NO_REQUEST
        """Of the `generate` that is under way. Its tenant is the caller's salt, which is only a part of ours."""
        self._has_announced_new_weights = False
        super().__init__(kv, model=model, **settings)

    def set_identity(self, identity: EngineIdentity) -> None:
        if identity is self._identity:
            return
        if "epoch" in identity.model and not self._has_announced_new_weights:
            self._has_announced_new_weights = True
            announce("the model's weights or adapters have changed: KV hits only under those that made it")
        self._identity = identity
        self._worker.set_identity(identity)

    def count_uncached(self, num_tokens: int) -> None:
        self._hit_counter.count_uncached(num_tokens)

    def _context(self, salt: str | None) -> RequestContext:
        return self.call_context


class PrefixCache:
    """Keeps the KV of a model's prompts and replies, and restores it when a prompt begins the same way.

        with PrefixCache(model, host_size="8GB") as cache:
            output = cache.generate(**inputs, max_new_tokens=100)

    The keywords are kvlift's settings. The model is not modified. Calls from several threads take turns.
    A model that can't be served raises LayoutError.
    """

    def __init__(self, model: Any, **settings: Any) -> None:
        check_model(model)
        self._given_model = model
        """It may be a PeftModel around `_model`."""
        self._model = self._unwrap_model()
        self._device = model.device
        self._dtype = model.dtype
        self._template = probe_cache(self._model)
        """The model's cache after one token, which shows its slots, shapes and dtypes."""
        check_causal(self._model)
        self._probed_config = self._model.config.to_json_string(use_diff=False)
        self._has_state = any(slot.is_state for slot in self._template)

        self._identity = LiveModelIdentity(self._model)
        self._identity.current()  # The digest is paid for here, not by the first request.
        self._reported_user_code: str | None = None
        self._lock = threading.RLock()
        self._pending_save: Future[Saved] | None = None
        self._last = Loaded(0, {})
        self._prompt_timer = PromptTimer(self._device)
        self._num_uncached_calls = 0
        self._is_closed = False

        # Each load and save brings its own tensors. These only show the Cache their layout.
        example_spans = allocate_spans(self._template, num_tokens=1, chunk_tokens=1)
        example_kv, _ = as_paged_kv(example_spans, num_tokens=1, chunk_tokens=1)
        namespace = f"transformers/{type(self._model).__name__}"
        self._cache = _LiveModelCache(example_kv, namespace, self._identity.engine_identity, **settings)
        self._chunk_tokens = self._cache.chunk_tokens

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
            call = parse_call(self._unwrap_model(), inputs, arguments)
            self._last = Loaded(0, {})
            if call is None:
                return self._generate_uncached(inputs, arguments)
            scope = self._current_scope(salt, variant)
            if scope is None:
                return self._generate_uncached(inputs, arguments)

            self._cache.set_identity(self._identity.engine_identity)
            chunk_seconds = self._prompt_timer.seconds_for(self._chunk_tokens)
            self._cache.call_context = RequestContext.for_request("", tenant_of(salt), chunk_seconds=chunk_seconds)
            patches.reset_rope_deltas(self._model)
            # Transformers skips the cached tokens only when the mask is as long as the prompt.
            arguments["attention_mask"] = call.attention_mask
            if call.is_single_sequence:
                return self._generate_single(call, scope, arguments)
            return self._generate_batch(call, scope, arguments)

    @property
    def last(self) -> Loaded:
        """What the latest `generate` restored: `last.tokens`, and `last.by_tier`, as in `{"host": 192}`.

        For a batch, they are summed over its prompts.
        """
        return self._last

    def stats(self) -> PrefixStats:
        """The cache's counters, with the latest call's save included."""
        with self._lock:
            self._wait_for_save()
            return PrefixStats(**asdict(self._cache.stats()), uncached_calls=self._num_uncached_calls)

    def close(self) -> None:
        """Finish the last save and free the cache. Closing again does nothing."""
        with self._lock:
            self._is_closed = True
            try:
                self._wait_for_save()
            finally:
                self._cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unwrap_model(self) -> Any:
        """Return the Transformers model, ready to generate as the given model would."""
        model = unwrap(self._given_model)
        patches.copy_generation_config(self._given_model, model)
        return model

    def _check_ready(self) -> None:
        """Raise if the cache is closed, or if the model has changed in a way that it can't follow."""
        if self._is_closed:
            raise UsageError("this PrefixCache is closed")
        check_model(self._given_model)
        model = self._model
        if model.device != self._device or model.dtype != self._dtype:
            before = f"{self._dtype} on {self._device}"
            after = f"{model.dtype} on {model.device}"
            raise UsageError(f"the model went from {before} to {after}; make a new PrefixCache")
        config = model.config.to_json_string(use_diff=False)
        if config != self._probed_config:
            if shapes_and_dtypes(probe_cache(model)) != shapes_and_dtypes(self._template):
                raise UsageError("the model's config now gives its KV other layers or windows; make a new PrefixCache")
            self._probed_config = config

    def _current_scope(self, salt: str | None, variant: str | None) -> _KeyScope | None:
        """Return None if the model has code of the user's and no `variant` names it."""
        if variant is None:
            user_code = self._identity.find_user_code()
            if user_code:
                self._warn_of_user_code(user_code)
                return None
        return _KeyScope(self._identity.current(), salt, variant)

    def _warn_of_user_code(self, user_code: str) -> None:
        if user_code != self._reported_user_code:
            self._reported_user_code = user_code
            log.warning("kvlift: calls run uncached while the model has %s; variant=NAME caches them", user_code)

    def _generate_uncached(self, inputs: object, arguments: dict[str, Any]) -> Any:
        self._num_uncached_calls += 1
        num_tokens = inputs.numel() if isinstance(inputs, Tensor) else 0
        self._cache.count_uncached(num_tokens)
        return self._given_model.generate(inputs, **arguments)

    def _generate_single(self, call: GenerateCall, scope: _KeyScope, arguments: dict[str, Any]) -> Any:
        recording = self._resume(call.prompts[0], scope)
        callers_processors = arguments.get("logits_processor") or ()
        processors = LogitsProcessorList([self._prompt_timer, *callers_processors])
        if self._has_state:
            processors.append(ReplySnapshotter(recording, self._chunk_tokens, call.padded_length))
        arguments["logits_processor"] = processors
        arguments[CACHE_ARGUMENT] = recording
        output = self._model.generate(call.input_ids, **arguments)
        if isinstance(output, Tensor):
            self._start_save(recording, output[0].cpu(), scope)
        else:
            self._start_save(recording, output.sequences[0].cpu(), scope)
            self._wait_for_save()  # This output holds the KV, and the caller may overwrite it.
        return output

    def _generate_batch(self, call: GenerateCall, scope: _KeyScope, arguments: dict[str, Any]) -> Any:
        """Replies are not saved: only KV that was computed without padding is shared with other calls."""
        # Shorter prompts have nothing to share, and prefill sooner together.
        if call.padded_length > self._chunk_tokens:
            arguments[CACHE_ARGUMENT] = self._prefill_batch(call, scope)
        return self._model.generate(call.input_ids, **arguments)

    def _prefill_batch(self, call: GenerateCall, scope: _KeyScope) -> DynamicCache:
        """Return a cache that lacks only each row's last token. A row hits what the rows before it saved."""
        num_rows = len(call.prompts) * call.sequences_per_prompt
        num_tokens = call.padded_length - 1
        batch = make_padded_batch(self._template, num_rows, num_tokens)
        for index, prompt in enumerate(call.prompts):
            recording = self._resume(prompt, scope)
            extend_cache(self._model, recording, prompt[:-1])
            self._prompt_timer.stop()
            self._start_save(recording, prompt, scope)
            first_row = index * call.sequences_per_prompt
            fill_rows(batch, slice(first_row, first_row + call.sequences_per_prompt), read_cache(recording))
        batch_cache = DynamicCache(config=self._model.config)
        write_cache(batch_cache, batch, num_tokens)
        return batch_cache

    def _resume(self, prompt: Tensor, scope: _KeyScope) -> RecordingCache:
        """Return a cache with the longest known prefix. A model with state has also run on to its last snapshot."""
        self._wait_for_save()
        recording = RecordingCache(self._model, self._chunk_tokens)
        tokens = prompt[:-1]  # The last token is always computed: its logits give the first new token.
        num_restored = self._load_prefix(recording, tokens, scope)
        self._prompt_timer.start(len(prompt) - num_restored)
        if self._has_state:
            for position in recording.snapshot_positions(len(tokens)):
                extend_cache(self._model, recording, tokens[:position])
                recording.snapshot(position)
        return recording

    def _load_prefix(self, recording: RecordingCache, tokens: Tensor, scope: _KeyScope) -> int:
        """Return how many tokens were restored."""
        hit_tokens = self._cache.lookup(tokens, scope.cache_salt)
        if not hit_tokens:
            return 0
        spans = allocate_spans(self._template, hit_tokens, self._chunk_tokens)
        kv, block_tables = as_paged_kv(spans, hit_tokens, self._chunk_tokens)
        # It loads fewer tokens than the hit if chunks were lost since the lookup.
        loaded = self._cache.load(tokens[:hit_tokens], block_tables, scope.cache_salt, kv=kv).result()
        if not loaded.tokens:
            return 0
        recording.restore(spans, loaded.tokens)
        tokens_by_tier = Counter(self._last.by_tier) + Counter(loaded.by_tier)
        self._last = Loaded(tokens_by_tier.total(), dict(tokens_by_tier))
        return loaded.tokens

    def _start_save(self, recording: RecordingCache, tokens: Tensor, scope: _KeyScope) -> None:
        num_chunks = int(recording.get_seq_length()) // self._chunk_tokens
        num_tokens = num_chunks * self._chunk_tokens
        spans = recording.finish(num_tokens)
        if not spans:
            return
        # A callback or another thread may have changed the model meanwhile, and then the KV is of neither.
        if self._current_scope(scope.salt, scope.variant) != scope:
            return
        kv, block_tables = as_paged_kv(spans, num_tokens, self._chunk_tokens)
        self._pending_save = self._cache.save(tokens[:num_tokens], block_tables, scope.cache_salt, kv=kv)

    def _wait_for_save(self) -> None:
        pending_save = self._pending_save
        self._pending_save = None
        if pending_save is not None:
            pending_save.result()
