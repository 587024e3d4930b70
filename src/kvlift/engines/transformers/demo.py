"""The work of `kvlift demo`: one question about a long text, answered cold and then from restored KV."""

import logging
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from huggingface_hub.errors import HfHubHTTPError
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import set_verbosity

from kvlift.engines.transformers.checks import check_model
from kvlift.engines.transformers.model_kv import Recorder
from kvlift.engines.transformers.prefix_cache import PrefixCache
from kvlift.engines.transformers.trial import kept_in_place, prefill, repeatable, reply
from kvlift.errors import UsageError

_QUESTION = "What is the name of the lighthouse keeper?"
_MIN_PROMPT_TOKENS = 2048
_NEW_TOKENS = 24


@dataclass(frozen=True)
class Report:
    model: str
    device: str
    dtype: str
    question: str
    answer: str
    prompt_tokens: int
    restored_tokens: int
    restored_by_tier: dict[str, int]
    ttft_cold_s: float
    ttft_restored_s: float
    speedup: float
    identical: bool


@repeatable()
def run(name: str, progress: Callable[[str], None]) -> Report:
    progress(f"Loading {name}")
    tokenizer, model = _load(name)
    check_model(model)
    token_bytes = sum(span.keys.nbytes + span.values.nbytes for span in Recorder.probe(model).values())
    prompt = _prompt(tokenizer).to(model.device)
    length = prompt.shape[1]
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit and limit < length + _NEW_TOKENS:
        raise UsageError(f"the demo needs a context of {length + _NEW_TOKENS:,} tokens; {name} has {limit:,}")

    progress("Warming up, with the run that the answer will be checked against")
    reference = prefill(model, prompt)
    # The default size, a share of all memory, would take a large machine long to pin.
    with PrefixCache(model, host_size=max(2 * length * token_bytes, 64 << 20)) as cache:
        reply(cache.generate, prompt[:, -128:], 2)
        progress(f"Answering cold, from {length:,} tokens")
        cold = reply(cache.generate, prompt, _NEW_TOKENS)
        progress("Dropping the model's KV, and answering again from kvlift")
        reply(cache.generate, prompt, 1)  # The warm-up for this run's shapes.
        restored = reply(cache.generate, prompt, _NEW_TOKENS)
        loaded = cache.last

    progress("Checking against a run that kept the KV in place")
    kept = reply(kept_in_place(model, reference, loaded.tokens), prompt, _NEW_TOKENS)
    return Report(
        model=name,
        device=torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "cpu",
        dtype=str(model.dtype).removeprefix("torch."),
        question=_QUESTION,
        answer=tokenizer.decode(restored.tokens, skip_special_tokens=True).strip(),
        prompt_tokens=length,
        restored_tokens=loaded.tokens,
        restored_by_tier=dict(loaded.by_tier),
        ttft_cold_s=cold.ttft_s,
        ttft_restored_s=restored.ttft_s,
        speedup=cold.ttft_s / restored.ttft_s,
        identical=restored.equals(kept),
    )


def _load(name: str) -> tuple[Any, Any]:
    set_verbosity(logging.ERROR)
    # Most CPUs only emulate 16-bit floats, many times slower than float32.
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    try:
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError, HfHubHTTPError, SafetensorError) as error:
        reason = textwrap.shorten(str(error), 240, placeholder=" ...")
        raise UsageError(f"can't load the model {name!r}: {reason}") from error
    return tokenizer, model.to(device)


def _prompt(tokenizer: Any) -> Tensor:
    """The shortest logbook that this tokenizer makes long enough, and the question."""
    weathers = ("clear and calm", "foggy until noon", "cold, with a north wind", "wet and grey", "stormy")
    ships = ("A ferry", "A fishing boat", "A coal barge", "A mail steamer", "A schooner", "A tug")
    chores = ("polished the lens", "trimmed the wick", "painted the rail", "oiled the gears", "swept up")
    text = "This is the logbook of the Gull Rock lighthouse. The lighthouse keeper is Marta Lindqvist.\n\n"
    for day, (chore, ship, weather) in enumerate(product(chores, ships, weathers), start=1):
        text += f"Day {day}. It was {weather}. {ship} passed the rock. Marta {chore} and lit the lamp.\n"
        if len(tokenizer(text).input_ids) >= _MIN_PROMPT_TOKENS:
            break
    text += f"\nSigned, Marta Lindqvist, keeper.\n\n{_QUESTION}"
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    else:
        ids = tokenizer(f"{text}\nAnswer:").input_ids
    return torch.tensor([ids])
