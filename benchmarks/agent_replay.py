"""Plays agents' conversations against vLLM's `AsyncLLM`, and times the answers. `benchmarks.agents` is the command."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.metrics.reader import Gauge, get_metrics_snapshot

from benchmarks.agent_plan import SentRequest
from benchmarks.agent_workload import FIRST_TOKEN, conversations

LOADED_METRIC = "kvlift_loaded_tokens "


@dataclass(frozen=True)
class HintPlan:
    """What the agents tell the cache. They know neither which turn is the last, nor how long a tool will take.

    So every request retains its context for the same time, and a release follows the last answer in a request of one
    token. Only the prefetch looks ahead: it stands for a tool that shows its progress, or a person who starts to type.
    """

    actions: tuple[str, ...]
    retain_seconds: float
    notice_seconds: float
    """A wait of over twice this long is known to be ending so long before it does."""


@dataclass
class Samples:
    first_token_seconds: list[float] = field(default_factory=list)
    between_tokens_seconds: list[float] = field(default_factory=list)
    live_tokens: list[int] = field(default_factory=list)
    """The contexts of all open conversations together, at each request."""
    prompt_tokens: int = 0
    resent_tokens: int = 0
    """The prompts' tokens that an earlier request has had. No cache could hit more."""
    answer_tokens: int = 0


class AgentReplay:
    def __init__(self, engine, hints):
        self._engine = engine
        self._hints = hints
        self._samples = Samples()
        self._sent_requests = []
        """Those of the warm-up too, in the order of their first tokens."""
        self._histories = {}
        """The context of each open conversation, by its name."""
        self._request_ids = map(str, count())
        self._tasks = asyncio.TaskGroup()

    async def run(self, shape, seed, num_users, warm_up_seconds, seconds):
        """Keep a conversation open for each user, and report on the `seconds` that follow the warm-up."""
        users = [conversations(shape, seed, user) for user in range(num_users)]
        first_conversations = [next(user) for user in users]
        for conversation in first_conversations:
            await self._prefill(conversation)
        async with self._tasks:
            players = [
                self._tasks.create_task(self._play_user(first, later))
                for first, later in zip(first_conversations, users, strict=True)
            ]
            await asyncio.sleep(warm_up_seconds)
            self._samples = Samples()
            counters_before = _read_counters()
            started_at = time.perf_counter()
            await asyncio.sleep(seconds)
            report = _summarise(self._samples, _read_counters() - counters_before, time.perf_counter() - started_at)
            report["sent_requests"] = self._sent_requests.copy()
            for player in players:
                player.cancel()
        return report

    async def _prefill(self, conversation):
        """Have the engine compute the turns that the warm-up skips."""
        history = conversation.history_before(conversation.warm_up_turns())
        self._histories[conversation.name] = history
        if history:
            await self._ask(conversation.name, history[:], 1, 0)

    async def _play_user(self, first_conversation, later_conversations):
        await self._play(first_conversation, first_conversation.warm_up_turns())
        for conversation in later_conversations:
            await self._play(conversation)

    async def _play(self, conversation, first_turn=0):
        name = conversation.name
        history = self._histories.setdefault(name, [])
        for number, turn in enumerate(conversation.turns[first_turn:], first_turn):
            await asyncio.gather(*map(self._play, conversation.sub_agents.get(number, ())))
            await self._think(name, turn.think_seconds)
            resent_tokens = len(history)
            history += conversation.new_text(number)
            history += await self._ask(name, history[:], turn.answer_tokens, resent_tokens)
        del self._histories[name]
        if "release" in self._hints.actions:
            self._tasks.create_task(self._send_hint(name, "cpu.release"))

    async def _think(self, name, seconds):
        notice_seconds = self._hints.notice_seconds
        if "prefetch" in self._hints.actions and seconds > 2 * notice_seconds:
            await asyncio.sleep(seconds - notice_seconds)
            self._tasks.create_task(self._send_hint(name, "cpu.prefetch"))
            await asyncio.sleep(notice_seconds)
        else:
            await asyncio.sleep(seconds)

    async def _ask(self, name, prompt, answer_tokens, resent_tokens):
        extra_args = None
        if "retain" in self._hints.actions:
            extra_args = _with_hint("cpu.retain", ttl_s=self._hints.retain_seconds)
        answer = []
        previous_at = time.perf_counter()
        async for output in self._generate(name, prompt, answer_tokens, extra_args):
            tokens = output.outputs[0].token_ids
            now = time.perf_counter()
            samples = self._samples
            if answer:
                samples.between_tokens_seconds.append(now - previous_at)
            else:
                # vLLM too counts a prompt at its first token.
                samples.first_token_seconds.append(now - previous_at)
                samples.prompt_tokens += len(prompt)
                self._sent_requests.append(SentRequest(name, len(prompt), answer_tokens))
                samples.resent_tokens += resent_tokens
                samples.live_tokens.append(sum(map(len, self._histories.values())))
            samples.answer_tokens += len(tokens)
            answer += tokens
            previous_at = now
        assert len(answer) == answer_tokens, f"{name} got {len(answer)} of {answer_tokens} tokens"
        return answer

    async def _send_hint(self, name, action_type):
        """Its request loads the engine like any other, but is neither timed nor counted."""
        async for _ in self._generate(name, [FIRST_TOKEN], 1, _with_hint(action_type)):
            pass

    def _generate(self, name, prompt, answer_tokens, extra_args):
        params = SamplingParams(
            max_tokens=answer_tokens,
            temperature=0,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args=extra_args,
        )
        session_id = name if self._hints.actions else None
        request_id = next(self._request_ids)
        return self._engine.generate({"prompt_token_ids": prompt}, params, request_id, session_id=session_id)


