"""`generate`, with the prompt's longest known prefix restored instead of computed."""

import threading
from concurrent.futures import Future
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvlift.cache import Cache, Loaded, Saved
from kvlift.engines.transformers.checks import check_call, check_model
from kvlift.engines.transformers.identity import Identity
from kvlift.engines.transformers.model_kv import CACHE_ARGUMENT, Recorder, allocate, paged
from kvlift.errors import UsageError
from kvlift.stats import Stats


class PrefixCache:
    """Keeps the KV of a model's prompts and replies, and restores it when a prompt begins the same way.

        with PrefixCache(model, host_size="8GB") as cache:
            output = cache.generate(**inputs, max_new_tokens=100)

    The keywords are kvlift's settings. The model is not modified. Calls from several threads take turns.
    A model that can't be served raises LayoutError.
    """

    def __init__(self, model: PreTrainedModel, **settings: Any) -> None:
        check_model(model)
        self._model = model
        self._placement = (model.device, model.dtype)
        self._template = Recorder.probe(model)
        self._identity = Identity(model)
        self._identity.current()  # The digest is paid for here, not by the first request.
        self._lock = threading.RLock()
        self._saving: Future[Saved] | None = None
        self._last = Loaded(0, {})
        self._closed = False
        kv, _ = paged(self._template, end=1, block=1)
        self._cache = Cache(kv, model=f"transformers/{type(model).__name__}", **settings)

    def generate(self, inputs: Tensor | None = None, *, salt: str | None = None, **arguments: Any) -> Any:
        """`model.generate` for one prompt. Calls share KV only if their `salt` is the same.

        Raises UsageError, before any work, for an argument that it can't serve.
        """
        if inputs is None:
            inputs = arguments.pop("input_ids", None)
        with self._lock:
            self._check_ready()
            prompt = check_call(self._model, inputs, arguments)
            scope = self._scope(salt)
            self._await_save()
            recorder = Recorder(self._model)
            self._last = self._restore(recorder, prompt[0].cpu(), scope)
            # Transformers skips the cached tokens only when the mask is as long as the prompt.
            arguments |= {"attention_mask": torch.ones_like(prompt), CACHE_ARGUMENT: recorder}
            output = self._model.generate(prompt, **arguments)  # type: ignore[operator]
            if isinstance(output, Tensor):
                self._save(recorder, output[0].cpu(), scope)
            else:
                self._save(recorder, output.sequences[0].cpu(), scope)
                self._await_save()  # This output holds the KV, and the caller may overwrite it.
            return output

    @property
    def last(self) -> Loaded:
        """What the latest `generate` restored: `last.tokens`, and `last.by_tier`, as in `{"host": 192}`."""
        return self._last

    def stats(self) -> Stats:
        """The cache's counters, with the latest call's save included."""
        with self._lock:
            self._await_save()
            return self._cache.stats()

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
        check_model(self._model)
        if (now := (self._model.device, self._model.dtype)) != self._placement:
            before, after = (f"{dtype} on {device}" for device, dtype in (self._placement, now))
            raise UsageError(f"the model went from {before} to {after}; make a new PrefixCache")

    def _scope(self, salt: str | None) -> str:
        """The identity can change while the Cache lives, so it goes in the salt and not in the namespace."""
        if not isinstance(salt, str | None):
            raise UsageError(f"salt must be a string or None, not {type(salt).__name__}")
        return f"{self._identity.current()}:{salt!r}"

    def _restore(self, recorder: Recorder, tokens: Tensor, scope: str) -> Loaded:
        # The last token is always computed: its logits give the first new token.
        hit = self._cache.lookup(tokens[:-1], scope)
        if not hit:
            return Loaded(0, {})
        chunk = self._cache.chunk_tokens
        spans = allocate(self._template, hit, chunk)
        kv, blocks = paged(spans, hit, chunk)
        loaded = self._cache.load(tokens[:hit], blocks, scope, kv=kv).result()
        if loaded.tokens:  # Fewer than `hit` if chunks were lost since the lookup.
            recorder.restore(spans, loaded.tokens)
        return loaded

    def _save(self, recorder: Recorder, tokens: Tensor, scope: str) -> None:
        spans, chunk = recorder.finish(), self._cache.chunk_tokens
        end = recorder.get_seq_length() // chunk * chunk
        if end > self._last.tokens:
            kv, blocks = paged(spans, end, chunk)
            self._saving = self._cache.save(tokens[:end], blocks, scope, kv=kv)

    def _await_save(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()
