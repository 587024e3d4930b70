"""Times a `generate`, and runs the reference that a restored one must equal bit for bit.

A cold run is no such reference: a long prefill rounds differently from a short one that follows a prefix.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache, PreTrainedModel

from kvlift.engines.transformers.slots import CACHE_ARGUMENT

LayerKV = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class TimedReply:
    tokens: list[int]
    logits: Tensor
    ttft_s: float

    def equals(self, other: "TimedReply") -> bool:
        return self.tokens == other.tokens and torch.equal(self.logits, other.logits)


class _TimingStreamer:
    """Notes when `generate` gives it the prompt, and then each token once that has reached the host."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self.seconds_elapsed: list[float] = []

    def put(self, _: Tensor) -> None:
        self.seconds_elapsed.append(time.perf_counter() - self._start)

    def end(self) -> None:
        pass


@contextmanager
def repeatable() -> Iterator[None]:
    """Use attention that gives the same bits twice. cuDNN's, which torch prefers on recent GPUs, does not."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def timed_reply(generate: Callable[..., Any], prompt: Tensor, new_tokens: int, **arguments: Any) -> TimedReply:
    """Decode greedily. The reply holds no reference to the model's KV."""
    streamer = _TimingStreamer()
    output = generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=new_tokens,
        do_sample=False,
        streamer=streamer,
        output_logits=True,
        return_dict_in_generate=True,
        **arguments,
    )
    tokens = output.sequences[0, prompt.shape[1] :].tolist()
    return TimedReply(tokens, torch.cat(output.logits).cpu(), ttft_s=streamer.seconds_elapsed[1])


@torch.no_grad()
def prefill(model: PreTrainedModel, prompt: Tensor) -> list[LayerKV]:
    """Return every layer's KV for the whole prompt, as a cold run computes it."""
    cache: Any = DynamicCache()  # Without a config, no layer drops tokens; the masks still slide.
    model.base_model(input_ids=prompt, use_cache=True, **{CACHE_ARGUMENT: cache})
    return [(layer.keys, layer.values) for layer in cache.layers]


def kept_in_place(model: Any, kv: list[LayerKV], num_tokens: int) -> Callable[..., Any]:
    """Return a `generate`, for one call, whose cache has the first `num_tokens` of `kv`. kvlift plays no part in it."""
    cache = DynamicCache(config=model.config)
    for index, (keys, values) in enumerate(kv):
        cache.update(keys[:, :, :num_tokens], values[:, :, :num_tokens], index)
    return partial(model.generate, **{CACHE_ARGUMENT: cache})