def _with_hint(action_type, **payload):
    """The `extra_args` that vLLM's HTTP server makes of a request's `kv_transfer_params`."""
    action = {"action_id": "0", "action_type": action_type, "action_version": "1", "payload": payload}
    envelope = {"protocol_version": "0.1", "message_id": "0", "actions": [action]}
    return {"kv_transfer_params": {"kv_hints": envelope}}


def _read_counters():
    counters = Counter()
    for metric in get_metrics_snapshot():
        if hasattr(metric, "value") and not isinstance(metric, Gauge):
            labels = [value for label, value in metric.labels.items() if label not in ("model_name", "engine")]
            counters[" ".join([metric.name.removeprefix("vllm:"), *labels])] += metric.value
    return counters


def _hit_tokens_by_tier(counters):
    """Not from `prompt_tokens_cached_by_source`, which counts a hit at each admission, even if its load then fails."""
    external_tokens = counters["prompt_tokens_by_source external_kv_transfer"]
    loaded_by_tier = {
        name.removeprefix(LOADED_METRIC): tokens for name, tokens in counters.items() if name.startswith(LOADED_METRIC)
    }
    # vLLM's offloaders have only RAM.
    weights = loaded_by_tier or {"host": 1}
    tokens_by_tier = {"device": counters["prompt_tokens_by_source local_cache_hit"]}
    for tier, weight in weights.items():
        tokens_by_tier[tier] = external_tokens * weight / sum(weights.values())
    return tokens_by_tier


def _summarise(samples, counters, seconds):
    if not samples.between_tokens_seconds or not samples.first_token_seconds:
        raise RuntimeError("too few answers came to measure anything: raise --seconds")
    hit_ratios = {tier: tokens / samples.prompt_tokens for tier, tokens in _hit_tokens_by_tier(counters).items()}
    return {
        "requests": len(samples.first_token_seconds),
        "live_tokens": np.mean(samples.live_tokens),
        "hit_ratio": sum(hit_ratios.values()),
        "hit_ratio_by_tier": hit_ratios,
        "best_hit_ratio": samples.resent_tokens / samples.prompt_tokens,
        "first_token_median_ms": 1000 * np.median(samples.first_token_seconds),
        "first_token_p90_ms": 1000 * np.percentile(samples.first_token_seconds, 90),
        "between_tokens_p99_ms": 1000 * np.percentile(samples.between_tokens_seconds, 99),
        "prompt_tokens_per_second": samples.prompt_tokens / seconds,
        "answer_tokens_per_second": samples.answer_tokens / seconds,
        "counters": {name: value for name, value in counters.items() if name.startswith(("kvlift", "num_preemptions"))},
    }
