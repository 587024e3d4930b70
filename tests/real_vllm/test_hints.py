"""Hints and salts through the OpenAI API, with the guides' own code."""

import re
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import PreTrainedTokenizerFast
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from kvlift.core.context import RequestContext
from kvlift.core.tenants import session_of, tenant_of
from kvlift.engines.vllm.hints import hints_of
from tests.real_vllm.engine import VOCABULARY, C
from tests.real_vllm.server import serving
from tests.real_vllm.test_server import SMALL
from tests.support import ROOT
from tests.support.commands import report
from tests.support.real_engines import tokens
from tests.support.waiting import eventually as wait_for

pytestmark = pytest.mark.cpu
eventually = partial(wait_for, seconds=20)
RAM, DISK = 2 << 20, 8 << 20


def run_example(page, server):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
    exec(example.replace("8000", str(server.http.base_url.port)), names := {})
    return SimpleNamespace(**names)


def word_tokenizer(folder):
    """A token for each word, within the tiny model's vocabulary. A real one would make sampling many times slower."""
    words = Tokenizer(WordLevel({f"w{token}": token for token in range(VOCABULARY)}, unk_token="w3"))
    words.pre_tokenizer = Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    return str(folder)


class Agents:
    def __init__(self, server):
        self.server, self.seeds = server, count(1000)
        self.guide = run_example("agents.md", server)

    def ask(self, prompt, session=None, *actions, **body):
        body = self.guide.with_hints(session, *actions) | body
        body |= {"prompt": prompt, "max_tokens": 2, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        (choice,) = self.server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
        eventually(lambda: not self.server.metrics()["open_requests"])
        return choice["text"], choice["logprobs"]["token_logprobs"]

    def save(self, prompt, session, *actions):
        """Return the answer that a hit must repeat, which is that from the GPU's cache."""
        self.ask(prompt, session, *actions)
        return self.ask(prompt, session)

    def replay(self, prompt, session=None):
        """With nothing left on the device: the answer, and the chunks that each tier has served."""
        self.server.forget()
        before = self.server.metrics()
        answer = self.ask(prompt, session)
        gained = self.server.metrics() - before
        loaded = {tier: gained[f"loaded_tokens_total[{tier}]"] // C for tier in ("host", "disk")}
        return answer, {tier: chunks for tier, chunks in loaded.items() if chunks}

    def flood(self, num_bytes):
        goal = self.server.metrics()["moved_bytes_total[save]"] + num_bytes
        while self.server.metrics()["moved_bytes_total[save]"] < goal:
            body = {"prompt": tokens(12 * C + 1, next(self.seeds)), "max_tokens": 1, "temperature": 0}
            self.server.http.post("/v1/completions", json=body).raise_for_status()
        eventually(lambda: not self.server.metrics()["open_requests"])


def host():
    return report("stats")["tiers"]["host"]


def test_agents_and_tenants_steer_the_cache(models, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    settings = f"--host-size 2MB --disk-path {tmp_path / 'kv'} --disk-size 8MB --eviction lru"
    options = [models["llama"], *SMALL.split(), "--tokenizer", word_tokenizer(tmp_path / "tokenizer")]
    with serving(tmp_path, ["kvlift", "run", *settings.split(), "--", "vllm", "serve", *options]) as server:
        agents = Agents(server)
        send_hint = agents.guide.send_hint
        eventually(lambda: server.metrics()["hints_total[invalidate][accepted]"] == 1)
        assert server.metrics()["saved_chunks_total[raw]"] >= 2
        eventually(lambda: not host()["chunks"])

        tenant_id = run_example("tenants.md", server).tenant_id
        eventually(lambda: [tenant["id"] for tenant in report("stats")["tenants"]] == [tenant_id])

        # Answers do depend on what is restored.
        zeroed = tokens(2 * C + 1, 8)
        reference = agents.save(zeroed, None)
        server.rpc("zero_store")
        assert agents.replay(zeroed)[0] != reference

        # The second user's hit is in the GPU's cache. RAM still has room, so it leaves no chunk to the GPU alone.
        system = tokens(2 * C, 5)
        first, second = system + tokens(2 * C + 1, 6), system + tokens(2 * C + 1, 7)
        agents.ask(first, "first")
        reference = agents.save(second, "second")
        agents.ask(first, "first", ("cpu.invalidate", {"lease_id": "first"}), ("cpu.invalidate", {"scope": "request"}))
        assert agents.replay(second, "second") == (reference, {"host": 4})
        assert agents.replay(first)[1] == {"host": 2}

        assert agents.ask(second, "second", ("cpu.retain", {"ttl_s": "long"}), ("cpu.pin", {})) == reference
        assert agents.ask(second, kv_transfer_params={"kv_hints": "keep it"}) == reference
        metrics = server.metrics()
        assert (metrics["hints_total[retain][ignored]"], metrics["hints_total[unknown][ignored]"]) == (1, 2)

        # Only the conversation that is still retained survives.
        kept, released, lapsed = (tokens(3 * C + 1, seed) for seed in range(3))
        reference = agents.save(kept, "kept", ("cpu.retain", {}))
        agents.ask(released, "released", ("cpu.retain", {"lease_id": "turn"}))
        eventually(lambda: host()["retained_bytes"])
        send_hint("stranger", "cpu.release", lease_id="kept")
        agents.ask([5], "kept", ("cpu.release", {}), cache_salt="another tenant")
        send_hint("released", "cpu.release", lease_id="turn")
        agents.ask(lapsed, "lapsed", ("cpu.retain", {"ttl_s": 0.1}))
        agents.flood(5 * (RAM + DISK))
        assert agents.replay(kept, "kept") == (reference, {"host": 3})
        assert agents.replay(released)[1] == agents.replay(lapsed)[1] == {}
        send_hint("kept", "cpu.release")
        eventually(lambda: not host()["retained_bytes"])

        # Both have left RAM, and one is prefetched by a request that doesn't repeat it.
        early, late = tokens(4 * C + 1, 3), tokens(4 * C + 1, 4)
        references = [agents.save(early, "early"), agents.save(late, "late")]
        agents.flood(RAM)
        disk_bytes = report("stats")["tiers"]["disk"]["read_bytes"]
        send_hint("early", "cpu.prefetch")
        eventually(
            lambda: report("stats")["tiers"]["disk"]["read_bytes"] > disk_bytes and not host()["open_prefetches"]
        )
        assert agents.replay(early, "early") == (references[0], {"host": 4})
        assert agents.replay(late, "late") == (references[1], {"disk": 4})
        assert agents.replay(kept)[1] == {}


@pytest.mark.each_release
def test_vllms_own_envelope_is_read():
    tenant = tenant_of(None)
    context = RequestContext("", tenant, session_of(tenant, "chat"))
    envelope = KvHintsEnvelope("0.1", "m", [KvHintAction("a", "cpu.retain", "1.2", {"ttl_s": 1e9})])
    hints = hints_of(SimpleNamespace(kv_hints=envelope, kv_transfer_params=None), context)
    assert hints.retain_seconds == {context.session: 3600}
