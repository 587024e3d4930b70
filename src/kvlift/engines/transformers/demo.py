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
from kvlift.engines.transformers.checks import check_model, probe_cache
from kvlift.engines.transformers.prefix_cache import PrefixCache
from kvlift.engines.transformers.reference_run import kept_in_place, prefill, repeatable, timed_reply
from kvlift.errors import KVLiftError, UsageError
from kvlift.units import MIB

_QUESTION = "What is the name of the lighthouse keeper?"
_MIN_PROMPT_TOKENS = 2048
_NEW_TOKENS = 24
_MIN_HOST_SIZE = 64 * MIB


@dataclass(frozen=True)
class DemoReport:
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


def run(name: str, progress: Progress, disk: bool = False) -> DemoReport:
    """Run the demo on the model `name`. With `disk`, the second answer comes from a new process."""
    if not disk:
        return _answer_twice(name, progress)
    with tempfile.TemporaryDirectory(prefix="kvlift-demo-") as folder:
        cold_ttft = _answer_and_save_to_disk(name, progress, folder)
        progress("Starting a new process, which has only the disk")
        command = [sys.executable, "-P", "-m", __name__, name, folder, str(cold_ttft)]
        child = subprocess.run(command, stdout=subprocess.PIPE, env=child_environment())
    if child.returncode:
        raise KVLiftError(f"the demo's second process failed with status {child.returncode}")
    last_line = child.stdout.splitlines()[-1]
    return DemoReport(**json.loads(last_line))


class _DemoModel:
    """A loaded model, with the demo's prompt and the KV that a cold run computes for it."""

    def __init__(self, name: str, progress: Progress) -> None:
        progress(f"Loading {name}")
        self._name = name
        self._progress = progress
        self._tokenizer, self._model = _load_tokenizer_and_model(name)
        check_model(self._model)
        token_bytes = 0
        for slot, tensors in probe_cache(self._model).items():
            if slot.kind != "kv":
                raise UsageError(f"the demo's reference run can't keep {name}'s state or indexer; name another model")
            token_bytes += sum(tensor.nbytes for tensor in tensors)

        self.prompt = _make_prompt(self._tokenizer).to(self._model.device)
        prompt_tokens = self.prompt.shape[1]
        needed_context = prompt_tokens + _NEW_TOKENS
        max_context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        if max_context and max_context < needed_context:
            raise UsageError(f"the demo needs a context of {needed_context:,} tokens; {name} has {max_context:,}")
        # The default size, a fraction of all memory, would take a large machine long to pin.
        self._host_size = max(2 * prompt_tokens * token_bytes, _MIN_HOST_SIZE)
        progress("Warming up, with the run that the answer will be checked against")
        self._reference_kv = prefill(self._model, self.prompt)

    def open_cache(self, **settings: object) -> PrefixCache:
        return PrefixCache(self._model, host_size=self._host_size, cluster_master="off", object_url="off", **settings)

    def answer_cold(self, cache: PrefixCache) -> float:
        """Return the seconds to the first token."""
        timed_reply(cache.generate, self.prompt[:, -128:], 2)  # A warm-up, which shares no prefix with the prompt.
        self._progress(f"Answering cold, from {self.prompt.shape[1]:,} tokens")
        return timed_reply(cache.generate, self.prompt, _NEW_TOKENS).ttft_s

    def answer_restored(self, cache: PrefixCache, cold_ttft: float) -> DemoReport:
        model = self._model
        restored = timed_reply(cache.generate, self.prompt, _NEW_TOKENS)
        loaded = cache.last
        self._progress("Checking against a run that kept the KV in place")
        generate_in_place = kept_in_place(model, self._reference_kv, loaded.tokens)
        reference = timed_reply(generate_in_place, self.prompt, _NEW_TOKENS)
        return DemoReport(
            model=self._name,
            device=torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "cpu",
            dtype=str(model.dtype).removeprefix("torch."),
            question=_QUESTION,
            answer=self._tokenizer.decode(restored.tokens, skip_special_tokens=True).strip(),
            prompt_tokens=self.prompt.shape[1],
            restored_tokens=loaded.tokens,
            restored_by_tier=dict(loaded.by_tier),
            ttft_cold_s=cold_ttft,
            ttft_restored_s=restored.ttft_s,
            speedup=cold_ttft / restored.ttft_s,
            identical=restored.equals(reference),
        )


@repeatable()
def _answer_twice(name: str, progress: Progress) -> DemoReport:
    demo = _DemoModel(name, progress)
    with demo.open_cache() as cache:
        cold_ttft = demo.answer_cold(cache)
        progress("Dropping the model's KV, and answering again from kvlift")
        timed_reply(cache.generate, demo.prompt, 1)  # The warm-up for this run's shapes.
        return demo.answer_restored(cache, cold_ttft)


@repeatable()
def _answer_and_save_to_disk(name: str, progress: Progress, folder: str) -> float:
    demo = _DemoModel(name, progress)
    with demo.open_cache(disk_path=[folder]) as cache:
        return demo.answer_cold(cache)


@repeatable()
def _answer_from_disk(name: str, folder: str, cold_ttft: float) -> DemoReport:
    demo = _DemoModel(name, progress=lambda _: None)
    with demo.open_cache(disk_path=[folder]) as cache:
        timed_reply(cache.generate, demo.prompt[:, -32:], 2)  # A warm-up that leaves the prompt's KV on disk.
        return demo.answer_restored(cache, cold_ttft)


def _load_tokenizer_and_model(name: str) -> tuple[Any, Any]:
    set_verbosity(logging.ERROR)
    device = "cuda"
    dtype: str | torch.dtype = "auto"
    if not torch.cuda.is_available():
        device = "cpu"
        dtype = torch.float32  # Most CPUs only emulate 16-bit floats, which is many times slower.
    try:
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError, HfHubHTTPError, SafetensorError) as error:
        reason = textwrap.shorten(str(error), 240, placeholder=" ...")
        raise UsageError(f"can't load the model {name!r}: {reason}") from error
    return tokenizer, model.to(device)


def _make_prompt(tokenizer: Any) -> Tensor:
    """Return the token ids of the shortest logbook that this tokenizer makes long enough, and of the question."""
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
        input_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    else:
        input_ids = tokenizer(f"{text}\nAnswer:").input_ids
    return torch.tensor([input_ids])


def _second_process_main() -> None:
    name, folder, cold_ttft = sys.argv[1:]
    report = _answer_from_disk(name, folder, float(cold_ttft))
    print(json.dumps(asdict(report)))


if __name__ == "__main__":
    _second_process_main()
