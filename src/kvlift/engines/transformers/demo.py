"""The work of `kvlift demo`: one question about a long text, answered cold and then from restored KV."""

import json
import logging
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

import torch
from huggingface_hub.errors import HfHubHTTPError
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import set_verbosity

from kvlift.client.launch import child_environment
from kvlift.engines.transformers.checks import check_model, probe
from kvlift.engines.transformers.prefix_cache import PrefixCache
from kvlift.engines.transformers.trial import kept_in_place, prefill, repeatable, reply
from kvlift.errors import KVLiftError, UsageError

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


Progress = Callable[[str], None]


def run(name: str, progress: Progress, disk: bool = False) -> Report:
    """With `disk`, the second answer is another process's."""
    if not disk:
        return _answer_twice(name, progress)
    with tempfile.TemporaryDirectory(prefix="kvlift-demo-") as folder:
        cold = _answer_cold(name, progress, folder)
        progress("Starting a new process, which has only the disk")
        command = [sys.executable, "-P", "-m", __name__, name, folder, str(cold)]
        child = subprocess.run(command, stdout=subprocess.PIPE, env=child_environment())
    if child.returncode:
        raise KVLiftError(f"the demo's second process failed with status {child.returncode}")
    return Report(**json.loads(child.stdout.splitlines()[-1]))


class _Stage:
    def __init__(self, name: str, progress: Progress) -> None:
        progress(f"Loading {name}")
        self.name = name
        self.tokenizer, self.model = tokenizer, model = _load(name)
        check_model(model)
        contents = probe(model)
        if any(slot.kind != "kv" for slot in contents):
            raise UsageError(f"the demo's reference run can't keep {name}'s state or indexer; name another model")
        token_bytes = sum(tensor.nbytes for tensors in contents.values() for tensor in tensors)
        self.prompt = _prompt(tokenizer).to(model.device)
        length = self.prompt.shape[1]
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if limit and limit < length + _NEW_TOKENS:
            raise UsageError(f"the demo needs a context of {length + _NEW_TOKENS:,} tokens; {name} has {limit:,}")
        # The default size, a share of all memory, would take a large machine long to pin.
        self.host_size = max(2 * length * token_bytes, 64 << 20)
        progress("Warming up, with the run that the answer will be checked against")
        self.reference = prefill(model, self.prompt)

    def answer_cold(self, cache: PrefixCache, progress: Progress) -> float:
        reply(cache.generate, self.prompt[:, -128:], 2)
        progress(f"Answering cold, from {self.prompt.shape[1]:,} tokens")
        return reply(cache.generate, self.prompt, _NEW_TOKENS).ttft_s


@repeatable()
def _answer_twice(name: str, progress: Progress) -> Report:
    stage = _Stage(name, progress)
    with PrefixCache(stage.model, host_size=stage.host_size, cluster_master="off") as cache:
        cold = stage.answer_cold(cache, progress)
        progress("Dropping the model's KV, and answering again from kvlift")
        reply(cache.generate, stage.prompt, 1)  # The warm-up for this run's shapes.
        return _answer_again(stage, cache, cold, progress)


@repeatable()
def _answer_cold(name: str, progress: Progress, folder: str) -> float:
    stage = _Stage(name, progress)
    with PrefixCache(stage.model, host_size=stage.host_size, cluster_master="off", disk_path=[folder]) as cache:
        return stage.answer_cold(cache, progress)


@repeatable()
def _answer_from_disk(name: str, progress: Progress, folder: str, cold: float) -> Report:
    stage = _Stage(name, progress)
    with PrefixCache(stage.model, host_size=stage.host_size, cluster_master="off", disk_path=[folder]) as cache:
        reply(cache.generate, stage.prompt[:, -32:], 2)
        return _answer_again(stage, cache, cold, progress)


def _answer_again(stage: _Stage, cache: PrefixCache, cold: float, progress: Progress) -> Report:
    name, tokenizer, model, prompt = stage.name, stage.tokenizer, stage.model, stage.prompt
    restored = reply(cache.generate, prompt, _NEW_TOKENS)
    loaded = cache.last
    progress("Checking against a run that kept the KV in place")
    kept = reply(kept_in_place(model, stage.reference, loaded.tokens), prompt, _NEW_TOKENS)
    return Report(
        model=name,
        device=torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "cpu",
        dtype=str(model.dtype).removeprefix("torch."),
        question=_QUESTION,
        answer=tokenizer.decode(restored.tokens, skip_special_tokens=True).strip(),
        prompt_tokens=prompt.shape[1],
        restored_tokens=loaded.tokens,
        restored_by_tier=dict(loaded.by_tier),
        ttft_cold_s=cold,
        ttft_restored_s=restored.ttft_s,
        speedup=cold / restored.ttft_s,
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


if __name__ == "__main__":
    print(json.dumps(asdict(_answer_from_disk(sys.argv[1], lambda _: None, sys.argv[2], float(sys.argv[3])))))
